"""A worker's membership of a router: it reports, and runs the jobs that it is given."""

import asyncio
import contextlib
import itertools
import logging

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.control.channel import DealerSocket
from kvfabric.control.messages import (
    Cancel,
    Failed,
    Job,
    Leaving,
    Lend,
    Manage,
    Managed,
    Message,
    Rejected,
    Report,
    Resync,
)
from kvfabric.worker.kv_worker import KVWorker

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.5
MAX_JOBS = 4096
FEW_JOBS = 32
"""With more jobs than this, reports grow long, and so are sent less often."""
SHORTEST_PAUSE_S = 0.01
DRAIN_S = 120.0


class RouterSession:
    """Connects a worker to a router, and runs its jobs as tasks. It belongs to the worker's loop.

    A job lasts for as long as it holds blocks, and the reports list the jobs that are running. That
    is how the router learns that one has ended.
    """

    def __init__(self, router: str, worker: KVWorker) -> None:
        self._worker = worker
        self._socket = DealerSocket(router, worker.info.incarnation)
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._report_numbers = itertools.count()
        self._router_is_behind = True
        self._is_draining = False
        self.trouble: str | None = None
        """If this is set when the session ends, the router is told that it is the reason."""
        worker.send = self._socket.send

    async def run(self) -> None:
        """Serve the router until cancelled, and then say goodbye and cancel the jobs."""
        reporter = asyncio.create_task(self._keep_reporting())
        try:
            async for message in self._socket:
                self._handle(message)
        finally:
            reporter.cancel()
            self._socket.send(Leaving(self.trouble))
            self._socket.close(linger_ms=200)
            for task in self._jobs.values():
                task.cancel()
            await asyncio.gather(*self._jobs.values(), return_exceptions=True)

    async def drain(self) -> None:
        """Ask for no more work, and return when the running jobs and their saves are done."""
        self._is_draining = True
        self._report()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                await asyncio.sleep(0.1)  # Jobs may still be on their way.
                while self._jobs:
                    await asyncio.sleep(0.05)
                await self._worker.cache.flush()

    # ---- reporting ----

    def _report(self) -> None:
        worker = self._worker
        worker.changed.clear()
        report = Report(
            info=worker.info,
            blocks=worker.engine.blocks(),
            jobs=list(self._jobs),
            load=worker.engine.workload()._replace(tier_rates=worker.cache.rates()),
            tiers=worker.cache.use(),
            number=next(self._report_numbers),
            prefixes=worker.events.changes(everything=self._router_is_behind),
            complete=self._router_is_behind,
            draining=self._is_draining,
            adapters=worker.adapters,
        )
        self._router_is_behind = False
        self._socket.send(report)

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            pause = SHORTEST_PAUSE_S * max(len(self._jobs) / FEW_JOBS, 1)
            await asyncio.sleep(min(pause, HEARTBEAT_S / 2))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._worker.changed.wait()

    # ---- jobs ----

    def _handle(self, message: Message) -> None:
        if isinstance(message, Job):
            self._start(message)
        elif isinstance(message, Cancel) and message.job in self._jobs:
            self._jobs[message.job].cancel()
        elif isinstance(message, Resync):
            self._router_is_behind = True
            self._worker.changed.set()
        elif isinstance(message, Rejected):
            raise UsageError(f"the router turned this worker away: {message.reason}")

    def _start(self, job: Job) -> None:
        if len(self._jobs) >= MAX_JOBS:
            self._socket.send(Failed(job.job, f"it has {MAX_JOBS} jobs already"))
        elif job.job not in self._jobs:
            task = asyncio.create_task(self._serve(job))
            task.add_done_callback(lambda _: self._forget(job.job))
            self._jobs[job.job] = task

    def _forget(self, job: str) -> None:
        del self._jobs[job]
        if len(self._jobs) < FEW_JOBS:
            self._report()
        else:
            self._worker.changed.set()

    async def _serve(self, job: Job) -> None:
        self._worker.changed.set()
        level = logging.DEBUG if isinstance(job, Manage) else logging.INFO
        log.log(level, "%s: %s", job.job, type(job).__name__.lower())
        try:
            if isinstance(job, Manage):
                await self._manage(job)
            elif isinstance(job, Lend):
                await self._worker.lend(job)
            else:
                await self._worker.engine.serve(job, self._socket.send)
        except Exception as error:
            is_expected = isinstance(error, KVFabricError)
            log.error("%s failed: %s", job.job, describe(error), exc_info=not is_expected)
            self._socket.send(Failed(job.job, describe(error)))

    async def _manage(self, job: Manage) -> None:
        try:
            answer = Managed(job.job, await self._worker.admin.handle(job))
        except UsageError as error:
            answer = Managed(job.job, [], str(error))
        await asyncio.sleep(0)  # This lets the tiers' last changes reach the report.
        self._report()
        self._socket.send(answer)
