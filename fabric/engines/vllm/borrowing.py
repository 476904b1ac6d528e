"""Loads from other workers, as vLLM's scheduler sees them. The ranks do the reading."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvfabric.base.errors import HandoffError, KVFabricError, describe
from kvfabric.control.messages import Fetch, Receipt, Ticket
from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.identity import has_flag, has_tokens, our_params
from kvfabric.engines.vllm.metadata import Outcome, Part, Pull, Step
from kvfabric.engines.vllm.settings import recomputes
from kvfabric.handoff.lines import Lines
from kvfabric.scheduler.scheduler import PEER

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Load:
    request: Any
    ticket: Ticket
    receipt: Receipt
    stop: int
    prefix_key: bytes | None
    """Set if it is a peer's prefix, and no handoff."""
    tokens: range = range(0)
    # These two are written by the loop.
    offered: int | None = None
    failure: str | None = None
    started: bool = False
    outcomes: list[Outcome] = field(default_factory=list)


class Borrowing:
    def __init__(
        self,
        engine: Engine,
        on_settled: Callable[[Any, Receipt, bool], None],
        on_fetched: Callable[[Receipt, bool], None],
    ) -> None:
        """For a handoff and for a peer's prefix. Their last argument says if the load failed."""
        self._on_fetched = on_fetched
        self._engine, self._background, self._on_settled = engine, engine.background, on_settled
        self._recomputes = recomputes(engine.settings, engine.config)
        self._lines = Lines()
        self._background.post(self._background.start, self._lines.run())
        self._loads: dict[str, _Load] = {}
        self._leaders: dict[Ticket, Any] = {}
        self._followers: dict[str, Any] = {}
        self._watchers: dict[_Load, asyncio.Task[None]] = {}

    # ---- on vLLM's thread ----

    def on_new_request(self, request: Any) -> None:
        engine, ours = self._engine, our_params(request)
        is_handoff = has_flag(request, "do_remote_prefill")
        if not (
            is_handoff or (ours.get("fetch") and engine.shares_prefixes and has_tokens(request))
        ):
            return
        receipt, key = Receipt(decode=engine.name), None
        try:
            if is_handoff:
                ticket = msgspec.convert(ours.get("ticket"), Ticket)
            else:
                fetch = msgspec.convert(ours["fetch"], Fetch)
                ticket, key = fetch.ticket, engine.prompt_key(request, fetch.tokens)
        except msgspec.ValidationError:
            cause = "its kv_transfer_params are not from KVFabricConnector"
            return self._fail(request, receipt, cause)
        # The `n` choices of a request share a ticket. One loads, and the others hit its blocks.
        if ticket in self._leaders:
            self._followers[request.request_id] = self._leaders[ticket]
            return
        self._leaders[ticket] = request
        receipt.prefill = ticket.lender
        stop = request.num_prompt_tokens - engine.held_back
        self._loads[request.request_id] = load = _Load(request, ticket, receipt, stop, key)
        self._background.post(self._start_watching, load)

    def is_loading(self, request: Any) -> bool:
        return request.request_id in self._loads or request.request_id in self._followers

    def matched_tokens(self, request: Any, computed: int) -> int | None:
        """None until the offer has come, so that no blocks are set aside for a queued prefill."""
        if leader := self._followers.get(request.request_id):
            if self.is_loading(leader) or leader.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                return None
            del self._followers[request.request_id]
        if (load := self._loads.get(request.request_id)) is None or load.started:
            return 0
        offered = load.offered
        stop = min(load.stop, offered) if load.prefix_key and offered is not None else load.stop
        load.tokens = range(computed, stop)
        if not load.tokens or not has_tokens(request) or request.skip_reading_external_kv:
            return 0
        if load.failure:
            return 0 if self._recomputes or load.prefix_key else len(load.tokens)
        return None if offered is None else len(load.tokens)

    def on_allocated(self, request: Any, external: int, step: Step) -> None:
        if (load := self._loads.get(request.request_id)) is None or load.started:
            return
        if not external:
            return self._settle(load, load.failure if load.tokens else None)
        engine, load.started = self._engine, True
        wanted = engine.wanted(engine.blocks_of(request), load.tokens)
        part = Part(load.ticket, load.prefix_key or engine.prompt_key(request, load.stop), wanted)
        step.pulls.append(Pull(request.request_id, [part], load.failure))

    def on_outcome(self, outcome: Outcome) -> None:
        if (load := self._loads.get(outcome.request)) is None or not load.started:
            return
        load.outcomes.append(outcome)
        if len(load.outcomes) < len(self._engine.shards):
            return
        receipts = [each.receipt for each in load.outcomes]
        load.receipt = msgspec.structs.replace(
            max(receipts, key=lambda receipt: receipt.transfer_ms),
            prefill=load.ticket.lender,
            decode=self._engine.name,
            bytes=sum(receipt.bytes for receipt in receipts),
            retries=sum(receipt.retries for receipt in receipts),
            fallbacks=list(dict.fromkeys(f for receipt in receipts for f in receipt.fallbacks)),
        )
        failure = next((each.failure for each in load.outcomes if each.failure), None)
        load.receipt.transferred_tokens = 0 if failure else len(load.tokens)
        self._settle(load, failure)

    def on_finished(self, request: Any, step: Step) -> None:
        self._followers.pop(request.request_id, None)
        if load := self._loads.get(request.request_id):
            if load.started:
                step.cancelled.append(request.request_id)
            self._drop(load)

    def _settle(self, load: _Load, failure: str | None) -> None:
        self._drop(load)
        if load.prefix_key:
            self._settle_prefix(load, failure)
        elif failure:
            self._fail(load.request, load.receipt, failure)
        else:
            self._on_settled(load.request, load.receipt, False)

    def _settle_prefix(self, load: _Load, failure: str | None) -> None:
        origin = self._engine.origin_of(load.request)
        if failure:
            origin.fallbacks.append(f"recomputed a peer's prefix, because {failure}")
            log.warning("%s: %s", load.request.request_id, origin.fallbacks[-1])
        elif load.receipt.transferred_tokens:
            origin.hits[PEER] = load.receipt.transferred_tokens
        self._on_fetched(load.receipt, bool(failure))

    def _fail(self, request: Any, receipt: Receipt, cause: str) -> None:
        receipt.fallbacks.append(
            f"{'recomputed' if self._recomputes else 'failed'}, because {cause}"
        )
        log.warning("%s: %s", request.request_id, receipt.fallbacks[-1])
        self._on_settled(request, receipt, True)

    def _drop(self, load: _Load) -> None:
        del self._loads[load.request.request_id], self._leaders[load.ticket]
        self._background.post(self._stop_watching, load)

    # ---- on the loop ----

    def _start_watching(self, load: _Load) -> None:
        self._watchers[load] = self._background.start(self._watch(load))

    def _stop_watching(self, load: _Load) -> None:
        # A turn later, because a task that is cancelled before it starts would release nothing.
        asyncio.get_running_loop().call_soon(self._watchers.pop(load).cancel)

    async def _watch(self, load: _Load) -> None:
        """Renews the lease while the request queues. As its only reader, leaving ends it."""
        try:
            with self._lines.borrow(load.ticket, "queue", 1, 1, needs_shards=False) as (_, loan):
                await loan.until(lambda: loan.offer)
                assert loan.offer
                if load.prefix_key not in (None, loan.offer.prompt_key):
                    raise HandoffError("its prefix is that of another prompt or adapter")
                load.offered = loan.offer.tokens
                await loan.until(lambda: load.started)
                await asyncio.Future()  # the ranks' last release must not count as a failure
        except KVFabricError as error:
            load.failure = (
                f"{self._engine.name} cannot read from {load.ticket.lender}: {describe(error)}"
            )
