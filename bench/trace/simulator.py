"""This module simulates a cluster as a queue of timed events.

Placement and eviction are the real code, and the engines are arithmetic.

A prefiller computes one request at a time, in order. It fetches a prefix while the request waits.
The KV streams to a decoder, which keeps no cache, and holds each request for its output at a fixed
rate. Each worker takes in one transfer at a time.

Routers take the requests in turn. Each knows of the others' only what the workers report.
"""

import heapq
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from kvfabric.bench.trace.reading import Entry
from kvfabric.kv.keys import Key
from kvfabric.kv.pool import BlockPool, Blocks
from kvfabric.scheduler import Worker
from kvfabric.scheduler.estimate import HANDOFF_S, UNSTREAMED_SHARE
from kvfabric.scheduler.policies import policy_named
from kvfabric.scheduler.scheduler import POOL, Decision, Hints, Load, Overloaded, Scheduler

HEARTBEAT_S = 0.5
REPORT_S = 0.01
"""A worker reports this long after it has got a request."""
_UNLIMITED_TOKENS = 1 << 62


@dataclass(frozen=True)
class Setup:
    """A setup describes the simulated cluster.

    The two rates are in tokens a second, and `link` is in bytes a second.
    """

    policy: str
    prefill: int
    decode: int
    cache_tokens: int
    prefill_rate: float
    decode_rate: float
    max_batch: int
    token_bytes: int
    link: float
    block_tokens: int
    ttft_target: float | None = None
    routers: int = 1


@dataclass
class Tally:
    """A tally collects what happened in one simulation."""

    ttfts: list[float] = field(default_factory=list)
    input_tokens: int = 0
    cached_tokens: int = 0
    block_hits: int = 0
    bytes_moved: int = 0
    rejected: int = 0
    computed: dict[str, int] = field(default_factory=dict)
    decision_seconds: list[float] = field(default_factory=list)
    scheduler_seconds: float = 0.0
    """This is all the time spent in the scheduler. Like `decision_seconds`, it is real time."""


@dataclass
class _Request:
    """This is a request that the scheduler has placed."""

    entry: Entry
    scheduler: Scheduler
    decision: Decision
    tokens_to_compute: int
    fetched_blocks: int = 0
    fetched_at: float = 0.0

    @property
    def keys(self) -> list[Key]:
        return cast(list[Key], self.entry.hash_ids)


class _Prefiller:
    """A simulated prefill worker has a real block pool, and computes the head of its queue."""

    def __init__(self, name: str, blocks: int) -> None:
        self.name = name
        self.changes: dict[Any, bool] = {}
        """This maps each key that came or went since the last report to whether it is held."""
        self.pool = BlockPool(blocks, on_findable=self.changes.__setitem__)
        self.queue: deque[_Request] = deque()
        self.waiting_tokens = 0
        self.busy_until = 0.0
        self.link_free_at = 0.0


@dataclass
class _Decoder:
    """A simulated decode worker queues requests, each with the time at which its prefill ends."""

    name: str
    free_tokens: int
    running: int = 0
    link_free_at: float = 0.0
    queue: deque[tuple[_Request, float]] = field(default_factory=deque)
    jobs: set[str] = field(default_factory=set)
    requests: Counter[Scheduler] = field(default_factory=Counter)
    """This counts the requests that it has of each router, whether they run or wait."""


class Simulator:
    """A simulator replays one trace, once, on the thread that calls `run`."""

    def __init__(self, setup: Setup, entries: list[Entry]) -> None:
        self._setup = setup
        self._entries = entries
        self._schedulers = [
            Scheduler(policy_named(setup.policy), ttft_target=setup.ttft_target)
            for _ in range(setup.routers)
        ]
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()  # Events of one instant run in the order they were added.
        self._now = 0.0
        references = sum(len(entry.hash_ids) for entry in entries)
        blocks = min(setup.cache_tokens // setup.block_tokens, references + 1)
        self._prefillers = {
            name: _Prefiller(name, blocks) for name in _names("prefill", setup.prefill)
        }
        self._decoders = {
            name: _Decoder(name, setup.cache_tokens) for name in _names("decode", setup.decode)
        }
        self._tally = Tally(computed=dict.fromkeys(self._prefillers, 0))
        sizes = {"block_tokens": setup.block_tokens, "token_bytes": setup.token_bytes}
        names = [*self._prefillers, *self._decoders]
        for scheduler, name in itertools.product(self._schedulers, names):
            role = name.partition("-")[0]
            scheduler.join(Worker(id=name, role=role, lends=True, **sizes))  # type: ignore[arg-type]

    def run(self, on_progress: Callable[[], None] = lambda: None) -> Tally:
        """Replay the trace until its last request has finished, and return the tally."""
        next_heartbeat = 0.0
        for number, entry in enumerate(self._entries):
            self._run_until(entry.timestamp / 1e3)
            if self._now >= next_heartbeat:
                next_heartbeat = self._now + HEARTBEAT_S
                self._tell_all(Scheduler.tick, self._now)
                for prefiller in self._prefillers.values():
                    self._report(prefiller)
            self._arrive(self._schedulers[number % self._setup.routers], str(number), entry)
            on_progress()
        self._run_until(float("inf"))
        return self._tally

    def _run_until(self, end: float) -> None:
        while self._events and self._events[0][0] <= end:
            self._now, _, event = heapq.heappop(self._events)
            event()
        self._now = end

    def _at(self, when: float, event: Callable[..., None], *arguments: Any) -> None:
        """Schedule a call for a simulated time."""
        call: Callable[[], None] = partial(event, *arguments)
        heapq.heappush(self._events, (when, next(self._order), call))

    def _timed(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call the scheduler, and add the real time that it takes to the tally."""
        started = time.perf_counter()
        try:
            return call(*arguments)
        finally:
            self._tally.scheduler_seconds += time.perf_counter() - started

    def _tell_all(self, method: Callable[..., None], *arguments: Any) -> None:
        for scheduler in self._schedulers:
            self._timed(method, scheduler, *arguments)

    def _report(self, prefiller: _Prefiller) -> None:
        """Tell the scheduler a prefiller's load and cached blocks, as a heartbeat does."""
        rate = self._setup.prefill_rate
        changes = prefiller.changes
        queued = prefiller.waiting_tokens + max(prefiller.busy_until - self._now, 0) * rate
        jobs = {request.decision.job for request in prefiller.queue}
        load = Load(int(queued), _UNLIMITED_TOKENS, rate)
        self._tell_all(Scheduler.report, prefiller.name, load, jobs)
        if changes:
            added = [key for key, is_held in changes.items() if is_held]
            removed = [key for key, is_held in changes.items() if not is_held]
            self._tell_all(Scheduler.hold, prefiller.name, POOL, added, removed)
            changes.clear()

    def _arrive(self, scheduler: Scheduler, job: str, entry: Entry) -> None:
        hints = Hints({self._setup.block_tokens: entry.hash_ids})
        tally = self._tally
        before = tally.scheduler_seconds
        try:
            decision = self._timed(
                scheduler.place, job, max(entry.input_length, 2), entry.output_length, hints
            )
        except Overloaded:
            tally.rejected += 1
            return
        finally:
            tally.decision_seconds.append(tally.scheduler_seconds - before)
        tokens_to_compute = entry.input_length - decision.estimate.cached_tokens
        request = _Request(entry, scheduler, decision, tokens_to_compute)
        decoder = self._decoders[decision.decoder.id]
        decoder.requests[scheduler] += 1
        self._at(self._now + REPORT_S, self._report_decoder, decoder)
        if decision.prefiller is None:  # A plug-in policy may have the decoder compute the prompt.
            tally.input_tokens += entry.input_length
            self._hand_over(request, self._now + entry.input_length / self._setup.prefill_rate)
            return
        prefiller = self._prefillers[decision.prefiller.id]
        if decision.peer:
            self._fetch(request, self._prefillers[decision.peer.id], prefiller)
        prefiller.queue.append(request)
        prefiller.waiting_tokens += request.tokens_to_compute
        self._at(self._now + REPORT_S, self._report, prefiller)
        if len(prefiller.queue) == 1:
            self._start_prefill(prefiller)

    def _start_prefill(self, prefiller: _Prefiller) -> None:
        setup = self._setup
        tally = self._tally
        request = prefiller.queue[0]
        keys = request.keys[: prefiller.pool.total]
        length = request.entry.input_length
        blocks = prefiller.pool.reserve(len(keys), keys)
        assert blocks
        hits = max(blocks.reused, request.fetched_blocks)
        cached = min(hits * setup.block_tokens, length)
        tally.input_tokens += length
        tally.cached_tokens += cached
        tally.block_hits += hits
        tally.computed[prefiller.name] += length - cached
        prefiller.waiting_tokens -= request.tokens_to_compute
        start = max(self._now, request.fetched_at)
        prefiller.busy_until = start + (length - cached) / setup.prefill_rate
        self._at(prefiller.busy_until, self._end_prefill, prefiller, blocks, keys)
        self._hand_over(request, prefiller.busy_until)

    def _fetch(self, request: _Request, peer: _Prefiller, reader: _Prefiller) -> None:
        """Simulate reading the request's prefix from another prefiller's pool."""
        keys = request.keys[: reader.pool.total]
        with peer.pool.lend(keys) as lent:
            request.fetched_blocks = len(lent.ids)
        missing_blocks = max(request.fetched_blocks - len(reader.pool.match(keys)), 0)
        tokens = missing_blocks * self._setup.block_tokens
        seconds = HANDOFF_S + self._move(peer.name, reader.name, tokens)
        reader.link_free_at = max(reader.link_free_at, self._now) + seconds
        request.fetched_at = reader.link_free_at

    def _move(self, source: str, reader: str, tokens: int) -> float:
        """Count a transfer, and return the seconds that it takes on the link."""
        size = tokens * self._setup.token_bytes
        self._tally.bytes_moved += size
        self._tell_all(Scheduler.measure_link, source, reader, size, size / self._setup.link)
        return size / self._setup.link

    def _end_prefill(self, prefiller: _Prefiller, blocks: Blocks, keys: list[Key]) -> None:
        blocks.publish(keys)
        prefiller.pool.credit(keys[: prefiller.queue[0].fetched_blocks])
        blocks.release()
        request = prefiller.queue.popleft()
        if prefiller.queue:
            self._start_prefill(prefiller)
        self._report(prefiller)
        self._timed(request.scheduler.prefilled, request.decision)

    def _hand_over(self, request: _Request, prefilled_at: float) -> None:
        decoder = self._decoders[request.decision.decoder.id]
        decoder.queue.append((request, prefilled_at))
        self._admit(decoder)

    def _admit(self, decoder: _Decoder) -> None:
        """Start as many of the queued requests as the decoder has room for."""
        setup = self._setup
        while decoder.queue:
            request, prefilled_at = decoder.queue[0]
            entry = request.entry
            prefiller = request.decision.prefiller
            room = min(entry.input_length + entry.output_length, setup.cache_tokens)
            if decoder.running >= setup.max_batch or room > decoder.free_tokens:
                return
            decoder.queue.popleft()
            decoder.running += 1
            decoder.free_tokens -= room
            decoder.jobs.add(request.decision.job)
            seconds = self._move(prefiller.id, decoder.name, entry.input_length) if prefiller else 0
            decoder.link_free_at = max(decoder.link_free_at, self._now) + seconds
            loaded = max(decoder.link_free_at, prefilled_at + seconds * UNSTREAMED_SHARE)
            first_token = loaded + HANDOFF_S + 1 / setup.decode_rate
            self._tally.ttfts.append(first_token - entry.timestamp / 1e3)
            end = first_token + entry.output_length / setup.decode_rate
            self._at(end, self._end_decode, decoder, request, room)
            self._report_decoder(decoder)

    def _end_decode(self, decoder: _Decoder, request: _Request, room: int) -> None:
        decoder.running -= 1
        decoder.free_tokens += room
        decoder.jobs.remove(request.decision.job)
        decoder.requests[request.scheduler] -= 1
        self._timed(request.scheduler.finish, request.decision)
        self._report_decoder(decoder)
        self._admit(decoder)

    def _report_decoder(self, decoder: _Decoder) -> None:
        for scheduler in self._schedulers:
            others = decoder.requests.total() - decoder.requests[scheduler]
            load = Load(free_tokens=decoder.free_tokens, other_requests=others)
            self._timed(scheduler.report, decoder.name, load, decoder.jobs)


def _names(role: str, count: int) -> list[str]:
    return [f"{role}-{index:04}" for index in range(count)]
