"""A worker's membership of one router, and the jobs that this router has given it."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable

import msgspec

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.control.channel import DealerSocket
from kvfabric.control.records import Ping
from kvfabric.control.routing import Cancel, Change, Decode, Expect, Failed, Job, Leaving, Report

log = logging.getLogger(__name__)

ABANDONED_S = 3.0
"""A router that has been out of reach for this long has died, or has given up on this worker."""


class RouterSession:
    """Runs one router's jobs as tasks, and numbers its reports. It belongs to the worker's loop.

    A job lasts for as long as it holds blocks, and the reports list the jobs that are running. That
    is how the router learns that one has ended.
    """

    def __init__(self, address: str, incarnation: str, on_job_end: Callable[[], None]) -> None:
        self.address = address
        self.socket = DealerSocket(address, f"{incarnation} {address}", waits_for_peer=False)
        self.send = self.socket.send_soon
        self.jobs: dict[str, asyncio.Task[None]] = {}
        self.decoding: set[str] = set()
        """These jobs are requests that the worker decodes."""
        self.is_connected = False
        self.is_behind = True
        """True if the router needs a list of all prefixes, and not only of the changes."""
        self.sibling_ports: list[int] = []
        self.is_member = False
        """True once the router has welcomed the worker at this address."""
        self.rejection: str | None = None
        """Why the router does not take this worker."""
        self._on_job_end = on_job_end
        self._report_numbers = itertools.count()
        self._last: Report | None = None
        self._last_connected = time.monotonic()

    @property
    def seconds_unreachable(self) -> float:
        """How long ago the router was last found to be connected."""
        return time.monotonic() - self._last_connected

    def check_connection(self) -> None:
        """Update `is_connected`, and cancel the jobs of a router that has gone."""
        self.is_connected = self.socket.takes_messages()
        if self.is_connected:
            self._last_connected = time.monotonic()
            return
        self.is_behind = True
        if self.seconds_unreachable > ABANDONED_S:
            self.cancel_jobs()

    def report(self, common: Report, decoding: int, everything: dict[str, Change]) -> None:
        """Send this router's version of a report, or only a `Ping` if nothing has changed.

        `common.other_jobs` and `decoding` count those of all routers together.
        """
        load = common.load
        other_requests = load.other_requests + decoding - len(self.decoding)
        report = msgspec.structs.replace(
            common,
            jobs=list(self.jobs),
            load=msgspec.structs.replace(load, other_requests=other_requests),
            prefixes=everything if self.is_behind else common.prefixes,
            complete=self.is_behind,
            other_jobs=common.other_jobs - len(self.jobs),
        )
        is_idle = not (report.jobs or report.prefixes or report.complete)
        if is_idle and self.is_member and report == self._last:
            self.send(Ping())
            return
        self.is_behind = False
        self._last = None if report.prefixes else report
        self.send(msgspec.structs.replace(report, number=next(self._report_numbers)))

    def start(self, job: Job, run: Callable[["RouterSession", Job], Awaitable[None]]) -> None:
        """Run a job as a task, and tell the router if it fails."""
        if job.job in self.jobs:
            return

        async def run_and_report() -> None:
            try:
                await run(self, job)
            except Exception as error:
                is_expected = isinstance(error, KVFabricError)
                log.error("%s failed: %s", job.job, describe(error), exc_info=not is_expected)
                self.send(Failed(job.job, describe(error)))

        self.jobs[job.job] = asyncio.create_task(run_and_report())
        self.jobs[job.job].add_done_callback(lambda _: self._forget(job.job))
        if isinstance(job, Decode) or (isinstance(job, Expect) and not job.is_prefiller):
            self.decoding.add(job.job)

    def _forget(self, job: str) -> None:
        del self.jobs[job]
        self.decoding.discard(job)
        self._on_job_end()

    def cancel(self, message: Cancel) -> None:
        """End a job. It takes its first step before that, so that a reader hears of its end."""
        if message.job in self.jobs:
            asyncio.get_running_loop().call_soon(self.jobs[message.job].cancel)

    def cancel_jobs(self) -> None:
        """End all of this router's jobs."""
        for task in self.jobs.values():
            if not task.cancelling():
                task.cancel()

    def close(self, trouble: str | None = None) -> None:
        """Say goodbye, and cancel the jobs."""
        self.send(Leaving(trouble))
        self.socket.close(linger_ms=200)
        self.cancel_jobs()
