"""vLLM's use of the cache's tiers: asynchronous loads, and saves behind finished requests."""

import asyncio
import contextlib
import logging
import math
import secrets
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvfabric.base.errors import describe
from kvfabric.cache.cache import Cache, Form
from kvfabric.cache.loading import Loading
from kvfabric.control.messages import Ticket
from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.identity import has_tokens, request_scope
from kvfabric.engines.vllm.lending import Lending
from kvfabric.engines.vllm.metadata import Outcome, Part, Pull, Step
from kvfabric.engines.vllm.scratch import NO_KEY, Scratch
from kvfabric.kv.keys import Scope

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Search:
    have: int
    # These three are written by the loop.
    is_done: bool = False
    found: Loading | None = None
    feeder: "asyncio.Task[None] | None" = None
    is_spent: bool = False
    is_loading: bool = False
    outcomes: list[Outcome] = field(default_factory=list)


class Tiers:
    def __init__(self, engine: Engine, lending: Lending) -> None:
        self._engine, self._lending, self._background = engine, lending, engine.background
        self._searches: dict[str, _Search] = {}
        self.cache: Cache = self._background.call(self._open)
        self._chunk = self.cache.form.chunk_tokens

    def _open(self) -> Cache:
        engine, options = self._engine, self._engine.settings.cache
        block = math.lcm(*(strand.spec.block_size for strand, _ in engine.strands))
        size, stores = -(-options.chunk_tokens // block) * block, options.stores()
        if stores and not engine.shares_prefixes:
            log.warning("the cache's tiers are off: they take full attention without a drafter")
            stores = []
        form = Form("", "", size, 0)
        if stores:
            self._scratch = Scratch(engine, size)
            self._background.start(self._scratch.run())
            form = self._scratch.form
        cache = Cache(options, stores, form, engine.holdings.note)
        self._background.start(cache.run())
        return cache

    # ---- on vLLM's thread ----

    def applies_to(self, request: Any) -> bool:
        return (
            bool(self.cache.executors)
            and request.num_prompt_tokens > self._chunk
            and has_tokens(request)
            and not request.skip_reading_external_kv
        )

    def matched_tokens(self, request: Any, computed: int) -> int | None:
        search, stop = self._searches.get(request.request_id), request.num_prompt_tokens - 1
        if not self.applies_to(request) or (search and search.is_spent):
            return 0
        if computed // self._chunk >= stop // self._chunk:
            return 0
        if search is None or computed // self._chunk < search.have // self._chunk:
            self._searches[request.request_id] = search = _Search(computed)
            scope = request_scope(request, self._engine.scope)
            notes = self._engine.origin_of(request).fallbacks
            finding = self._find(search, scope, request.prompt_token_ids[:stop], notes)
            self._background.post(self._background.start, finding)
        if not search.is_done:
            return None
        return max(search.found.stop - computed, 0) if search.found else 0

    def on_allocated(self, request: Any, external: int, step: Step) -> None:
        search = self._searches.setdefault(request.request_id, _Search(0))
        was_spent, search.is_spent = search.is_spent, True
        if was_spent or not external or not (found := search.found):
            return
        have, count = found.stop - external, self._scratch.slot_chunks
        first, blocks = (have - found.start) // self._chunk, self._engine.blocks_of(request)
        parts = [
            (
                self._scratch.new_ticket(),
                Loading(found.hits[at : at + count], found.start + at * self._chunk),
            )
            for at in range(first, len(found.hits), count)
        ]
        wanted = (self._engine.wanted(blocks, range(max(p.start, have), p.stop)) for _, p in parts)
        pulls = [
            Part(ticket, NO_KEY, each) for (ticket, _), each in zip(parts, wanted, strict=True)
        ]
        step.pulls.append(Pull(request.request_id, pulls, None))
        search.is_loading = True
        self._engine.origin_of(request).hits.update(+found.tokens_by_tier(have))
        self._background.post(self._start_feeding, search, parts)

    def on_outcome(self, outcome: Outcome) -> None:
        if not (search := self._searches.get(outcome.request)) or not search.is_loading:
            return
        search.outcomes.append(outcome)
        if len(search.outcomes) == len(self._engine.shards):
            self._stop(search)
            if failure := next((each.failure for each in search.outcomes if each.failure), None):
                origin = self._engine.origins[outcome.request]
                origin.hits.clear()
                origin.fallbacks.append(f"recomputed, because {failure}")
                log.warning("%s: %s", outcome.request, origin.fallbacks[-1])

    def _stop(self, search: _Search) -> None:
        search.is_loading = False
        self._background.post(lambda: search.feeder and search.feeder.cancel())

    def on_finished(self, request: Any, has_run: bool, step: Step) -> None:
        if (search := self._searches.pop(request.request_id, None)) and search.is_loading:
            step.cancelled.append(request.request_id)
            self._stop(search)
        computed = min(
            request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens
        )
        count = computed // self._chunk * self._chunk
        if self.cache.executors and has_run and count > 0 and has_tokens(request):
            blocks = self._engine.blocks_of(request)
            ticket = self._lending.lend(secrets.token_hex(12), NO_KEY, count, blocks)
            scope = request_scope(request, self._engine.scope)
            self._background.post(self._save, scope, list(request.all_token_ids[:count]), ticket)

    # ---- on the loop ----

    async def _find(
        self, search: _Search, scope: Scope, tokens: list[int], notes: list[str]
    ) -> None:
        try:
            search.found = await self.cache.find(scope, tokens, search.have, notes)
        finally:
            search.is_done = True

    def _start_feeding(self, search: _Search, parts: list[tuple[Ticket, Loading]]) -> None:
        async def feed() -> None:
            with contextlib.suppress(ExceptionGroup):  # the ranks report it, and the tier counts it
                await self._scratch.lend(parts)

        search.feeder = self._background.start(feed())

    def _save(self, scope: Scope, tokens: list[int], ticket: Ticket) -> None:
        def on_done(task: "asyncio.Task[None]") -> None:
            self._lending.revoke(ticket.id, "it has been saved")
            if not task.cancelled() and (error := task.exception()):
                log.warning("a prefix was not saved: %s", describe(error))

        read_chunk = partial(self._scratch.read_chunk, ticket)
        self.cache.save_behind(scope, tokens, read_chunk).add_done_callback(on_done)
