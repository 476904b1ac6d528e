"""Who is in the cluster, and the jobs they have. All of it is rebuilt from workers' reports."""

import asyncio
import logging
import socket
from collections import deque
from dataclasses import dataclass, field
from typing import Self

from kvfabric.base.lifecycle import run_together
from kvfabric.control.channel import Hub, Sender
from kvfabric.control.messages import (
    Cancel,
    Decode,
    Failed,
    Leaving,
    Message,
    Output,
    Prefill,
    Prefilled,
    Profile,
    Rejected,
    Report,
)
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.placement import Candidate

log = logging.getLogger(__name__)

TICK_S = 0.5
SILENT_TICKS = 5
UNLISTED_TICKS = 10


@dataclass(eq=False)
class Worker:
    profile: Profile
    sender: Sender
    blocks: BlockCounts
    listed: set[str] = field(default_factory=set)
    jobs: dict[str, "Job"] = field(default_factory=dict)
    silent_ticks: int = 0

    def candidate(self) -> Candidate:
        jobs = self.jobs.values()
        return Candidate(
            self.profile.id,
            sum(job.queued_tokens for job in jobs),
            sum(job.decodes for job in jobs),
        )


class Job:
    """Work given to one worker. Leaving the `with` block cancels whatever is left of it."""

    def __init__(self, hub: Hub, worker: Worker, message: Prefill | Decode) -> None:
        self._hub, self._worker, self._id = hub, worker, message.job
        self.decodes = isinstance(message, Decode)
        self.queued_tokens = 0 if self.decodes and message.ticket else len(message.prompt.tokens)
        self.events: asyncio.Queue[Output | Failed] = asyncio.Queue()  # max_tokens bounds it
        self.unlisted_ticks = 0
        worker.jobs[self._id] = self
        hub.send(worker.sender, message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        del self._worker.jobs[self._id]
        self._hub.send(self._worker.sender, Cancel(self._id))


class Cluster:
    def __init__(self, listening: socket.socket, model: str) -> None:
        self.model = model
        self._hub = Hub(listening)
        self.address = self._hub.address
        self._workers: dict[Sender, Worker] = {}
        self._replaced: deque[Sender] = deque(maxlen=1024)

    def workers(self, *roles: str) -> list[Worker]:
        chosen = (w for w in self._workers.values() if not roles or w.profile.role in roles)
        return sorted(chosen, key=lambda worker: worker.profile.id)

    def assign(self, worker: Worker, message: Prefill | Decode) -> Job:
        return Job(self._hub, worker, message)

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
        # Its client is gone: a cancellation was lost, or an earlier router gave the job.
        for orphan in worker.listed - worker.jobs.keys():
            self._hub.send(sender, Cancel(orphan))

    def _admit(self, sender: Sender, report: Report) -> Worker | None:
        profile = report.profile
        if reason := self._objection(sender, profile):
            log.warning("turned %s away: %s", profile.id, reason)
            self._hub.send(sender, Rejected(reason))
            return None
        for namesake in [w for w in self.workers() if w.profile.id == profile.id]:
            self._replaced.append(namesake.sender)
            self._remove(namesake, "was replaced")
        log.info("%s joined as %s", profile.id, profile.role)
        self._workers[sender] = Worker(profile, sender, report.blocks)
        return self._workers[sender]

    def _objection(self, sender: Sender, profile: Profile) -> str | None:
        if sender in self._replaced:
            return f"a newer worker took the id {profile.id}. Give each worker its own --id."
        if profile.model != self.model:
            return f"it serves {profile.model}, and the router {self.model}. Use one --model."
        for other in (w.profile for w in self.workers() if w.profile.id != profile.id):
            for name in ("dtype", "revision"):
                if (new := getattr(profile, name)) != (old := getattr(other, name)):
                    return f"its {name} is {new}, but that of {other.id} is {old}."
        return None

    def _on_message(self, worker: Worker, message: Message) -> None:
        worker.silent_ticks = 0
        if isinstance(message, Leaving):
            self._remove(worker, "left")
        elif isinstance(message, Output | Prefilled | Failed) and (
            job := worker.jobs.get(message.job)
        ):
            job.queued_tokens = 0
            if not isinstance(message, Prefilled):
                job.events.put_nowait(message)

    def _remove(self, worker: Worker, what_happened: str) -> None:
        level = logging.INFO if what_happened == "left" else logging.WARNING
        log.log(level, "%s %s", worker.profile.id, what_happened)
        del self._workers[worker.sender]
        for name, job in worker.jobs.items():
            job.events.put_nowait(Failed(name, f"it {what_happened}"))

    async def _watch(self) -> None:
        """Counts ticks and not seconds, so that a stall of our own condemns nobody."""
        while True:
            await asyncio.sleep(TICK_S)
            for worker in self.workers():
                worker.silent_ticks += 1
                if worker.silent_ticks > SILENT_TICKS:
                    self._remove(worker, "stopped answering")
                    continue
                for name, job in worker.jobs.items():
                    job.unlisted_ticks = 0 if name in worker.listed else job.unlisted_ticks + 1
                    if job.unlisted_ticks == UNLISTED_TICKS:
                        job.queued_tokens = 0
                        job.events.put_nowait(Failed(name, "it lost the request"))
