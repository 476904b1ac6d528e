"""Who is in the cluster, and the jobs they have. All of it is rebuilt from workers' reports."""

import asyncio
import logging
import socket
import time
from collections import deque
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from kvfabric import scheduler as scheduling
from kvfabric.base.lifecycle import run_together
from kvfabric.control import messages
from kvfabric.control.channel import RouterSocket, Sender
from kvfabric.control.messages import (
    Cancel,
    Failed,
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
UNLISTED_TICKS = 20
SPARED_TICKS = SILENT_TICKS + 2

Event = Output | Loaded | Managed | Failed
Stack = ExitStack | AsyncExitStack


@dataclass(eq=False)
class Worker:
    info: WorkerInfo
    sender: Sender
    blocks: BlockCounts
    load: Load
    tiers: dict[str, TierUse] = field(default_factory=dict)
    listed: set[str] = field(default_factory=set)
    jobs: dict[str, "Job"] = field(default_factory=dict)
    spared: dict[str, int] = field(default_factory=dict)
    """Lending jobs whose clients have left, with the ticks that their readers have to end them."""
    silent_ticks: int = 0
    next_report: int | None = None
    """None while our view of its prefixes has a gap."""
    draining: bool = False


class Job:
    """Work given to one worker. Leaving the `with` block cancels whatever is left of it."""

    def __init__(self, hub: RouterSocket, worker: Worker, message: messages.Job) -> None:
        self._hub, self._worker, self._id = hub, worker, message.job
        self.events: asyncio.Queue[Event] = asyncio.Queue()  # max_tokens bounds it
        self.unlisted_ticks = 0
        self._lends = isinstance(message, Prefill | Lend)
        worker.jobs[self._id] = self
        hub.send(worker.sender, message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, interruption: object, *_: object) -> None:
        # A cancelled reader releases its lease, which ends the lender's job. Were the lender to
        # hear first, the reader would take that for a fault, and start to recompute.
        if interruption and self._lends and self._worker.jobs.pop(self._id, None):
            self._worker.spared[self._id] = SPARED_TICKS
        self.cancel()

    def cancel(self) -> None:
        if self._worker.jobs.pop(self._id, None):
            self._hub.send(self._worker.sender, Cancel(self._id))


class Cluster:
    def __init__(self, listening: socket.socket, model: str, scheduler: Scheduler) -> None:
        self.model, self.scheduler = model, scheduler
        self._hub = RouterSocket(listening)
        self.address = self._hub.address
        self._workers: dict[Sender, Worker] = {}
        self._by_id: dict[str, Worker] = {}
        self._replaced: deque[Sender] = deque(maxlen=1024)

    def workers(self, *roles: str) -> list[Worker]:
        """By id. With roles, only those that take new work."""
        everyone = self._by_id.values()
        return [w for w in everyone if not roles or (w.info.role in roles and not w.draining)]

    def named(self, name: str) -> Worker:
        return self._by_id[name]

    @property
    def any_info(self) -> WorkerInfo | None:
        """For what all workers have in common: the engine, the scope and the vocabulary."""
        return next((worker.info for worker in self._by_id.values()), None)

    def assign(self, worker: Worker, message: messages.Job) -> Job:
        return Job(self._hub, worker, message)

    def lend(self, peer: Worker, name: str, prompt: Prompt, stack: Stack) -> Ticket:
        """Has the peer offer what it holds of the prompt, for as long as the stack is open."""
        ticket = peer.info.ticket(name)
        stack.enter_context(self.assign(peer, Lend(name, ticket, prompt)))
        return ticket

    async def run(self) -> None:
        try:
            await run_together(self._listen(), self._watch())
        finally:
            self._hub.close()

    async def _listen(self) -> None:
        async for sender, message in self._hub:
            if isinstance(message, Report):
                self._on_report(sender, message)
            elif worker := self._workers.get(sender):
                self._on_message(worker, message)

    def _on_report(self, sender: Sender, report: Report) -> None:
        worker = self._workers.get(sender) or self._admit(sender, report)
        if worker is None:
            return
        worker.blocks, worker.listed, worker.silent_ticks = report.blocks, set(report.jobs), 0
        worker.load, worker.tiers = report.load, report.tiers
        if report.draining and not worker.draining:
            log.info("%s is draining", worker.info.id)
            worker.draining = True
            self.scheduler.leave(worker.info.id)
        if not worker.draining:
            self.scheduler.report(worker.info.id, report.load, worker.listed)
            self._follow_prefixes(worker, report)

    def _follow_prefixes(self, worker: Worker, report: Report) -> None:
        name = worker.info.id
        if report.complete:
            self.scheduler.forget_prefixes(name)
        elif report.number != worker.next_report:
            worker.next_report = None
            return self._hub.send(worker.sender, Resync())
        worker.next_report = report.number + 1
        for tier, change in report.prefixes.items():
            self.scheduler.hold(name, tier, _hints(change.added), _hints(change.removed))

    def _admit(self, sender: Sender, report: Report) -> Worker | None:
        info = report.info
        if reason := self._objection(sender, info):
            log.warning("turned %s away: %s", info.id, reason)
            self._hub.send(sender, Rejected(reason))
            return None
        if namesake := self._by_id.get(info.id):
            self._replaced.append(namesake.sender)
            self._remove(namesake, "was replaced")
        log.info("%s joined as %s", info.id, info.role)
        self._workers[sender] = worker = Worker(info, sender, report.blocks, report.load)
        self._by_id = dict(sorted({**self._by_id, info.id: worker}.items()))
        names = "id", "role", "context", "block_tokens", "token_bytes", "lends"
        self.scheduler.join(scheduling.Worker(**{name: getattr(info, name) for name in names}))
        return worker

    def _objection(self, sender: Sender, info: WorkerInfo) -> str | None:
        if sender in self._replaced:
            return f"a newer worker took the id {info.id}. Give each worker its own --id."
        if self.model not in (info.model, *info.aliases):
            return f"it serves {info.model}, and the router {self.model}. Use one --model."
        if other := next((w.info for w in self.workers() if w.info.id != info.id), None):
            if bool(info.url) != bool(other.url):
                return f"its engine is not that of {other.id}."
            for name in ("dtype", "revision"):
                if (new := getattr(info.scope, name)) != (old := getattr(other.scope, name)):
                    return f"its {name} is {new}, but that of {other.id} is {old}."
        return None

    def _on_message(self, worker: Worker, message: Message) -> None:
        worker.silent_ticks = 0
        if isinstance(message, Leaving):
            self._remove(worker, "left")
        elif isinstance(message, Measured):
            link = message.source, worker.info.id
            self.scheduler.measure_link(*link, message.bytes, message.seconds)
        elif isinstance(message, Event) and (job := worker.jobs.get(message.job)):
            job.events.put_nowait(message)

    def _remove(self, worker: Worker, what_happened: str) -> None:
        level = logging.INFO if what_happened == "left" else logging.WARNING
        log.log(level, "%s %s", worker.info.id, what_happened)
        del self._workers[worker.sender], self._by_id[worker.info.id]
        if not worker.draining:
            self.scheduler.leave(worker.info.id)
        for name, job in worker.jobs.items():
            job.events.put_nowait(Failed(name, f"it {what_happened}"))

    async def _watch(self) -> None:
        """Counts ticks and not seconds, so that a stall of our own condemns nobody."""
        started = time.monotonic()
        while True:
            await asyncio.sleep(TICK_S)
            self.scheduler.tick(time.monotonic() - started)
            for worker in self.workers():
                worker.silent_ticks += 1
                if worker.silent_ticks > SILENT_TICKS:
                    self._remove(worker, "stopped answering")
                    continue
                self._reconcile(worker)

    def _reconcile(self, worker: Worker) -> None:
        for name, job in worker.jobs.items():
            job.unlisted_ticks = 0 if name in worker.listed else job.unlisted_ticks + 1
            if job.unlisted_ticks == UNLISTED_TICKS:
                job.events.put_nowait(Failed(name, "it lost the request"))
        worker.spared = {name: ticks - 1 for name, ticks in worker.spared.items() if ticks}
        # Their clients are gone: no reader came, a Cancel was lost, or an earlier router gave them.
        for orphan in (orphans := worker.listed - worker.jobs.keys() - worker.spared.keys()):
            self._hub.send(worker.sender, Cancel(orphan))
        worker.listed -= orphans


def _hints(packed: bytes) -> list[int]:
    return list(np.frombuffer(packed, "<i8", len(packed) // 8).tolist())
