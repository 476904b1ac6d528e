"""Which workers have joined the router. All of it is rebuilt from their reports."""

import asyncio
import functools
import itertools
import logging
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.control.channel import RouterSocket, Sender
from kvfabric.control.frames import Message
from kvfabric.control.records import Ping
from kvfabric.control.routing import (
    AskRouters,
    Leaving,
    Managed,
    Measured,
    Rejected,
    Report,
    Resync,
    Welcome,
    WorkerInfo,
)
from kvfabric.router.api.schema import Json
from kvfabric.router.workers.cluster import Cluster
from kvfabric.router.workers.members import SILENT_TICKS, TICK_S, Departure, JobEvent, Member
from kvfabric.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

_REMEMBERED = 1024
PROOF_OF_LIFE_TICKS = 2 * SILENT_TICKS
"""A member that has lasted this long is alive. A dead one's last reports may come late."""


class _Seat(NamedTuple):
    """Says where a member's messages come from, and which model it serves."""

    sender: Sender
    worker: Member
    cluster: Cluster
    rank: int
    """Counts the lives by their first join. Of two with one id, the higher is the newer."""


class Membership:
    """Admits workers to the cluster of their model, delivers their messages, and drops the dead."""

    def __init__(
        self,
        listening: socket.socket,
        models: Sequence[str],
        new_scheduler: Callable[[], Scheduler],
        sibling_ports: Sequence[int] = (),
    ) -> None:
        """The router's other processes take workers at the `sibling_ports`."""
        self.clusters = [Cluster(model, new_scheduler) for model in models]
        self.on_question: Callable[[AskRouters], list[Json]] = lambda question: []
        """Answers another router."""
        self._control = RouterSocket(listening)
        self.address = self._control.address
        self._welcome = Welcome(list(sibling_ports))
        self._by_sender: dict[Sender, _Seat] = {}
        self._by_id: dict[str, _Seat] = {}
        self._ranks = itertools.count()
        self._departed: dict[str, int] = {}
        """The ranks of the lives that have departed last."""
        self._rejected_lives: deque[str] = deque(maxlen=_REMEMBERED)

    def workers(self) -> list[Member]:
        """Return the members of all clusters, including those that are draining."""
        return [worker for cluster in self.clusters for worker in cluster.workers()]

    async def run(self) -> None:
        """Listen to the workers and watch for silent ones, until cancelled."""
        try:
            await run_until_first_ends(self._listen(), self._watch())
        finally:
            self._control.close(linger_ms=200)

    # ---- hearing from workers ----

    async def _listen(self) -> None:
        async for sender, message in self._control:
            seat = self._by_sender.get(sender)
            if seat is None and isinstance(message, Report):
                seat = self._admit(sender, message)
            if seat is not None:
                self._on_message(seat, message)
            elif isinstance(message, Ping):  # We have dropped a worker that lives.
                self._control.send_soon(sender, Resync())

    def _on_message(self, seat: _Seat, message: Message) -> None:
        worker = seat.worker
        worker.silent_ticks = 0
        if type(message) is Ping:
            return
        if isinstance(message, JobEvent):
            job = worker.jobs.get(message.job)
            if job is not None:
                job.on_event(message)
        elif isinstance(message, Report):
            seat.cluster.on_report(worker, message)
        elif isinstance(message, Measured):
            seat.cluster.on_measurement(worker, message)
        elif isinstance(message, AskRouters):
            worker.send(Managed(message.job, self.on_question(message)))
        elif isinstance(message, Leaving):
            if message.trouble:
                log.warning("%s cannot serve, because %s", worker.info.id, message.trouble)
            self._remove(seat, Departure.STALLED if message.trouble else Departure.LEFT)

    # ---- joining and leaving ----

    def _admit(self, sender: Sender, report: Report) -> _Seat | None:
        info = report.info
        holder = self._by_id.get(info.id)
        is_member = holder and holder.worker.info.incarnation == info.incarnation
        # When a worker connects anew, ZeroMQ renames its old connection, beginning with a zero. A
        # worker may also reach us by two of our addresses.
        if is_member or sender.startswith(b"\0"):
            return None
        rank = self._departed.get(info.incarnation, next(self._ranks))
        names = (info.model, *info.aliases)
        cluster = next((each for each in self.clusters if each.model in names), None)
        if holder is None or holder.rank < rank:
            reason = self._reason_to_reject(info, cluster)
        elif holder.worker.ticks > PROOF_OF_LIFE_TICKS:
            reason = f"a newer worker took the id {info.id}. Give each worker its own --id."
        else:  # This one asks again, and gets the id if its holder turns out to be dead.
            return None
        if cluster is None or reason is not None:
            if info.incarnation not in self._rejected_lives:
                self._rejected_lives.append(info.incarnation)
                log.warning("turned %s away: %s", info.id, reason)
            self._control.send_soon(sender, Rejected(str(reason)))
            return None
        if holder is not None:
            self._remove(holder, Departure.REPLACED)

        log.info("%s joined as %s", info.id, info.role)
        self._departed.pop(info.incarnation, None)
        worker = Member(info, report, functools.partial(self._control.send_soon, sender))
        seat = self._by_sender[sender] = self._by_id[info.id] = _Seat(sender, worker, cluster, rank)
        cluster.add(worker)
        worker.send(self._welcome)
        return seat

    def _reason_to_reject(self, info: WorkerInfo, cluster: Cluster | None) -> str | None:
        if cluster is None:
            served = ", ".join(each.model for each in self.clusters)
            return (
                f"it serves {info.model}, and the router {served}. Add it to the router's --model."
            )
        return cluster.reason_to_reject(info)

    def _remove(self, seat: _Seat, departure: Departure) -> None:
        level = logging.INFO if departure is Departure.LEFT else logging.WARNING
        log.log(level, "%s %s", seat.worker.info.id, departure.value)
        del self._by_sender[seat.sender]
        del self._by_id[seat.worker.info.id]
        self._departed[seat.worker.info.incarnation] = seat.rank
        if len(self._departed) > _REMEMBERED:
            del self._departed[next(iter(self._departed))]
        seat.cluster.remove(seat.worker, departure)
        seat.worker.depart(departure)

    # ---- deadlines ----

    async def _watch(self) -> None:
        """Count ticks and not seconds, so that a stall of the router itself condemns nobody.

        ZeroMQ takes a frame from each worker in turn, so no worker's tokens hide another's
        heartbeat. But a worker's latest report may wait behind its own tokens.
        """
        started = time.monotonic()
        while True:
            times_emptied = self._control.times_emptied
            await asyncio.sleep(TICK_S)
            has_caught_up = self._control.times_emptied > times_emptied
            for cluster in self.clusters:
                for revision in cluster.revisions.values():
                    revision.scheduler.tick(time.monotonic() - started)
            for seat in list(self._by_id.values()):
                worker = seat.worker
                worker.ticks += 1
                worker.silent_ticks += 1
                if worker.silent_ticks > SILENT_TICKS:
                    self._remove(seat, Departure.SILENT)
                    continue
                if worker.jobs and has_caught_up:
                    worker.fail_lost_jobs()
                if worker.reported_jobs or worker.grace_ticks:
                    worker.cancel_orphans()
