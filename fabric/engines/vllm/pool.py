"""vLLM's prefix cache, as the router and the cache's controller see it."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import aiohttp
import msgspec

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.cache.catalog import Catalog, Chain
from kvfabric.control.messages import Fetch, Prompt, Ticket
from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.identity import has_tokens, our_params, request_scope
from kvfabric.kv.keys import Key, Scope
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import POOL

SWEEP_SHARE = 0.01
"""Of the time, the most that goes on looking through vLLM's blocks."""
WARM_TIMEOUT_S = 3600


class VllmPool:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._blocks = engine, engine.manager.block_pool
        self.scope, self.catalog = engine.scope, Catalog()
        self.block_tokens = engine.strands[0][0].spec.block_size
        full = (layout for strand, layout in engine.strands if strand.kind == "full")
        self.token_bytes = sum(each.layers * each.total_heads * each.row_bytes for each in full)
        self.total_tokens = (len(self._blocks.blocks) - 1) * self.block_tokens
        self.spare_tokens = self.total_tokens - engine.config.model_config.max_model_len
        self.url: str | None = None
        self._named: dict[Key, tuple[int, object]] = {}
        self._evicted: deque[Key] = deque(maxlen=4 * len(self._blocks.blocks))
        self._cached_blocks, self._next_sweep, self._stepped = 0, 0.0, False
        self._awaited_holds: set[str] = set()
        self._holds: dict[str, list[Any]] = {}
        # vLLM's thread does these before it next looks at its blocks.
        self._to_release: deque[str] = deque()
        self._to_evict: deque[tuple[int, object]] = deque()

    # ---- on vLLM's thread ----

    def catch_up(self) -> None:
        self._stepped = True
        while self._to_release:
            self._blocks.free_blocks(reversed(self._holds.pop(self._to_release.popleft(), [])))
        while self._to_evict:
            block, their_hash = self._to_evict.popleft()
            if self._blocks.blocks[block].block_hash == their_hash:
                self._blocks.evict_blocks({block})

    def on_finished(self, request: Any) -> None:
        if not has_tokens(request):
            return
        strands = self._engine.blocks_of(request)
        hold = our_params(request).get("hold")
        if isinstance(hold, str) and hold in self._awaited_holds and hold not in self._holds:
            whole = {b.block_id: b for each in strands for b in each if b.block_hash is not None}
            self._holds[hold] = list(whole.values())
            self._blocks.touch(self._holds[hold])
        blocks = [(block.block_id, block.block_hash) for block in strands[0]]
        scope = request_scope(request, self.scope)
        self._engine.background.post(self._name, scope, list(request.all_token_ids), blocks)

    # ---- on the loop ----

    def _name(self, scope: Scope, tokens: list[int], blocks: list[tuple[int, object]]) -> None:
        chain = Chain(scope, tokens, self.block_tokens)
        for at, (key, block) in enumerate(zip(chain.keys, blocks, strict=False)):
            if block[1] is not None:
                if key not in self._named:
                    self.catalog.add(chain.label(at))
                    self._engine.holdings.note(POOL, key, True)
                self._named[key] = block
        self._engine.changed.set()

    def _unname(self, key: Key) -> tuple[int, object]:
        self.catalog.remove(key)
        self._engine.holdings.note(POOL, key, False)
        return self._named.pop(key)

    def counts(self) -> BlockCounts:
        if self._stepped and (started := time.monotonic()) > self._next_sweep:
            self._sweep()
            self._next_sweep = started + (time.monotonic() - started) / SWEEP_SHARE
        total, spare = len(self._blocks.blocks) - 1, self._blocks.get_num_free_blocks()
        cached = min(self._cached_blocks, spare)
        return BlockCounts(total, spare - cached, cached, total - spare)

    def _sweep(self) -> None:
        """vLLM tells connectors nothing of evictions, but its blocks show them."""
        self._stepped, blocks = False, self._blocks.blocks
        self._cached_blocks = sum(not b.ref_cnt and b.block_hash is not None for b in blocks)
        for key in [k for k, (b, was) in self._named.items() if blocks[b].block_hash != was]:
            self._unname(key)
            self._evicted.append(key)

    def was_evicted(self, key: Key) -> bool:
        return key in self._evicted

    def evict(self, keys: Iterable[Key]) -> None:
        self._to_evict += [self._unname(key) for key in keys if key in self._named]

    def release(self, hold: str) -> None:
        self._to_release.append(hold)

    async def warm(self, prompt: Prompt, fetch: Ticket | None, hold: str | None) -> None:
        peers = msgspec.to_builtins(Fetch(fetch, len(prompt.tokens))) if fetch else None
        self._awaited_holds.add(hold or "")
        try:
            await self.prefill(prompt, {"hold": hold, "fetch": peers})
        finally:
            self._awaited_holds.discard(hold or "")
        await asyncio.sleep(0)  # for what the request's end has posted

    async def prefill(self, prompt: Prompt, params: dict[str, Any]) -> None:
        """Only a request wakes an idle engine, so this sends one to our own server."""
        body = {
            "prompt": prompt.tokens,
            "max_tokens": 1,
            "cache_salt": prompt.folded_salt(),
            "kv_transfer_params": {"kvfabric": {"scope": prompt.folded_fields(), **params}},
        }
        key = os.environ.get("VLLM_API_KEY")
        try:
            async with aiohttp.request(
                "POST",
                f"{self.url}/v1/completions",
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=aiohttp.ClientTimeout(WARM_TIMEOUT_S),
            ) as response:
                if response.status != 200:
                    raise UsageError(f"vLLM refused the prompt: {(await response.text())[:300]}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise KVFabricError(f"vLLM's server did not answer: {describe(error)}") from None
