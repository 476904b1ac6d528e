"""The router's view of one worker, and of the jobs that it has given that worker."""

import asyncio
import enum
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from kvfabric.control.frames import Message
from kvfabric.control.records import Ticket
from kvfabric.control.routing import (
    Adapter,
    Cancel,
    Failed,
    FirstToken,
    Job,
    Lend,
    Loaded,
    Managed,
    Output,
    Prefill,
    Prompt,
    Report,
    WorkerInfo,
)
from kvfabric.scheduler.scheduler import POOL

TICK_S = 0.25
SILENT_TICKS = 10
"""A worker that sends nothing for longer than this is removed."""
UNLISTED_TICKS = 20
"""A job fails when its worker's reports have left it out for this long."""
GRACE_TICKS = SILENT_TICKS + 2
"""A job that offers KV outlives its client by this long, so that its reader can end it."""

JobEvent = Output | Loaded | FirstToken | Managed | Failed


class Departure(enum.Enum):
    """Why a worker is no longer a member. Each value completes a sentence about the worker."""

    LEFT = "left"
    REPLACED = "was replaced"
    SILENT = "stopped answering"
    STALLED = "has stalled"


@dataclass(eq=False)
class Member:
    """The router's view of one life of one worker."""

    info: WorkerInfo
    report: Report
    """The latest one."""
    send: Callable[[Message], None]
    draining: bool = False
    jobs: dict[str, "JobHandle"] = field(default_factory=dict)
    """The jobs that the router has given it and still wants."""
    reported_jobs: set[str] = field(default_factory=set)
    """Those of this router's jobs that its last report listed."""
    grace_ticks: dict[str, int] = field(default_factory=dict)
    """The ticks that are left to each job which has outlived its client."""
    ticks: int = 0
    """For how long it has been a member."""
    silent_ticks: int = 0
    next_report: int | None = None
    """The number of the report that is due, or None while our view of its prefixes has a gap."""
    departure: Departure | None = None
    """Why it is no longer a member. Whoever chose it before an `await` may still hold it."""

    def has_adapter(self, adapter: Adapter) -> bool:
        """Tell whether the worker has that adapter, with those very weights."""
        return self.report.adapters.get(adapter.name) == adapter.content

    def assign(self, job: Job) -> "JobHandle":
        """Send the worker a job. The caller must use the result as a context manager.

        If the worker is no longer a member, the job fails at once.
        """
        return JobHandle(self, job)

    def lend(
        self,
        job_id: str,
        prompt: Prompt,
        tier: str | None,
        cleanup: ExitStack,
        spare_from: int | None = None,
    ) -> Ticket:
        """Return the ticket for what the worker holds of the prompt in a tier, or else its pool.

        A reader searches the tiers by itself. The pool makes an offer, until `cleanup` closes.
        """
        if tier not in (None, POOL) and self.report.cache_ticket is not None:
            return self.report.cache_ticket
        ticket = self.info.ticket(job_id)
        cleanup.enter_context(self.assign(Lend(job_id, ticket, prompt, spare_from)))
        return ticket

    def depart(self, departure: Departure) -> None:
        """Tell whoever waits for one of the jobs that the worker is gone."""
        self.departure = departure
        for job in list(self.jobs.values()):
            job.fail(f"it {departure.value}")

    def fail_lost_jobs(self) -> None:
        """Count a tick against each job that the reports leave out."""
        for job_id, job in list(self.jobs.items()):
            job.unlisted_ticks = 0 if job_id in self.reported_jobs else job.unlisted_ticks + 1
            if job.unlisted_ticks == UNLISTED_TICKS:
                job.fail("it lost the request")

    def cancel_orphans(self) -> None:
        """Count a tick, and cancel the jobs that nobody waits for.

        Their reader never came, their Cancel was lost, or an earlier router gave them.
        """
        self.grace_ticks = {
            job_id: ticks - 1 for job_id, ticks in self.grace_ticks.items() if ticks > 0
        }
        orphans = self.reported_jobs - self.jobs.keys() - self.grace_ticks.keys()
        for job_id in orphans:
            self.send(Cancel(job_id))
        self.reported_jobs -= orphans


class JobHandle:
    """Work given to one worker. Leaving the `with` block cancels whatever is left of it."""

    def __init__(self, worker: Member, job: Job) -> None:
        self.on_event: Callable[[JobEvent], None] = self._queue
        """Replace this before the next `await`, in order to get the events without `events`."""
        self.unlisted_ticks = 0
        self._worker = worker
        self._id = job.job
        self._offers_kv = isinstance(job, Prefill | Lend)
        if worker.departure is None:
            worker.jobs[self._id] = self
            worker.send(job)
        else:
            asyncio.get_running_loop().call_soon(self.fail, f"it {worker.departure.value}")

    @cached_property
    def events(self) -> "asyncio.Queue[JobEvent]":
        """What the worker says of the job waits here. A request's `max_tokens` bounds it."""
        return asyncio.Queue()

    def _queue(self, event: JobEvent) -> None:
        self.events.put_nowait(event)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.on_event = _ignore  # It would otherwise be part of a cycle, and wait for a collection.
        client_left = isinstance(error, asyncio.CancelledError | GeneratorExit)
        if client_left and self._offers_kv:
            self._leave_to_reader()
        else:
            self.cancel()

    def fail(self, reason: str) -> None:
        """Tell whoever waits for the job that its result will not come."""
        self.on_event(Failed(self._id, reason))

    def cancel(self) -> None:
        """Tell the worker to drop the job, unless it has been told already."""
        if self._worker.jobs.pop(self._id, None) is not None:
            self._worker.send(Cancel(self._id))

    def forget(self) -> None:
        """Let go of a job that has ended by itself. Should it not have, it is an orphan."""
        self._worker.jobs.pop(self._id, None)

    def _leave_to_reader(self) -> None:
        """Let the reader end the job, which it does by releasing its lease when it is cancelled.

        If this worker heard first, the reader would take that for a fault and start to recompute.
        """
        if self._worker.jobs.pop(self._id, None) is not None:
            self._worker.grace_ticks[self._id] = GRACE_TICKS


def _ignore(event: JobEvent) -> None:
    """Drop an event of a job that has ended."""
