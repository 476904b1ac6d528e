"""The state behind placement. The router and the trace simulator both run this."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvfabric.base.errors import KVFabricError
from kvfabric.scheduler.estimate import Estimate, estimate, step_time
from kvfabric.scheduler.index import PrefixIndex
from kvfabric.scheduler.inflight import InflightPrefix, InflightPrefixes
from kvfabric.scheduler.placement import UNMEASURED_RATE, Peer, Policy, Request, Worker
from kvfabric.scheduler.rate import Rate
from kvfabric.scheduler.speeds import Speeds

POOL = "pool"
PEER = "peer"
MEMORY_S = 60.0
"""After this long a slow link or worker is tried afresh, in case it has recovered."""
OPTIMISM = 2
"""An untried link counts as this much faster than the fastest so far. More would outweigh a hit."""


class NoDecoder(KVFabricError):
    """No decode worker can take the request: none has joined, or none has the context for it."""


class Overloaded(KVFabricError):
    """The request would miss a target, by `excess` seconds."""

    def __init__(self, what: str, seconds: float, target: float) -> None:
        super().__init__(f"{what} would take {seconds:.3g} s, and the target is {target:g} s")
        self.excess = seconds - target


class Load(msgspec.Struct, frozen=True):
    """A worker's load, as the worker last reported it."""

    queued_tokens: int = 0
    free_tokens: int = 1 << 62
    prefill_rate: float = 0.0
    other_requests: int = 0
    """Counts the requests that it decodes for another router, or for none."""
    tier_rates: dict[str, float] = {}
    gpu_utilization: float | None = None
    lends_tiers: bool = True
    """Whether peers can borrow from its tiers, and not only from its pool."""


class Hints(NamedTuple):
    """A prompt's hints: one for each block, by block size, and one for each chunk of the tiers."""

    blocks: Mapping[int, Sequence[int]] = {}
    chunks: Sequence[int] = ()
    chunk_tokens: int = 0


@dataclass(eq=False)
class Decision:
    """A placed request. Its work counts against its workers until `Scheduler.finish`.

    `peer` is the worker to fetch a prefix from first, if that is worthwhile.
    """

    job: str
    request: Request
    prefiller: Worker | None
    decoder: Worker
    peer: Peer | None
    estimate: Estimate
    _inflight: InflightPrefix | None = None
    _inbound_bytes: int = 0
    _is_prefilled: bool = False

    @property
    def spare_from(self) -> int:
        """From this token on the prefix moves, so that the peer need not keep its copy.

        A part that several workers hold is popular, and all their copies stay.
        """
        assert self.peer
        others = (tokens for name, tokens in self.request.pooled.items() if name != self.peer.id)
        return max(others, default=0)


@dataclass
class _WorkerState:
    """What the scheduler knows of a worker and does not show to policies."""

    load: Load = field(default_factory=Load)
    owners: Mapping[str, str] = field(default_factory=dict)
    measured_at: float = 0.0
    """When the worker last reported a new prefill rate."""
    decoding: int = 0
    context_tokens: int = 0
    """The prompts of the requests that it decodes for this router have this many tokens."""
    unreported: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each job that `load` lacks, this gives the tokens to compute and to make room for."""
    unreported_tokens: int = 0
    unreported_room: int = 0
    """These two are the sums of those."""

    def expect(self, job: str, tokens: int, room: int) -> None:
        """Count a job until `settle`."""
        self.settle(job)
        self.unreported[job] = tokens, room
        self.unreported_tokens += tokens
        self.unreported_room += room

    def settle(self, job: str) -> None:
        """Stop counting a job, if it is counted."""
        if job in self.unreported:
            tokens, room = self.unreported.pop(job)
            self.unreported_tokens -= tokens
            self.unreported_room -= room


class Scheduler:
    """Tracks the workers' loads, prefixes and links, and asks a policy to place each request.

    It belongs to one thread, which in the router is the event loop's. It never reads a clock.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        always_hand_off: bool = True,
        ttft_target: float | None = None,
        itl_target: float | None = None,
        speeds: Speeds | None = None,
    ) -> None:
        assert speeds or not itl_target
        self._policy = policy
        self._always_hand_off = always_hand_off
        self._ttft_target = ttft_target
        self._itl_target = itl_target
        self._speeds = speeds
        self.workers: dict[str, Worker] = {}
        self._states: dict[str, _WorkerState] = {}
        self._prefillers: list[Worker] = []
        self._decoders: list[Worker] = []
        self._shortest_context = 0
        self._with_checkpoints: set[str] = set()
        self._now = 0.0
        self.usual_rate = UNMEASURED_RATE
        self._usual_prompt = Rate()
        """The mean number of tokens in the latest prompts."""
        self._fastest_link = 0.0
        self.block_sizes: set[int] = set()
        self.indexes: dict[str, PrefixIndex] = {POOL: PrefixIndex()}
        """There is one for the pools, and one for each kind of tier."""
        self._inflight = InflightPrefixes()
        self._links: dict[tuple[str, str], tuple[Rate, float]] = {}
        """For each source and reader, this gives the link's rate and when it was last used."""

    # ---- what workers tell us ----

    def join(self, worker: Worker) -> None:
        """Add a worker. Until it reports a prefill rate, it is taken to have the usual one."""
        worker.prefill_rate = self.usual_rate
        self.workers[worker.id] = worker
        self._states[worker.id] = _WorkerState()
        self._update_step(worker)
        self._regroup()

    def leave(self, name: str) -> None:
        """Remove a worker, with its prefixes and links. Its decisions must still be finished."""
        del self.workers[name]
        del self._states[name]
        for index in self.indexes.values():
            index.drop(name)
        self._forget_links([link for link in self._links if name in link])
        self._regroup()

    def _regroup(self) -> None:
        workers = sorted(self.workers.values(), key=lambda worker: worker.id)
        self._prefillers = [worker for worker in workers if worker.role == "prefill"]
        self._decoders = [worker for worker in workers if worker.role != "prefill"]
        self._shortest_context = min((worker.context for worker in workers), default=0)
        self._with_checkpoints = {worker.id for worker in workers if worker.has_checkpoints}
        self.block_sizes = {worker.block_tokens for worker in workers}

    def report(self, name: str, load: Load, jobs: Container[str]) -> None:
        """Take a worker's report of its load. `jobs` are those that the load includes."""
        state = self._states[name]
        has_new_rate = load.prefill_rate != state.load.prefill_rate
        state.load = load
        for job in [job for job in state.unreported if job in jobs]:
            state.settle(job)
        self._update_load(self.workers[name])
        if has_new_rate and load.prefill_rate:
            self.workers[name].prefill_rate = load.prefill_rate
            state.measured_at = self._now
            if self.usual_rate == UNMEASURED_RATE:
                self.tick(self._now)

    def _update_load(self, worker: Worker) -> None:
        """Set the load that policies see: the last report, plus the jobs that it lacks."""
        state = self._states[worker.id]
        load = state.load
        worker.queued_tokens = load.queued_tokens + state.unreported_tokens
        worker.free_tokens = load.free_tokens - state.unreported_room
        worker.decoding = load.other_requests + state.decoding
        worker.tier_rates = load.tier_rates
        self._update_step(worker)

    def _update_step(self, worker: Worker) -> None:
        """Set the worker's `step_s`. Other routers' prompts are taken to be as long as ours."""
        if self._speeds and worker.role != "prefill":
            state = self._states[worker.id]
            others_tokens = state.load.other_requests * self._usual_prompt.value
            context_tokens = state.context_tokens + others_tokens
            worker.step_s = self._speeds.step_s(worker.decoding + 1, context_tokens)

    def hold(self, name: str, tier: str, added: Iterable[int], removed: Iterable[int]) -> None:
        """Record the hints that a worker's pool, or one of its tiers, has gained and lost."""
        index = self._index_of(tier)
        index.remove(name, removed)
        index.add(name, added)

    def _index_of(self, tier: str) -> PrefixIndex:
        if tier not in self.indexes:
            self.indexes[tier] = PrefixIndex()
        return self.indexes[tier]

    def set_owners(self, name: str, owners: Mapping[str, str]) -> bool:
        """Say whose each of a worker's tiers is. Workers with the same owner hold the same.

        Return True if that is news. What the worker held in those tiers is then forgotten.
        """
        state = self._states[name]
        earlier, state.owners = state.owners, owners
        for tier in {*owners, *earlier}:
            if owners.get(tier) != earlier.get(tier):
                self._index_of(tier).set_owner(name, owners.get(tier))
        return owners != earlier

    def forget_prefixes(self, name: str) -> None:
        """Forget all that a worker holds, in its pool and in its tiers."""
        for index in self.indexes.values():
            index.clear(name)

    def measure_link(self, source: str, reader: str, size: int, seconds: float) -> None:
        """Record that `reader` read `size` bytes from `source` in `seconds`."""
        if size and seconds and source in self.workers and reader in self.workers:
            rate, _ = self._links.get((source, reader)) or (Rate(), 0)
            rate.add(size, seconds)
            self._links[source, reader] = rate, self._now
            self.workers[reader].links[source] = rate.value
            self._fastest_link = max(self._fastest_link, rate.value)

    def tick(self, now: float) -> None:
        """Set the time, and age the measurements. Call it at least once a second."""
        self._now = now
        stale = [link for link, (_, used_at) in self._links.items() if now - used_at > MEMORY_S]
        self._forget_links(stale)
        loads = [state.load for state in self._states.values()]
        rates = [load.prefill_rate for load in loads if load.prefill_rate]
        if rates:
            self.usual_rate = sum(rates) / len(rates)
        for name, state in self._states.items():
            if not state.load.prefill_rate or now - state.measured_at > MEMORY_S:
                self.workers[name].prefill_rate = max(self.usual_rate, state.load.prefill_rate)

    def _forget_links(self, links: list[tuple[str, str]]) -> None:
        for source, reader in links:
            del self._links[source, reader]
            if reader in self.workers:
                self.workers[reader].links.pop(source, None)

    # ---- placing ----

    def survey(self, prompt_tokens: int, max_tokens: int, hints: Hints) -> Request:
        """Find who holds how much of a prompt, and make the `Request` that a policy sees."""
        most = max(prompt_tokens - 1, 0)  # the last token is always computed
        workers = self.workers
        peer: Peer | None = None
        peer_tokens, peer_tier, peer_load_s = 0, None, 0.0

        pooled: dict[str, int] = {}
        for size, blocks in hints.blocks.items():
            held = self._match(self.indexes[POOL], blocks, size, most)
            best = next((name for name in reversed(held) if workers[name].lends), None)
            if best and min(held[best] * size, most) > peer_tokens:
                peer_tokens = min(held[best] * size, most)
                peer = Peer(best, peer_tokens)
            # Only now, because a prefix that is still being computed cannot be fetched.
            self._inflight.extend(held, blocks)
            for name, count in held.items():
                tokens = count * size
                pooled[name] = tokens if tokens < most else most  # min() is slower

        stored: dict[str, dict[str, int]] = {}
        for tier, index in self.indexes.items():
            if tier == POOL or not hints.chunks:
                continue
            for name, count in self._match(index, hints.chunks, hints.chunk_tokens, most).items():
                tokens = min(count * hints.chunk_tokens, most)
                stored.setdefault(name, {})[tier] = tokens
                lends = workers[name].lends and self._states[name].load.lends_tiers
                if tokens > peer_tokens and lends:
                    peer_tokens, peer_tier = tokens, tier
                    peer = Peer(name, tokens)
                    rate = workers[name].tier_rates.get(tier, float("inf"))
                    peer_load_s = tokens / rate

        return Request(
            prompt_tokens,
            max_tokens,
            pooled,
            stored,
            peer,
            may_skip_handoff=not self._always_hand_off,
            usual_rate=self.usual_rate,
            untried_link=OPTIMISM * self._fastest_link or float("inf"),
            speeds=self._speeds,
            peer_tier=peer_tier,
            peer_load_s=peer_load_s,
        )

    def _match(
        self, index: PrefixIndex, hints: Sequence[int], size: int, most: int
    ) -> dict[str, int]:
        """Count the blocks or chunks that each holder can resume after, with the longest last."""
        held = index.match(hints)
        if not self._with_checkpoints:
            return held
        limits = {}
        for name, count in held.items():
            if name in self._with_checkpoints:
                # A prefill worker leaves the last token to the decoder, and runs the one before.
                tokens = most - 1 if self.workers[name].role == "prefill" else most
                limits[name] = min(count, max(tokens, 0) // size)
        if limits:
            held |= index.last_checkpoints(hints, limits)
        by_length = sorted(held.items(), key=lambda each: each[1])
        return {holder: count for holder, count in by_length if count}

    def place(
        self,
        job: str,
        prompt_tokens: int,
        max_tokens: int,
        hints: Hints,
        *,
        avoid: Collection[str] = (),
        may_refuse: bool = True,
        may_skip: bool = True,
        may_fetch: bool = True,
        prefillers_stand_in: bool = False,
    ) -> Decision:
        """Choose workers for a request and add its work to their loads.

        Call `prefilled` once the decoder has the KV, and `finish` in any case. It raises NoDecoder,
        or Overloaded if `may_refuse`. `may_skip=False` forbids skipping the handoff, and
        `may_fetch=False` a peer's prefix. If `prefillers_stand_in`, one of those does the decoder's
        work, and there is no handoff.
        """
        prefillers = [] if prefillers_stand_in else self._prefillers
        decoders = self._prefillers if prefillers_stand_in else self._decoders
        if avoid or prompt_tokens + max_tokens > self._shortest_context:
            prefillers = _eligible(prefillers, prompt_tokens, avoid)
            decoders = _eligible(decoders, prompt_tokens + max_tokens, avoid)
        if not decoders:
            raise NoDecoder
        request = self.survey(prompt_tokens, max_tokens, hints)
        request.may_skip_handoff &= may_skip
        if not may_fetch:
            request.peer = None
        if prompt_tokens == 1:
            # The decoder always runs the last token, so there is nothing to hand over.
            prefillers = []
        if self._itl_target:
            decoders = _within_target(request, decoders, self._itl_target, may_refuse)
        placement = self._policy.place(request, prefillers, decoders)
        prefiller = None if placement.prefill is None else self.workers[placement.prefill]
        decoder = self.workers[placement.decode]
        expected = estimate(request, prefiller, decoder, placement.fetch)
        if may_refuse and self._ttft_target and expected.ttft > self._ttft_target:
            raise Overloaded("the first token", expected.ttft, self._ttft_target)
        peer = request.peer if expected.fetch else None
        decision = Decision(job, request, prefiller, decoder, peer, expected)
        self._record(decision, hints)
        return decision

    def _record(self, decision: Decision, hints: Hints) -> None:
        """Add a decision's work to its workers' loads, ahead of their own reports."""
        request = decision.request
        decoder = decision.decoder
        computer = decision.prefiller or decoder
        missing = request.prompt_tokens - request.pooled.get(decoder.id, 0)
        work = request.prompt_tokens - decision.estimate.cached_tokens
        self._states[decoder.id].decoding += 1
        self._states[decoder.id].context_tokens += request.prompt_tokens
        self._usual_prompt.add(request.prompt_tokens, 1)
        self._states[decoder.id].expect(decision.job, 0, missing)
        self._states[computer.id].expect(decision.job, work, missing)
        if decision.prefiller:
            decision._inbound_bytes = missing * decoder.token_bytes
            decoder.inbound_bytes += decision._inbound_bytes
        blocks = hints.blocks.get(computer.block_tokens, ())
        held = request.pooled.get(computer.id, 0) // computer.block_tokens
        is_divisible = not computer.has_checkpoints
        decision._inflight = self._inflight.add(
            computer.id, blocks, held, is_divisible=is_divisible
        )
        self._update_load(computer)
        self._update_load(decoder)

    def _is_member(self, worker: Worker) -> bool:
        """Return whether the worker is still here, and not replaced by another of its name."""
        return self.workers.get(worker.id) is worker

    def prefilled(self, decision: Decision) -> None:
        """Record that the decoder has the prompt's KV. Calling it again does no harm."""
        computer = decision.prefiller or decision.decoder
        decision.decoder.inbound_bytes -= decision._inbound_bytes
        if decision._inflight:
            self._inflight.remove(decision._inflight)
        if self._is_member(computer):
            self._states[computer.id].settle(decision.job)
            self._update_load(computer)
        decision._inflight = None
        decision._inbound_bytes = 0
        decision._is_prefilled = True

    def finish(self, decision: Decision) -> None:
        """Record that a request has ended, however it did. Call it once for each decision."""
        if not decision._is_prefilled:
            self.prefilled(decision)
        decoder = decision.decoder
        if self._is_member(decoder):
            self._states[decoder.id].decoding -= 1
            self._states[decoder.id].context_tokens -= decision.request.prompt_tokens
            self._states[decoder.id].settle(decision.job)
            self._update_load(decoder)


def _eligible(workers: list[Worker], tokens: int, avoid: Collection[str]) -> list[Worker]:
    return [worker for worker in workers if worker.context >= tokens and worker.id not in avoid]


def _within_target(
    request: Request, decoders: list[Worker], target: float, may_refuse: bool
) -> list[Worker]:
    """Return the decoders whose steps would keep to the target. An idle one can do no better."""
    within = [each for each in decoders if not each.decoding or step_time(request, each) <= target]
    if within:
        return within
    fastest = min(decoders, key=lambda each: each.step_s)
    if may_refuse:
        raise Overloaded("each further token", step_time(request, fastest), target)
    return [fastest]
