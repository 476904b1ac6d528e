"""A load: the queue that it has to beat, and its way to the ranks that fill its blocks.

vLLM carries each `RankLoad` from its scheduler to all its ranks, and each `RankOutcome` back.
"""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.cache.load import PrefillCost
from kvfabric.cache.ranks import SlabClient, SlabServer, TierTicket
from kvfabric.control.records import Receipt
from kvfabric.engines.vllm.params import has_prefiller, job_id
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.handle import TaskHandle
from kvfabric.kv.block_table import BlockIds
from kvfabric.scheduler.rate import MEASURED_TOKENS, Rate
from kvfabric.worker.request import FailedSource, KVRequest, RemoteSource, Source


class PrefillQueue:
    """What vLLM has to compute, and how fast. Its thread changes this, and the worker reads it."""

    def __init__(self) -> None:
        self.requests: dict[str, Any] = {}
        self.not_routed: set[str] = set()
        """These requests did not come from our router."""
        self._uncomputed: dict[str, int] = {}
        """The prompt tokens that are left of each request which is prefilled here."""
        self._queued_tokens = 0
        self._rate = Rate()
        self._last_step = 0, 0.0

    def add(self, request: Any) -> None:
        """Count a request that has arrived."""
        self.requests[request.request_id] = request
        if job_id(request) is None:
            self.not_routed.add(request.request_id)
        if not has_prefiller(request):
            self._uncomputed[request.request_id] = 0
            self.count(request, 0)

    def count(self, request: Any, computed: int) -> None:
        """Record how many of a request's tokens are computed, scheduled or being loaded."""
        before = self._uncomputed.get(request.request_id)
        if before is not None:
            left = max(request.num_prompt_tokens - computed, 0)
            self._uncomputed[request.request_id] = left
            self._queued_tokens += left - before

    def remove(self, request: Any) -> None:
        """Stop counting a request that has ended."""
        del self.requests[request.request_id]
        self.not_routed.discard(request.request_id)
        self._queued_tokens -= self._uncomputed.pop(request.request_id, 0)

    def on_step(self, scheduled: Iterable[int]) -> bool:
        """Take each request's tokens in a new step. Tell whether the last step gave a new rate."""
        tokens, started = self._last_step
        now = time.monotonic()
        if tokens:
            self._rate.add(tokens, now - started)
        self._last_step = sum(count for count in scheduled if count >= MEASURED_TOKENS), now
        return bool(tokens)

    def cost(self) -> PrefillCost:
        """Count the prompt tokens that wait to be computed here."""
        return PrefillCost(self._queued_tokens, self._rate.value)


class RankLoad(NamedTuple):
    """Has each rank fill a request's blocks, from another worker or from the cache's tiers."""

    request_id: str
    ticket: bytes | TierTicket
    blocks: list[BlockIds]
    tokens: range
    key: bytes = b""
    failure: str | None = None
    """If this is set, the ranks only report it, since the engine hears of failures from them."""


class RankOutcome(NamedTuple):
    """Says how one rank's load has ended. Whatever it says, the rank writes no more."""

    request_id: str
    receipt: Receipt
    failure: str | None


class _Running(NamedTuple):
    request: KVRequest
    source: Source
    ticket: bytes | TierTicket
    outcomes: list[RankOutcome]


class LoadTracker:
    """Hands loads to the ranks, and reports their ends. It belongs to the scheduler's thread."""

    def __init__(self, ranks: int, slab_server: SlabServer) -> None:
        self._ranks = ranks
        self._slab_server = slab_server
        self._running: dict[str, _Running] = {}

    def begin(self, request: KVRequest, source: Source, blocks: list[BlockIds]) -> RankLoad:
        """Return the order for the ranks to load a source into those blocks."""
        name, tokens = request.name, source.tokens
        if isinstance(source, RemoteSource):
            load = RankLoad(name, source.ticket, blocks, tokens, source.key)
        elif isinstance(source, FailedSource):
            load = RankLoad(name, b"", blocks, tokens, failure=source.failure)
        else:
            load = RankLoad(
                name, self._slab_server.begin(source.loading, tokens.start), blocks, tokens
            )
        self._running[name] = _Running(request, source, load.ticket, [])
        return load

    def on_outcome(self, outcome: RankOutcome) -> None:
        """Take in one rank's outcome. With the last one, the request learns how its load ended."""
        running = self._running.get(outcome.request_id)
        if running is None:
            return
        running.outcomes.append(outcome)
        if outcome.failure is not None:  # The other ranks would wait for this one's slots.
            self._free_slots(running)
        if len(running.outcomes) < self._ranks:
            return
        self.forget(outcome.request_id)
        receipts = [each.receipt for each in running.outcomes]
        failures = [each.failure for each in running.outcomes if each.failure is not None]
        if failures:
            running.request.record_failure(running.source, failures[0], receipts)
        else:
            running.request.record_loaded(running.source, receipts)

    def forget(self, request_id: str) -> bool:
        """Stop following a request's load. Return True if it had one, which ranks may still run."""
        running = self._running.pop(request_id, None)
        if running is not None:
            self._free_slots(running)
        return running is not None

    def _free_slots(self, running: _Running) -> None:
        if isinstance(running.ticket, TierTicket):
            self._slab_server.end(running.ticket)


class RankLoader:
    """Runs loads on one rank's agent. It belongs to the thread that runs that rank's model."""

    def __init__(self, agent: KVAgent, host: str | None) -> None:
        self._agent = agent
        self._slab_client = SlabClient(agent, host)
        self.slab_client_address = self._slab_client.address
        """The engine carries this to its scheduler."""
        self._running: dict[str, TaskHandle[Receipt]] = {}
        self._refused: list[RankOutcome] = []

    def start(self, load: RankLoad, after: Any) -> None:
        """Start a load. It writes nothing until the event `after` has completed."""
        if load.failure is not None:
            self._refused.append(RankOutcome(load.request_id, Receipt(), load.failure))
            return
        try:
            self._running[load.request_id] = self._begin(load, after)
        except KVFabricError as error:  # On the model's thread it would end every request.
            self._refused.append(RankOutcome(load.request_id, Receipt(), describe(error)))

    def _begin(self, load: RankLoad, after: Any) -> TaskHandle[Receipt]:
        ticket, blocks, tokens = load.ticket, load.blocks, load.tokens
        if isinstance(ticket, TierTicket):
            return self._slab_client.load(ticket, blocks, after=after)
        return self._agent.load(ticket, blocks, tokens=tokens, key=load.key, after=after)

    def cancel(self, request_id: str) -> None:
        """Have a request's load end soon. It still gets an outcome."""
        if request_id in self._running:
            self._running[request_id].cancel(wait=False)

    def take_outcomes(self) -> list[RankOutcome]:
        """Return the outcomes of the loads that have ended since the last call."""
        outcomes, self._refused = self._refused, []
        for request_id in [name for name, load in self._running.items() if load.done()]:
            try:
                outcomes.append(RankOutcome(request_id, self._running.pop(request_id).wait(), None))
            except Exception as error:
                outcomes.append(RankOutcome(request_id, Receipt(), describe(error)))
        return outcomes
