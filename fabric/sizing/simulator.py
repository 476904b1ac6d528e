"""Simulates a cluster. Placement and eviction are the real code.

A worker computes one prompt at a time, in order. It loads or fetches a prefix while the request
waits. The KV streams to a decoder, which keeps no cache and takes in one transfer at a time.
Without prefill workers, each worker computes its own prompts between its decode steps.

Routers take the requests in turn. Each knows of the others' only what the workers report.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from kvfabric.kv.keys import Key
from kvfabric.kv.pool import Blocks
from kvfabric.router.rates import Rates
from kvfabric.scheduler import Worker
from kvfabric.scheduler.estimate import UNSTREAMED_SHARE
from kvfabric.scheduler.policies import policy_named
from kvfabric.scheduler.rate import MEASURED_TOKENS, Rate
from kvfabric.scheduler.scheduler import POOL, Decision, Hints, Load, Overloaded, Scheduler
from kvfabric.scheduler.speeds import HANDOFF_S
from kvfabric.sizing.caches import SimulatedCache
from kvfabric.sizing.engine import Events, SimulatedEngine
from kvfabric.sizing.traces.reading import TraceEntry

HEARTBEAT_S = 0.5
REPORT_S = 0.01
"""A worker reports this long after it has got a request."""
_UNLIMITED_TOKENS = 1 << 62


@dataclass(frozen=True)
class Scenario:
    """A scenario describes the simulated cluster. Its `rates` say how many workers there are."""

    rates: Rates
    block_tokens: int
    policy: str = "cost"
    routers: int = 1
    ttft_target: float | None = None
    itl_target: float | None = None
    refuses: bool = True
    """If this is false, a request is served even though it would miss a target."""
    routers_know_speeds: bool = True


@dataclass
class SimulationTally:
    """A tally collects what happened in one simulation."""

    ttfts: list[float] = field(default_factory=list)
    itls: list[float] = field(default_factory=list)
    """For each answer of several tokens, this has the mean time between two of them."""
    input_tokens: int = 0
    cached_tokens: int = 0
    block_hits: int = 0
    bytes_moved: int = 0
    rejected: int = 0
    computed: Counter[str] = field(default_factory=Counter)
    prefill_seconds: float = 0.0
    decision_seconds: list[float] = field(default_factory=list)
    scheduler_seconds: float = 0.0
    """All the time spent in the scheduler. Like `decision_seconds`, it is real time."""


@dataclass
class _PlacedRequest:
    """A request that the scheduler has placed."""

    entry: TraceEntry
    scheduler: Scheduler
    decision: Decision
    tokens_to_compute: int
    room: int
    """It takes this many tokens of its decoder's pool."""
    blocks: Blocks | None = None
    fetched_blocks: int = 0
    fetched_at: float = 0.0
    prefilled_at: float = 0.0
    first_token_at: float = 0.0

    @property
    def keys(self) -> list[Key]:
        return cast(list[Key], self.entry.hash_ids)


@dataclass
class _SimulatedWorker:
    """A simulated worker of any role."""

    name: str
    role: str
    engine: SimulatedEngine
    cache: SimulatedCache
    tiers: list[SimulatedCache]
    free_tokens: int
    prefill_rate: Rate = field(default_factory=Rate)
    prompts: deque[_PlacedRequest] = field(default_factory=deque)
    """It computes the first of these."""
    waiting_tokens: int = 0
    waiting_for_room: deque[_PlacedRequest] = field(default_factory=deque)
    jobs: set[str] = field(default_factory=set)
    """The jobs that have been admitted."""
    requests: Counter[Scheduler] = field(default_factory=Counter)
    """Counts what it has to decode for each router, whether that runs or waits."""
    link_free_at: float = 0.0


class Simulator:
    """A simulator replays one trace, once, on the thread that calls `run`."""

    def __init__(self, scenario: Scenario, entries: list[TraceEntry]) -> None:
        self._scenario = scenario
        self._rates = rates = scenario.rates
        self._entries = entries
        self._events = Events()
        self.tally = SimulationTally()
        self._schedulers = [
            Scheduler(
                policy_named(scenario.policy),
                ttft_target=scenario.ttft_target,
                itl_target=scenario.itl_target,
                speeds=rates.speeds if scenario.routers_know_speeds else None,
            )
            for _ in range(scenario.routers)
        ]
        self._most_blocks = sum(len(entry.hash_ids) for entry in entries) + 1
        self._shared_tiers: dict[str, SimulatedCache] = {}
        self._workers: dict[str, _SimulatedWorker] = {}
        for number in range(rates.prefill_workers):
            self._add_worker("prefill", number)
        for number in range(rates.decode_workers):
            self._add_worker("decode" if rates.prefill_workers else "both", number)

    def _add_worker(self, role: str, number: int) -> None:
        rates = self._rates
        name = f"{role}-{number:04}"
        pool = self._new_cache(POOL, 0 if role == "decode" else rates.pool_tokens, math.inf)
        tiers = []
        for tier in rates.tiers if role != "decode" else ():
            cache = self._shared_tiers.get(tier.name) or self._new_cache(
                tier.name, tier.bytes // rates.token_bytes, tier.bytes_per_s
            )
            if tier.shared:
                self._shared_tiers[tier.name] = cache
            tiers.append(cache)
        for cache in (pool, *tiers):
            cache.holders.append(name)
        room = _UNLIMITED_TOKENS if role == "prefill" else rates.pool_tokens
        engine = SimulatedEngine(self._events, rates.speeds)
        self._workers[name] = _SimulatedWorker(name, role, engine, pool, tiers, room)
        for scheduler in self._schedulers:
            worker = Worker(id=name, role=role, lends=True, token_bytes=rates.token_bytes)
            worker.block_tokens = self._scenario.block_tokens
            scheduler.join(worker)

    def _new_cache(self, name: str, tokens: int, bytes_per_s: float) -> SimulatedCache:
        return SimulatedCache(
            name, min(tokens // self._scenario.block_tokens, self._most_blocks), bytes_per_s
        )

    def run(self, on_progress: Callable[[], None] = lambda: None) -> SimulationTally:
        """Replay the trace until its last request has finished, and return the tally."""
        events = self._events
        next_heartbeat = 0.0
        computers = [worker for worker in self._workers.values() if worker.role != "decode"]
        for number, entry in enumerate(self._entries):
            events.run_until(entry.timestamp / 1e3)
            if events.now >= next_heartbeat:
                next_heartbeat = events.now + HEARTBEAT_S
                self._tell_all(Scheduler.tick, events.now)
                for worker in computers:
                    self._report(worker)
            self._arrive(self._schedulers[number % self._scenario.routers], str(number), entry)
            on_progress()
        events.run_until(math.inf)
        return self.tally

    # ---- the routers ----

    def _timed(self, call: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        """Call the scheduler, and add the real time that it takes to the tally."""
        started = time.perf_counter()
        try:
            return call(*arguments, **more)
        finally:
            self.tally.scheduler_seconds += time.perf_counter() - started

    def _tell_all(self, method: Callable[..., None], *arguments: Any) -> None:
        for scheduler in self._schedulers:
            self._timed(method, scheduler, *arguments)

    def _report(self, worker: _SimulatedWorker) -> None:
        """Tell the schedulers a worker's load, as a heartbeat does."""
        rates = self._rates
        queued = int(worker.waiting_tokens + worker.engine.tokens_left)
        rate = round(worker.prefill_rate.value or 1 / rates.speeds.prefill_token_s, 6)
        tier_rates = {tier.name: tier.bytes_per_s / rates.token_bytes for tier in worker.tiers}
        for scheduler in self._schedulers:
            others = worker.requests.total() - worker.requests[scheduler]
            load = Load(queued, worker.free_tokens, rate, others, tier_rates)
            self._timed(scheduler.report, worker.name, load, worker.jobs)

    def _report_soon(self, worker: _SimulatedWorker) -> None:
        """Report a new request. Only the routers that have not placed it need to hear."""
        if self._scenario.routers > 1:
            self._events.at(self._events.now + REPORT_S, self._report, worker)

    def _report_blocks(self, worker: _SimulatedWorker) -> None:
        for cache in (worker.cache, *worker.tiers):
            added, removed = cache.take_changes()
            for holder in cache.holders if added or removed else ():
                self._tell_all(Scheduler.hold, holder, cache.name, added, removed)

    def _arrive(self, scheduler: Scheduler, job: str, entry: TraceEntry) -> None:
        scenario = self._scenario
        tally = self.tally
        chunks = entry.hash_ids if self._rates.tiers else ()
        hints = Hints({scenario.block_tokens: entry.hash_ids}, chunks, scenario.block_tokens)
        lengths = max(entry.input_length, 2), entry.output_length
        before = tally.scheduler_seconds
        try:
            decision = self._timed(
                scheduler.place, job, *lengths, hints, may_refuse=scenario.refuses
            )
        except Overloaded:
            tally.rejected += 1
            return
        finally:
            tally.decision_seconds.append(tally.scheduler_seconds - before)
        tokens_to_compute = entry.input_length - decision.estimate.cached_tokens
        room = min(entry.input_length + entry.output_length, self._rates.pool_tokens)
        request = _PlacedRequest(entry, scheduler, decision, tokens_to_compute, room)
        decoder = self._workers[decision.decoder.id]
        decoder.requests[scheduler] += 1
        self._report_soon(decoder)
        if decision.prefiller:
            self._enqueue(self._workers[decision.prefiller.id], request)
        else:
            self._wait_for_room(request)

    # ---- prefill ----

    def _enqueue(self, worker: _SimulatedWorker, request: _PlacedRequest) -> None:
        self._load_prefix(worker, request)
        worker.jobs.add(request.decision.job)
        worker.prompts.append(request)
        worker.waiting_tokens += request.tokens_to_compute
        self._report_soon(worker)
        if len(worker.prompts) == 1:
            self._take_next_prompt(worker)

    def _load_prefix(self, reader: _SimulatedWorker, request: _PlacedRequest) -> None:
        """Load from each tier that beats recomputing, and then fetch from the request's peer."""
        peer = request.decision.peer
        if not (reader.tiers or peer):
            return
        size = self._scenario.block_tokens
        speeds = self._rates.speeds
        held = reader.cache.count(request.keys)
        seconds = 0.0
        for tier in reader.tiers:
            count = self._count_in_tier(tier, request)
            loading = (count - held) * size * self._rates.token_bytes / tier.bytes_per_s
            if count > held and loading < speeds.prefill_s(count * size, held * size):
                request.fetched_blocks = held = count
                seconds += loading
        if peer:
            seconds += self._fetch(self._workers[peer.id], reader, request, held)
        if seconds:
            reader.link_free_at = max(reader.link_free_at, self._events.now) + seconds
            request.fetched_at = reader.link_free_at

    def _count_in_tier(self, tier: SimulatedCache, request: _PlacedRequest) -> int:
        blocks_in_chunk = max(self._rates.chunk_tokens // self._scenario.block_tokens, 1)
        return tier.count(request.keys) // blocks_in_chunk * blocks_in_chunk

    def _fetch(
        self, peer: _SimulatedWorker, reader: _SimulatedWorker, request: _PlacedRequest, held: int
    ) -> float:
        """Read the blocks past `held` from a peer's pool or tiers, and return the seconds."""
        lent = peer.cache.pool.lend(request.keys)
        count = len(lent.ids)
        lent.release(math.ceil(request.decision.spare_from / self._scenario.block_tokens))
        bytes_per_s = math.inf
        for tier in peer.tiers:
            if self._count_in_tier(tier, request) > count:
                count = self._count_in_tier(tier, request)
                bytes_per_s = tier.bytes_per_s
        request.fetched_blocks = max(request.fetched_blocks, count)
        tokens = max(count - held, 0) * self._scenario.block_tokens
        loading = tokens * self._rates.token_bytes / bytes_per_s
        return HANDOFF_S + loading + self._move(peer.name, reader.name, tokens)

    def _move(self, source: str, reader: str, tokens: int) -> float:
        """Count a transfer, and return the seconds that it takes on the link."""
        size = tokens * self._rates.token_bytes
        seconds = size / self._rates.link_bytes_per_s
        self.tally.bytes_moved += size
        self._tell_all(Scheduler.measure_link, source, reader, size, seconds)
        return seconds

    def _take_next_prompt(self, worker: _SimulatedWorker) -> None:
        tally = self.tally
        request = worker.prompts[0]
        length = request.entry.input_length
        request.blocks = self._reserve(worker, request)
        hits = max(request.blocks.reused, request.fetched_blocks)
        cached = min(hits * self._scenario.block_tokens, length)
        tally.input_tokens += length
        tally.cached_tokens += cached
        tally.block_hits += hits
        tally.computed[worker.name] += length - cached
        seconds = self._rates.speeds.prefill_s(length, cached)
        tally.prefill_seconds += seconds
        start = max(self._events.now, request.fetched_at)
        self._events.at(start, self._compute, worker, length - cached, seconds)
        if request.decision.prefiller:
            request.prefilled_at = start + seconds
            self._wait_for_room(request)

    def _reserve(self, worker: _SimulatedWorker, request: _PlacedRequest) -> Blocks:
        """Hold the prompt's blocks, and the answer's too if it is decoded here."""
        pool = worker.cache.pool
        count = len(request.keys)
        if not request.decision.prefiller and pool.total < self._most_blocks:
            count = max(count, request.room // self._scenario.block_tokens)
        # Admission has made sure of the room, except for what rounding to blocks adds.
        blocks = pool.reserve(min(count, pool.total), request.keys)
        blocks = blocks or pool.reserve(len(pool.match(request.keys)), request.keys)
        assert blocks
        return blocks

    def _compute(self, worker: _SimulatedWorker, tokens: int, seconds: float) -> None:
        worker.waiting_tokens -= worker.prompts[0].tokens_to_compute
        if tokens >= MEASURED_TOKENS:
            worker.prefill_rate.add(tokens, seconds)
        worker.engine.prefill(tokens, seconds, partial(self._end_prefill, worker))

    def _end_prefill(self, worker: _SimulatedWorker) -> None:
        request = worker.prompts.popleft()
        assert request.blocks
        request.blocks.publish(request.keys[: len(request.blocks.ids)])
        worker.cache.pool.credit(request.keys[: request.fetched_blocks])
        for tier in worker.tiers:
            tier.store(request.keys)
        if request.decision.prefiller:
            request.blocks.release()
            worker.jobs.remove(request.decision.job)
        if worker.prompts:
            self._take_next_prompt(worker)
        self._report(worker)
        self._report_blocks(worker)
        self._timed(request.scheduler.prefilled, request.decision)
        if not request.decision.prefiller:
            self._note_first_token(request)
            self._decode(worker, request, request.entry.output_length - 1, lambda: None)

    # ---- decode ----

    def _wait_for_room(self, request: _PlacedRequest) -> None:
        decoder = self._workers[request.decision.decoder.id]
        decoder.waiting_for_room.append(request)
        self._admit(decoder)

    def _admit(self, decoder: _SimulatedWorker) -> None:
        """Start as many of the waiting requests as the decoder has room for."""
        waiting = decoder.waiting_for_room
        while waiting and len(decoder.jobs) < self._rates.max_batch:
            if waiting[0].room > decoder.free_tokens:
                return
            request = waiting.popleft()
            decoder.free_tokens -= request.room
            decoder.jobs.add(request.decision.job)
            if request.decision.prefiller:
                self._transfer(request.decision.prefiller.id, decoder, request)
            else:
                self._enqueue(decoder, request)
            self._report(decoder)

    def _transfer(self, prefiller: str, decoder: _SimulatedWorker, request: _PlacedRequest) -> None:
        seconds = self._move(prefiller, decoder.name, request.entry.input_length)
        decoder.link_free_at = max(decoder.link_free_at, self._events.now) + seconds
        loaded = max(decoder.link_free_at, request.prefilled_at + seconds * UNSTREAMED_SHARE)
        steps = max(request.entry.output_length, 1)
        after_first = partial(self._note_first_token, request)
        ready_at = loaded + self._rates.speeds.handoff_s
        self._events.at(ready_at, self._decode, decoder, request, steps, after_first)

    def _decode(
        self,
        decoder: _SimulatedWorker,
        request: _PlacedRequest,
        steps: int,
        after_first: Callable[[], None],
    ) -> None:
        if steps < 1:
            self._finish(decoder, request)
            return
        context = request.entry.input_length + request.entry.output_length // 2
        decoder.engine.decode(context, steps, after_first, partial(self._finish, decoder, request))

    def _note_first_token(self, request: _PlacedRequest) -> None:
        request.first_token_at = self._events.now
        self.tally.ttfts.append(request.first_token_at - request.entry.timestamp / 1e3)

    def _finish(self, decoder: _SimulatedWorker, request: _PlacedRequest) -> None:
        gaps = request.entry.output_length - 1
        if gaps > 0:
            self.tally.itls.append((self._events.now - request.first_token_at) / gaps)
        if request.blocks:
            request.blocks.release()
        decoder.free_tokens += request.room
        decoder.jobs.remove(request.decision.job)
        decoder.requests[request.scheduler] -= 1
        self._timed(request.scheduler.finish, request.decision)
        self._report(decoder)
        self._admit(decoder)
