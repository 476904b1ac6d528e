"""The workers of one model, and what its schedulers know of them."""

import logging
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from kvfabric import scheduler as scheduling
from kvfabric.control.routing import Adapter, Measured, Report, Resync, WorkerInfo
from kvfabric.kv.keys import Scope
from kvfabric.router.workers.members import Departure, Member
from kvfabric.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Revision:
    """The workers that have the same weights, and so can use each other's KV.

    Each revision has a scheduler of its own, so no policy can pair workers of two.
    """

    scope: Scope
    chunk_tokens: int
    scheduler: Scheduler


class Cluster:
    """Holds the members that serve one model. `Membership` tells it what they say."""

    def __init__(self, model: str, new_scheduler: Callable[[], Scheduler]) -> None:
        self.model = model
        self.revisions: dict[Scope, Revision] = {}
        """These have workers that take new work."""
        self._new_scheduler = new_scheduler
        self._by_id: dict[str, Member] = {}
        self._has_lost_decoder = False
        self._regroup()

    # ---- asking ----

    def workers(self) -> list[Member]:
        """Return all members in the order of their ids, including those that are draining."""
        return list(self._by_id.values())

    def prefillers(self) -> list[Member]:
        """Return the prefill-only workers that take new work."""
        return self._prefillers

    def decoders(self) -> list[Member]:
        """Return the workers that take new work and can decode, or those that stand in for them."""
        return self._prefillers if self.prefillers_stand_in else self._decoders

    @property
    def prefillers_stand_in(self) -> bool:
        """True while vLLM's prefill workers answer, because the last decoder has hung."""
        return self._has_lost_decoder and bool(self._prefillers) and not self._decoders

    def worker(self, worker_id: str) -> Member:
        """Return the member with this id, which must exist."""
        return self._by_id[worker_id]

    def is_base_model(self, name: object) -> bool:
        """Tell whether a request's `model` names the cluster's own model, and so no adapter."""
        return name is None or (isinstance(name, str) and name in self._names)

    def adapter_named(self, name: object) -> Adapter | None:
        """Return the adapter that a request's `model` names, or None for the cluster's own model.

        Its content is what most workers report. While none does, it matches no KV.
        """
        if self.is_base_model(name):
            return None
        name = str(name)
        adapters = (worker.report.adapters for worker in self._by_id.values())
        reported = Counter(each[name] for each in adapters if name in each)
        return Adapter(name, reported.most_common(1)[0][0] if reported else "")

    def reason_to_reject(self, info: WorkerInfo) -> str | None:
        """Say why a worker of this model cannot join the others, if it cannot."""
        for member in (each.info for each in self._by_id.values() if each.info.id != info.id):
            if bool(info.url) != bool(member.url):
                return f"its engine is not that of {member.id}."
            its, ours = info.scope, member.scope
            if its.revision == ours.revision and its.dtype != ours.dtype:
                return f"its dtype is {its.dtype}, but that of {member.id} is {ours.dtype}."
        return None

    # ---- joining and leaving ----

    def add(self, worker: Member) -> None:
        """Take in a worker that has just joined."""
        self._has_lost_decoder &= worker.info.role == "prefill"
        self._by_id = dict(sorted((self._by_id | {worker.info.id: worker}).items()))
        self._schedule(worker)

    def remove(self, worker: Member, departure: Departure) -> None:
        """Forget a worker that has gone."""
        del self._by_id[worker.info.id]
        has_hung = departure in (Departure.SILENT, Departure.STALLED)
        is_vllm_decoder = worker.info.role != "prefill" and bool(worker.info.url)
        self._has_lost_decoder |= has_hung and is_vllm_decoder
        if not worker.draining:
            self._unschedule(worker)
        self._regroup()

    def _schedule(self, worker: Member) -> None:
        info = worker.info
        if info.scope not in self.revisions:
            if self.revisions:
                log.warning(
                    "%s has other weights than the workers before it (%.16s), so it is paired "
                    "only with workers that have the same.",
                    info.id,
                    info.scope.revision,
                )
            revision = Revision(info.scope, info.chunk_tokens, self._new_scheduler())
            self.revisions[info.scope] = revision
        self.revisions[info.scope].scheduler.join(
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
        self._regroup()

    def _unschedule(self, worker: Member) -> None:
        scheduler = self.revisions[worker.info.scope].scheduler
        scheduler.leave(worker.info.id)
        if not scheduler.workers:
            del self.revisions[worker.info.scope]

    def _regroup(self) -> None:
        """Work out, once for each change, what every request asks of the members."""
        infos = [worker.info for worker in self._by_id.values()]
        available = [worker for worker in self._by_id.values() if not worker.draining]
        self._prefillers = [worker for worker in available if worker.info.role == "prefill"]
        self._decoders = [worker for worker in available if worker.info.role != "prefill"]
        self._names = {self.model}
        for info in infos:
            self._names |= {info.model, info.scope.model, *info.aliases}
        self.common_info = infos[0] if infos else None
        """Any member's info, for what they all share: the engine and the vocabulary."""
        self.longest_context = max((info.context for info in infos), default=1)
        """The most tokens that any member can hold for one request."""
        self.shortest_context = min((info.context for info in infos), default=1)

    # ---- hearing from workers ----

    def on_report(self, worker: Member, report: Report) -> None:
        """Tell the worker's scheduler of its load and its prefixes."""
        worker.report = report
        worker.reported_jobs = set(report.jobs)
        if report.draining and not worker.draining:
            log.info("%s is draining", worker.info.id)
            worker.draining = True
            self._unschedule(worker)
            self._regroup()
        if worker.draining:
            return
        if report.info.scope != worker.info.scope:
            log.info("%s has new weights", worker.info.id)
            self._unschedule(worker)
            worker.info = report.info
            worker.next_report = None
            self._schedule(worker)
        scheduler = self.revisions[worker.info.scope].scheduler
        scheduler.report(worker.info.id, report.load, worker.reported_jobs)
        _update_prefixes(scheduler, worker, report)

    def on_measurement(self, reader: Member, measured: Measured) -> None:
        """Tell the reader's scheduler how fast one of its links is."""
        if not reader.draining:
            scheduler = self.revisions[reader.info.scope].scheduler
            scheduler.measure_link(
                measured.source, reader.info.id, measured.bytes, measured.seconds
            )


def _update_prefixes(scheduler: Scheduler, worker: Member, report: Report) -> None:
    has_moved = scheduler.set_owners(worker.info.id, _owners_in(report))
    if report.complete:
        scheduler.forget_prefixes(worker.info.id)
    elif has_moved or report.number != worker.next_report:
        worker.next_report = None
        worker.send(Resync())
        return
    worker.next_report = report.number + 1
    for tier, change in report.prefixes.items():
        was_full = tier in scheduler.indexes and scheduler.indexes[tier].ignored
        scheduler.hold(worker.info.id, tier, _hints_in(change.added), _hints_in(change.removed))
        index = scheduler.indexes[tier]
        if index.ignored and not was_full:
            log.warning(
                "the index of the %s is full at %d entries. Requests are placed without regard to "
                "the prefixes that it has no room for.",
                tier,
                len(index),
            )


def _owners_in(report: Report) -> dict[str, str]:
    """A host's cache has entries of its own for each layout."""
    layout = report.info.layout
    return {tier: f"{use.owner} {layout}" for tier, use in report.tiers.items() if use.owner}


def _hints_in(packed: bytes) -> "array[int]":
    return array("q", packed[: len(packed) // 8 * 8])
