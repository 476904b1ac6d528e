"""A worker's membership of a router: it reports, and runs the jobs it is given."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from typing import Protocol

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.cache.admin import CacheAdmin
from kvfabric.cache.cache import Cache
from kvfabric.control.channel import DealerSocket
from kvfabric.control.messages import (
    Cancel,
    Failed,
    Job,
    Leaving,
    Manage,
    Managed,
    Message,
    Rejected,
    Report,
    Resync,
    WorkerInfo,
)
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import Load
from kvfabric.worker.events import KVEventBuffer

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.5
MAX_JOBS = 4096
FEW_JOBS = 32
"""With more, reports grow long, and so come less often."""
DRAIN_S = 120.0

Send = Callable[[Message], None]


class Service(Protocol):
    """What an engine does for a router."""

    info: WorkerInfo
    holdings: KVEventBuffer
    cache: Cache
    admin: CacheAdmin
    changed: asyncio.Event
    """Set it to have a report sent soon."""

    def blocks(self) -> BlockCounts: ...

    def load(self) -> Load: ...

    async def serve(self, job: Job, send: Send) -> None:
        """Cancelling it must free what the job holds. One that lends lasts as long as its lease."""


class RouterSession:
    def __init__(self, router: str, service: Service) -> None:
        self._service = service
        self._spoke = DealerSocket(router, service.info.incarnation)
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._numbers = itertools.count()
        self._router_is_behind = True
        self._draining = False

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

    async def drain(self) -> None:
        """Asks for no more work, and returns when what it has is done."""
        self._draining = True
        self._report()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                await asyncio.sleep(0.1)  # for jobs that are on their way
                while self._jobs:
                    await asyncio.sleep(0.05)
                await self._service.cache.flush()

    def _report(self) -> None:
        service, complete = self._service, self._router_is_behind
        service.changed.clear()
        self._router_is_behind = False
        self._spoke.send(
            Report(
                service.info,
                service.blocks(),
                list(self._jobs),
                service.load()._replace(tier_rates=service.cache.rates()),
                service.cache.use(),
                next(self._numbers),
                service.holdings.changes(everything=complete),
                complete,
                self._draining,
            )
        )

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(min(0.01 * max(len(self._jobs) / FEW_JOBS, 1), HEARTBEAT_S / 2))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._service.changed.wait()

    def _handle(self, message: Message) -> None:
        if isinstance(message, Job):
            self._start(message)
        elif isinstance(message, Cancel) and message.job in self._jobs:
            self._jobs[message.job].cancel()
        elif isinstance(message, Resync):
            self._router_is_behind = True
            self._service.changed.set()
        elif isinstance(message, Rejected):
            raise UsageError(f"the router turned this worker away: {message.reason}")

    def _start(self, job: Job) -> None:
        if len(self._jobs) >= MAX_JOBS:
            self._spoke.send(Failed(job.job, f"it has {MAX_JOBS} jobs already"))
        elif job.job not in self._jobs:
            self._jobs[job.job] = task = asyncio.create_task(self._serve(job))
            task.add_done_callback(lambda _: self._forget(job.job))

    def _forget(self, job: str) -> None:
        del self._jobs[job]
        if len(self._jobs) < FEW_JOBS:
            self._report()
        else:
            self._service.changed.set()

    async def _serve(self, job: Job) -> None:
        self._service.changed.set()
        log.log(
            logging.DEBUG if isinstance(job, Manage) else logging.INFO,
            "%s: %s",
            job.job,
            type(job).__name__.lower(),
        )
        try:
            if isinstance(job, Manage):
                await self._manage(job)
            else:
                await self._service.serve(job, self._spoke.send)
        except Exception as error:
            expected = isinstance(error, KVFabricError)
            log.error("%s failed: %s", job.job, describe(error), exc_info=not expected)
            self._spoke.send(Failed(job.job, describe(error)))

    async def _manage(self, job: Manage) -> None:
        try:
            answer = Managed(job.job, await self._service.admin.handle(job))
        except UsageError as error:
            answer = Managed(job.job, [], str(error))
        await asyncio.sleep(0)  # lets the tiers' last changes reach the holdings
        self._report()
        self._spoke.send(answer)
