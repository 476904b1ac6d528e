"""Which workers are in the cluster, and the jobs they have. All is rebuilt from their reports."""

import asyncio
import enum
import logging
import socket
import time
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from kvfabric import scheduler as scheduling
from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.control import messages
from kvfabric.control.channel import RouterSocket, Sender
from kvfabric.control.messages import (
    Adapter,
    Cancel,
    Failed,
    FirstToken,
    Leaving,
    Lend,
    Loaded,
    Managed,
    Measured,
    Message,
    Output,
    Prefill,
    Prompt,
    Rejected,
    Report,
    Resync,
    Ticket,
    TierUse,
    WorkerInfo,
)
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import Load, Scheduler

log = logging.getLogger(__name__)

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
    sender: Sender
    blocks: BlockCounts
    load: Load
    tiers: dict[str, TierUse] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)
    """The content of each LoRA adapter that it has, by name."""
    draining: bool = False
    jobs: dict[str, "JobHandle"] = field(default_factory=dict)
    """The jobs that the router has given it and still wants."""
    reported_jobs: set[str] = field(default_factory=set)
    """The jobs that its last report listed."""
    grace_ticks: dict[str, int] = field(default_factory=dict)
    """The ticks that are left to each job which has outlived its client."""
    silent_ticks: int = 0
    next_report: int | None = None
    """The number of the report that is due, or None while our view of its prefixes has a gap."""
    departure: Departure | None = None
    """Why it is no longer a member. Whoever chose it before an `await` may still hold it."""


class JobHandle:
    """Work given to one worker. Leaving the `with` block cancels whatever is left of it."""

    def __init__(self, control: RouterSocket, worker: Member, message: messages.Job) -> None:
        self.events: asyncio.Queue[JobEvent] = asyncio.Queue()  # max_tokens bounds it
        self.unlisted_ticks = 0
        self._control = control
        self._worker = worker
        self._id = message.job
        self._offers_kv = isinstance(message, Prefill | Lend)
        if worker.departure is None:
            worker.jobs[self._id] = self
            control.send(worker.sender, message)
        else:
            self.fail(worker.departure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        client_left = isinstance(error, asyncio.CancelledError | GeneratorExit)
        if client_left and self._offers_kv:
            self._leave_to_reader()
        else:
            self.cancel()

    def fail(self, departure: Departure) -> None:
        """Tell whoever waits for the job that its worker is gone."""
        self.events.put_nowait(Failed(self._id, f"it {departure.value}"))

    def cancel(self) -> None:
        """Tell the worker to drop the job, unless it has been told already."""
        if self._worker.jobs.pop(self._id, None) is not None:
            self._control.send(self._worker.sender, Cancel(self._id))

    def _leave_to_reader(self) -> None:
        """Let the reader end the job, which it does by releasing its lease when it is cancelled.

        If this worker heard first, the reader would take that for a fault and start to recompute.
        """
        if self._worker.jobs.pop(self._id, None) is not None:
            self._worker.grace_ticks[self._id] = GRACE_TICKS


class Cluster:
    """Admits workers, tells the scheduler what they report, and delivers their jobs' events."""

    def __init__(self, listening: socket.socket, model: str, scheduler: Scheduler) -> None:
        self.model = model
        self.scheduler = scheduler
        self._control = RouterSocket(listening)
        self.address = self._control.address
        self._by_sender: dict[Sender, Member] = {}
        self._by_id: dict[str, Member] = {}
        self._replaced_senders: deque[Sender] = deque(maxlen=1024)
        self._has_lost_decoder = False

    # ---- asking ----

    def workers(self) -> list[Member]:
        """Return all members in the order of their ids, including those that are draining."""
        return list(self._by_id.values())

    def prefillers(self) -> list[Member]:
        """Return the prefill-only workers that take new work."""
        return [w for w in self._by_id.values() if w.info.role == "prefill" and not w.draining]

    def decoders(self) -> list[Member]:
        """Return the workers that take new work and can decode, or those that stand in for them."""
        own = [w for w in self._by_id.values() if w.info.role != "prefill" and not w.draining]
        return self.prefillers() if not own and self._has_lost_decoder else own

    @property
    def prefillers_stand_in(self) -> bool:
        """This is true while vLLM's prefill workers answer, because the last decoder has hung."""
        return self._has_lost_decoder and any(w.info.role == "prefill" for w in self.decoders())

    def worker(self, worker_id: str) -> Member:
        """Return the member with this id, which must exist."""
        return self._by_id[worker_id]

    @property
    def common_info(self) -> WorkerInfo | None:
        """Any member's info, for what they all share: the engine, the scope and the vocabulary."""
        return next((worker.info for worker in self._by_id.values()), None)

    @property
    def longest_context(self) -> int:
        """The most tokens that any member can hold for one request."""
        return max((worker.info.context for worker in self._by_id.values()), default=1)

    def is_base_model(self, name: object) -> bool:
        """Tell whether a request's `model` names the cluster's own model, and so no adapter."""
        info = self.common_info
        others = () if info is None else (info.model, info.scope.model, *info.aliases)
        return name in (None, self.model, *others)

    def adapter_named(self, name: object) -> Adapter | None:
        """Return the adapter that a request's `model` names, or None for the cluster's own model.

        Its content is what most workers report. While none does, it matches no KV.
        """
        if self.is_base_model(name):
            return None
        name = str(name)
        reported = Counter(w.adapters[name] for w in self._by_id.values() if name in w.adapters)
        return Adapter(name, reported.most_common(1)[0][0] if reported else "")

    # ---- giving work ----

    def assign(self, worker: Member, message: messages.Job) -> JobHandle:
        """Send the worker a job. The caller must use the result as a context manager.

        If the worker is no longer a member, the job fails at once.
        """
        return JobHandle(self._control, worker, message)

    def lend(self, peer: Member, job_id: str, prompt: Prompt, cleanup: ExitStack) -> Ticket:
        """Have the peer offer what it holds of the prompt, until `cleanup` closes."""
        ticket = peer.info.ticket(job_id)
        cleanup.enter_context(self.assign(peer, Lend(job_id, ticket, prompt)))
        return ticket

    # ---- hearing from workers ----

    async def run(self) -> None:
        """Listen to the workers and watch for silent ones, until cancelled."""
        try:
            await run_until_first_ends(self._listen(), self._watch())
        finally:
            self._control.close()

    async def _listen(self) -> None:
        async for sender, message in self._control:
            worker = self._by_sender.get(sender)
            if worker is None and isinstance(message, Report):
                worker = self._admit(sender, message)
            if worker is not None:
                self._on_message(worker, message)

    def _on_message(self, worker: Member, message: Message) -> None:
        worker.silent_ticks = 0
        if isinstance(message, JobEvent):
            job = worker.jobs.get(message.job)
            if job is not None:
                job.events.put_nowait(message)
        elif isinstance(message, Report):
            self._on_report(worker, message)
        elif isinstance(message, Measured):
            reader = worker.info.id
            self.scheduler.measure_link(message.source, reader, message.bytes, message.seconds)
        elif isinstance(message, Leaving):
            if message.trouble:
                log.warning("%s cannot serve, because %s", worker.info.id, message.trouble)
            self._remove(worker, Departure.STALLED if message.trouble else Departure.LEFT)

    def _on_report(self, worker: Member, report: Report) -> None:
        worker.blocks = report.blocks
        worker.load = report.load
        worker.tiers = report.tiers
        worker.adapters = report.adapters
        worker.reported_jobs = set(report.jobs)
        if report.draining and not worker.draining:
            log.info("%s is draining", worker.info.id)
            worker.draining = True
            self.scheduler.leave(worker.info.id)
        if not worker.draining:
            self.scheduler.report(worker.info.id, report.load, worker.reported_jobs)
            self._update_prefixes(worker, report)

    def _update_prefixes(self, worker: Member, report: Report) -> None:
        if report.complete:
            self.scheduler.forget_prefixes(worker.info.id)
        elif report.number != worker.next_report:
            worker.next_report = None
            self._control.send(worker.sender, Resync())
            return
        worker.next_report = report.number + 1
        for tier, change in report.prefixes.items():
            added = _unpack_hints(change.added)
            removed = _unpack_hints(change.removed)
            self.scheduler.hold(worker.info.id, tier, added, removed)

    # ---- joining and leaving ----

    def _admit(self, sender: Sender, report: Report) -> Member | None:
        info = report.info
        reason = self._reason_to_reject(sender, info)
        if reason is not None:
            log.warning("turned %s away: %s", info.id, reason)
            self._control.send(sender, Rejected(reason))
            return None
        predecessor = self._by_id.get(info.id)
        if predecessor is not None:
            self._replaced_senders.append(predecessor.sender)
            self._remove(predecessor, Departure.REPLACED)

        log.info("%s joined as %s", info.id, info.role)
        worker = Member(info, sender, report.blocks, report.load)
        self._has_lost_decoder &= info.role == "prefill"
        self._by_sender[sender] = worker
        self._by_id[info.id] = worker
        self._by_id = dict(sorted(self._by_id.items()))
        self.scheduler.join(
            scheduling.Worker(
                id=info.id,
                role=info.role,
                context=info.context,
                block_tokens=info.block_tokens,
                token_bytes=info.token_bytes,
                lends=info.lends,
                has_checkpoints=info.has_checkpoints,
            )
        )
        return worker

    def _reason_to_reject(self, sender: Sender, info: WorkerInfo) -> str | None:
        if sender in self._replaced_senders:
            return f"a newer worker took the id {info.id}. Give each worker its own --id."
        if self.model not in (info.model, *info.aliases):
            return f"it serves {info.model}, and the router {self.model}. Use one --model."
        others = [worker.info for worker in self.workers() if worker.info.id != info.id]
        if not others:
            return None
        member = others[0]
        if bool(info.url) != bool(member.url):
            return f"its engine is not that of {member.id}."
        for name in ("dtype", "revision"):
            its_value = getattr(info.scope, name)
            our_value = getattr(member.scope, name)
            if its_value != our_value:
                return f"its {name} is {its_value}, but that of {member.id} is {our_value}."
        return None

    def _remove(self, worker: Member, departure: Departure) -> None:
        level = logging.INFO if departure is Departure.LEFT else logging.WARNING
        log.log(level, "%s %s", worker.info.id, departure.value)
        del self._by_sender[worker.sender]
        del self._by_id[worker.info.id]
        if not worker.draining:
            self.scheduler.leave(worker.info.id)
        has_hung = departure in (Departure.SILENT, Departure.STALLED)
        self._has_lost_decoder |= (
            has_hung and worker.info.role != "prefill" and bool(worker.info.url)
        )
        worker.departure = departure
        for job in worker.jobs.values():
            job.fail(departure)

    # ---- deadlines ----

    async def _watch(self) -> None:
        """Count ticks and not seconds, so that a stall of the router itself condemns nobody."""
        started = time.monotonic()
        while True:
            await asyncio.sleep(TICK_S)
            self.scheduler.tick(time.monotonic() - started)
            for worker in self.workers():
                worker.silent_ticks += 1
                if worker.silent_ticks > SILENT_TICKS:
                    self._remove(worker, Departure.SILENT)
                else:
                    self._fail_lost_jobs(worker)
                    self._cancel_orphans(worker)

    def _fail_lost_jobs(self, worker: Member) -> None:
        for job_id, job in worker.jobs.items():
            job.unlisted_ticks = 0 if job_id in worker.reported_jobs else job.unlisted_ticks + 1
            if job.unlisted_ticks == UNLISTED_TICKS:
                job.events.put_nowait(Failed(job_id, "it lost the request"))

    def _cancel_orphans(self, worker: Member) -> None:
        """Cancel the jobs that nobody waits for.

        Their reader never came, their Cancel was lost, or an earlier router gave them.
        """
        worker.grace_ticks = {
            job_id: ticks - 1 for job_id, ticks in worker.grace_ticks.items() if ticks > 0
        }
        orphans = worker.reported_jobs - worker.jobs.keys() - worker.grace_ticks.keys()
        for job_id in orphans:
            self._control.send(worker.sender, Cancel(job_id))
        worker.reported_jobs -= orphans


def _unpack_hints(packed: bytes) -> list[int]:
    return list(np.frombuffer(packed, "<i8", len(packed) // 8).tolist())
