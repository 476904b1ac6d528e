"""A worker's membership of a router: it reports, and runs the jobs it is given."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Protocol

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.control.channel import Spoke
from kvfabric.control.messages import (
    Cancel,
    Decode,
    Failed,
    Leaving,
    Message,
    Prefill,
    Profile,
    Rejected,
    Report,
)
from kvfabric.kv.pool import BlockCounts

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.5
MAX_JOBS = 4096

Send = Callable[[Message], None]


class Service(Protocol):
    """What an engine does for a router. Cancelling a job's task must free what it holds."""

    profile: Profile

    def blocks(self) -> BlockCounts: ...

    async def prefill(self, job: Prefill, send: Send) -> None:
        """Lasts until the lease has ended."""

    async def decode(self, job: Decode, send: Send) -> None: ...


class Member:
    def __init__(self, router: str, service: Service) -> None:
        self._service = service
        self._spoke = Spoke(router, service.profile.incarnation)
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        reporter = asyncio.create_task(self._keep_reporting())
        try:
            async for message in self._spoke:
                self._handle(message)
        finally:
            reporter.cancel()
            self._spoke.send(Leaving())
            self._spoke.close(linger_ms=200)
            for task in self._jobs.values():
                task.cancel()
            await asyncio.gather(*self._jobs.values(), return_exceptions=True)

    def report_soon(self) -> None:
        self._changed.set()

    def _report(self) -> None:
        self._changed.clear()
        self._spoke.send(Report(self._service.profile, self._service.blocks(), list(self._jobs)))

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(0.01)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._changed.wait()

    def _handle(self, message: Message) -> None:
        match message:
            case Prefill() | Decode() if len(self._jobs) >= MAX_JOBS:
                self._spoke.send(Failed(message.job, f"it has {MAX_JOBS} jobs already"))
            case Prefill(job=job) | Decode(job=job) if job not in self._jobs:
                self._jobs[job] = asyncio.create_task(self._serve(message))
                self._jobs[job].add_done_callback(lambda _: self._forget(job))
                self.report_soon()
            case Cancel() if message.job in self._jobs:
                self._jobs[message.job].cancel()
            case Rejected():
                raise UsageError(f"the router turned this worker away: {message.reason}")

    def _forget(self, job: str) -> None:
        del self._jobs[job]
        self._report()

    async def _serve(self, job: Prefill | Decode) -> None:
        try:
            if isinstance(job, Prefill):
                await self._service.prefill(job, self._spoke.send)
            else:
                await self._service.decode(job, self._spoke.send)
        except Exception as error:
            expected = isinstance(error, KVFabricError)
            log.error("%s failed: %s", job.job, describe(error), exc_info=not expected)
            self._spoke.send(Failed(job.job, describe(error)))
