"""Running a long-lived process: its log, and stopping on a signal."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from kvfabric.base.errors import UsageError

DRAIN_S = 120.0
"""A worker or a router that is told to stop gives its requests this long to end."""

Work = Coroutine[Any, Any, object]


def start_logging(name: str) -> None:
    """Log to stderr at KVFABRIC_LOG_LEVEL, with the process's `name` on each line."""
    level = os.environ.get("KVFABRIC_LOG_LEVEL", "INFO").upper()
    if level not in logging.getLevelNamesMapping():
        raise UsageError(f"KVFABRIC_LOG_LEVEL is {level!r}. Use DEBUG, INFO, WARNING or ERROR.")
    prefix = name.replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s {prefix} %(levelname)s %(message)s", datefmt="%X")
    logging.getLogger("kvfabric").setLevel(level)


async def run_until_first_ends(*parts: Work) -> None:
    """Run coroutines until the first ends, then cancel the others. Its error is raised as it is."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def until_cancelled() -> None:
    """Never return, so that the caller keeps what it holds until its task is cancelled."""
    await asyncio.Future()


async def stop_signal(drain: Callable[[], Work] | None = None) -> None:
    """Return on SIGINT, or on SIGTERM once `drain` is done or another signal has come."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    if await signals.get() == signal.SIGTERM and drain:
        await run_until_first_ends(drain(), signals.get())
