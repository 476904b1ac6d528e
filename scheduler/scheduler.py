"""The state behind placement. The router and the trace simulator both run this."""

import contextlib
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvfabric.base.errors import KVFabricError
from kvfabric.scheduler.estimate import Estimate, estimate
from kvfabric.scheduler.index import PrefixIndex
from kvfabric.scheduler.inflight import InflightPrefixes, Promise
from kvfabric.scheduler.placement import UNMEASURED_RATE, Peer, Policy, Request, Worker
from kvfabric.scheduler.rate import Rate

POOL, PEER = "pool", "peer"
MEMORY_S = 60.0
"""After this long a slow link or worker is tried afresh, in case it has recovered."""
OPTIMISM = 2
"""An untried link counts as this much faster than the fastest so far. More would outweigh a hit."""


class NoDecoder(KVFabricError):
    pass


class Overloaded(KVFabricError):
    def __init__(self, ttft: float, target: float) -> None:
        super().__init__(f"the first token would take {ttft:.3g} s, and the target is {target:g} s")
        self.excess = ttft - target


class Load(NamedTuple):
    """As a worker reports it."""

    queued_tokens: int = 0
    free_tokens: int = 1 << 62
    prefill_rate: float = 0.0
    other_requests: int = 0
    """Those that did not come through the router."""
    tier_rates: dict[str, float] = {}  # noqa: RUF012
    gpu_utilization: float | None = None


class Hints(NamedTuple):
    """A prompt's hints: for pools by their block size, and for each chunk of the lower tiers."""

    blocks: Mapping[int, Sequence[int]] = {}
    chunks: Sequence[int] = ()
    chunk_tokens: int = 0


@dataclass(eq=False)
class Decision:
    job: str
    request: Request
    prefiller: Worker | None
    decoder: Worker
    peer: Peer | None
    estimate: Estimate
    _promise: Promise | None = None
    _inbound_bytes: int = 0


@dataclass
class _Books:
    load: Load = field(default_factory=Load)
    measured: float = 0.0
    decoding: int = 0
    unlisted: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By job: the tokens to compute, and those to make room for."""


class Scheduler:
    def __init__(
        self, policy: Policy, *, always_hand_off: bool = True, ttft_target: float | None = None
    ) -> None:
        self._policy, self._always_hand_off, self._target = policy, always_hand_off, ttft_target
        self.workers: dict[str, Worker] = {}
        self._books: dict[str, _Books] = {}
        self._prefillers: list[Worker] = []
        self._decoders: list[Worker] = []
        self._shortest_context = 0
        self._now, self.usual_rate = 0.0, UNMEASURED_RATE
        self._fastest_link = 0.0
        self.block_sizes: set[int] = set()
        self._pools: PrefixIndex[str] = PrefixIndex()
        self._promises = InflightPrefixes()
        self._tiers: PrefixIndex[tuple[str, str]] = PrefixIndex()
        self._links: dict[tuple[str, str], tuple[Rate, float]] = {}

    # ---- what workers tell us ----

    def join(self, worker: Worker) -> None:
        worker.prefill_rate = self.usual_rate
        self.workers[worker.id], self._books[worker.id] = worker, _Books()
        self._sort()

    def leave(self, name: str) -> None:
        del self.workers[name], self._books[name]
        self.forget_prefixes(name)
        self._forget_links([link for link in self._links if name in link])
        self._sort()

    def _sort(self) -> None:
        workers = sorted(self.workers.values(), key=lambda worker: worker.id)
        self._prefillers = [worker for worker in workers if worker.role == "prefill"]
        self._decoders = [worker for worker in workers if worker.role != "prefill"]
        self._shortest_context = min((worker.context for worker in workers), default=0)
        self.block_sizes = {worker.block_tokens for worker in workers}

    def report(self, name: str, load: Load, jobs: Container[str]) -> None:
        """`jobs` are those that the load includes."""
        books = self._books[name]
        is_news = load.prefill_rate != books.load.prefill_rate
        books.load = load
        books.unlisted = {job: work for job, work in books.unlisted.items() if job not in jobs}
        self._tally(self.workers[name])
        if is_news and load.prefill_rate:
            self.workers[name].prefill_rate, books.measured = load.prefill_rate, self._now
            if self.usual_rate == UNMEASURED_RATE:
                self.tick(self._now)

    def _tally(self, worker: Worker) -> None:
        load, unlisted = (books := self._books[worker.id]).load, books.unlisted.values()
        worker.queued_tokens = load.queued_tokens + sum(tokens for tokens, _ in unlisted)
        worker.free_tokens = load.free_tokens - sum(room for _, room in unlisted)
        worker.decoding = load.other_requests + books.decoding
        worker.tier_rates = load.tier_rates

    def hold(self, name: str, tier: str, added: Iterable[int], removed: Iterable[int]) -> None:
        if tier == POOL:
            self._pools.remove(name, removed)
            self._pools.add(name, added)
        else:
            self._tiers.remove((name, tier), removed)
            self._tiers.add((name, tier), added)

    def forget_prefixes(self, name: str) -> None:
        self._pools.drop(name)
        for holder in self._tiers.holders():
            if holder[0] == name:
                self._tiers.drop(holder)

    def measure_link(self, source: str, reader: str, size: int, seconds: float) -> None:
        if size and seconds and source in self.workers and reader in self.workers:
            rate, _ = self._links.get((source, reader)) or (Rate(), 0)
            rate.add(size, seconds)
            self._links[source, reader] = rate, self._now
            self.workers[reader].links[source] = rate.value
            self._fastest_link = max(self._fastest_link, rate.value)

    def tick(self, now: float) -> None:
        """Tells the time, in seconds from any start. Call it about once a second."""
        self._now, links = now, self._links.items()
        self._forget_links([link for link, (_, when) in links if now - when > MEMORY_S])
        if rates := [b.load.prefill_rate for b in self._books.values() if b.load.prefill_rate]:
            self.usual_rate = sum(rates) / len(rates)
        for name, books in self._books.items():
            if not books.load.prefill_rate or now - books.measured > MEMORY_S:
                self.workers[name].prefill_rate = max(self.usual_rate, books.load.prefill_rate)

    def _forget_links(self, links: list[tuple[str, str]]) -> None:
        for source, reader in links:
            del self._links[source, reader]
            with contextlib.suppress(KeyError):
                del self.workers[reader].links[source]

    # ---- placing ----

    def survey(self, prompt_tokens: int, max_tokens: int, hints: Hints) -> Request:
        """Who holds how much of a prompt. The last token is always computed."""
        most, workers = max(prompt_tokens - 1, 0), self.workers
        pooled: dict[str, int] = {}
        peer = Peer("", 0)
        for size, blocks in hints.blocks.items():
            found = self._pools.match(blocks)
            best = next((name for name in reversed(found) if workers[name].lends), None)
            if best and (tokens := min(found[best] * size, most)) > peer.tokens:
                peer = Peer(best, tokens)
            self._promises.extend(found, blocks)
            pooled |= {name: n * size if n * size < most else most for name, n in found.items()}
        stored: dict[str, dict[str, int]] = {}
        for (name, tier), count in self._tiers.match(hints.chunks).items():
            stored.setdefault(name, {})[tier] = tokens = min(count * hints.chunk_tokens, most)
            if tokens > peer.tokens and workers[name].lends:
                peer = Peer(name, tokens)
        lender = peer if peer.tokens else None
        return Request(
            prompt_tokens,
            max_tokens,
            pooled,
            stored,
            lender,
            not self._always_hand_off,
            self.usual_rate,
            OPTIMISM * self._fastest_link or float("inf"),
        )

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
    ) -> Decision:
        """Books the work. Call `prefilled` when that part is over, and `finish` in any case."""
        prefillers, decoders = self._prefillers, self._decoders
        if avoid or prompt_tokens + max_tokens > self._shortest_context:
            prefillers = _able(prefillers, prompt_tokens, avoid)
            decoders = _able(decoders, prompt_tokens + max_tokens, avoid)
        if not decoders:
            raise NoDecoder
        request = self.survey(prompt_tokens, max_tokens, hints)
        # The decoder always runs the last token, so a prompt of one has nothing to hand over.
        request.may_skip_handoff &= may_skip
        placement = self._policy.place(request, prefillers if prompt_tokens != 1 else [], decoders)
        prefiller = None if placement.prefill is None else self.workers[placement.prefill]
        decoder = self.workers[placement.decode]
        expected = estimate(request, prefiller, decoder, placement.fetch)
        if may_refuse and self._target and expected.ttft > self._target:
            raise Overloaded(expected.ttft, self._target)
        peer = request.peer if expected.fetch else None
        decision = Decision(job, request, prefiller, decoder, peer, expected)
        self._book(decision, hints)
        return decision

    def _book(self, decision: Decision, hints: Hints) -> None:
        request, decoder = decision.request, decision.decoder
        computer = decision.prefiller or decoder
        missing = request.prompt_tokens - request.pooled.get(decoder.id, 0)
        work = request.prompt_tokens - decision.estimate.cached_tokens
        self._books[decoder.id].decoding += 1
        self._books[decoder.id].unlisted[decision.job] = 0, missing
        self._books[computer.id].unlisted[decision.job] = work, missing
        if decision.prefiller:
            decision._inbound_bytes = missing * decoder.token_bytes
            decoder.inbound_bytes += decision._inbound_bytes
        blocks = hints.blocks.get(computer.block_tokens, ())
        held = request.pooled.get(computer.id, 0) // computer.block_tokens
        decision._promise = self._promises.make(computer.id, blocks, held)
        self._tally(computer)
        self._tally(decoder)

    def _is_member(self, worker: Worker) -> bool:
        return self.workers.get(worker.id) is worker

    def prefilled(self, decision: Decision) -> None:
        """The decoder has the prompt's KV. May be called again."""
        computer = decision.prefiller or decision.decoder
        decision.decoder.inbound_bytes -= decision._inbound_bytes
        if decision._promise:
            self._promises.end(decision._promise)
        if self._is_member(computer):
            self._books[computer.id].unlisted.pop(decision.job, None)
            self._tally(computer)
        decision._promise, decision._inbound_bytes = None, 0

    def finish(self, decision: Decision) -> None:
        self.prefilled(decision)
        if self._is_member(decoder := decision.decoder):
            self._books[decoder.id].decoding -= 1
            self._books[decoder.id].unlisted.pop(decision.job, None)
            self._tally(decoder)


def _able(workers: list[Worker], tokens: int, avoid: Collection[str]) -> list[Worker]:
    return [worker for worker in workers if worker.context >= tokens and worker.id not in avoid]
