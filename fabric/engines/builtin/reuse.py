"""The built-in engine's use of KV that exists already: in its pool, its tiers, or at a peer."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable

from kvfabric.base.errors import HandoffError, UsageError
from kvfabric.cache.cache import Cache
from kvfabric.cache.executor import TierFailed
from kvfabric.cache.tier import Bytes
from kvfabric.control.messages import Measured, Offer, Origin, Prompt, Receipt, Ticket
from kvfabric.engines.builtin.engine import Engine
from kvfabric.engines.builtin.runner import BLOCK_TOKENS
from kvfabric.engines.builtin.sequence import Sequence
from kvfabric.handoff.borrower import Borrower, Reserve
from kvfabric.handoff.pull import Wanted
from kvfabric.kv.keys import Key, Scope, prompt_key
from kvfabric.kv.pool import Blocks
from kvfabric.scheduler.scheduler import PEER, POOL

log = logging.getLogger(__name__)

FETCH_ROOM_S = 5.0
"""Two full pools could otherwise each wait for blocks that it has lent to the other."""


class Reuse:
    """It is also the `Pool` that the cache's controller works on."""

    block_tokens = BLOCK_TOKENS

    def __init__(self, scope: Scope, engine: Engine, cache: Cache, borrower: Borrower) -> None:
        self.scope, self.catalog = scope, engine.catalog
        self.token_bytes = engine.runner.layout.token_bytes
        self.total_tokens = engine.pool.total * BLOCK_TOKENS
        self.spare_tokens = self.total_tokens - engine.runner.context
        self.on_measured: Callable[[Measured], None] = lambda measured: None
        self._engine, self._cache, self._borrower = engine, cache, borrower
        self._holds: dict[str, Blocks] = {}
        engine.on_computed = self._save

    async def prepare(self, sequence: Sequence, stop: int, fetch: Ticket | None) -> Origin:
        """Admits the sequence, with as much of its first `stop` tokens as need no computing."""
        fallbacks: list[str] = []
        fetched = await self._fetch(sequence, stop, fetch, fallbacks) if fetch else 0
        await self._engine.admit(sequence)
        have = sequence.computed
        hits = Counter({POOL: min(have, sequence.prompt_length) - fetched, PEER: fetched})
        if loading := await self._cache.find(
            sequence.scope, sequence.tokens[:stop], have, fallbacks
        ):
            await loading.first_layer()
            sequence.loading = loading
            hits += loading.tokens_by_tier(have)
        return Origin(dict(+hits), fallbacks)

    async def _fetch(
        self, sequence: Sequence, stop: int, ticket: Ticket, fallbacks: list[str]
    ) -> int:
        async def reserve(offer: Offer) -> list[Wanted]:
            async with asyncio.timeout(FETCH_ROOM_S):
                await self._engine.admit(sequence)
            return wanted(sequence, min(offer.tokens, stop))

        try:
            await self.pull(sequence, ticket, stop, reserve, receipt := Receipt())
        except HandoffError as error:
            fallbacks.append(f"recomputed a peer's prefix, because {error}")
            log.warning("%s: %s", ticket.id, fallbacks[-1])
        self._engine.pool.credit(sequence.keys(sequence.computed))
        return receipt.transferred_tokens

    async def pull(
        self, sequence: Sequence, ticket: Ticket, stop: int, reserve: Reserve, receipt: Receipt
    ) -> None:
        key = prompt_key(sequence.root, sequence.tokens[:stop])
        # A step holds its blocks until it has ended, so reads need not wait for the one that runs.
        progress = self._engine.runner.progress
        offer = await self._borrower.receive(
            ticket, key, reserve, receipt, last_use=lambda: progress.last_step
        )
        receipt.transferred_tokens = max(min(offer.tokens, stop) - sequence.computed, 0)
        self._engine.mark_computed(sequence, sequence.computed + receipt.transferred_tokens)
        self.on_measured(Measured(ticket.lender, receipt.bytes, receipt.transfer_ms / 1e3))

    async def complete(self, sequence: Sequence, on_failed_load: Callable[[str], None]) -> None:
        try:
            await self._engine.complete(sequence)
        except TierFailed as error:
            on_failed_load(f"recomputed, because {error}")
            await self._engine.complete(sequence)

    async def gather(self, scope: Scope, tokens: list[int]) -> Blocks:
        """What is held of the prompt in any tier here, for a peer to read. Nothing is computed."""
        pool, keys = self._engine.pool, Sequence(tokens, scope, len(tokens)).reusable_keys()
        have = len(pool.match(keys)) * BLOCK_TOKENS
        if loading := await self._cache.find(scope, tokens, have, []):
            sequence = Sequence(tokens[: loading.stop], scope, loading.stop)
            try:
                with contextlib.suppress(TierFailed, TimeoutError):
                    async with asyncio.timeout(FETCH_ROOM_S):
                        await self._engine.admit(sequence)
                    if loading.start <= sequence.computed < loading.stop:
                        sequence.loading = loading
                        await self._engine.complete(sequence)
            finally:
                self._engine.drop(sequence)
        return pool.lend(keys)

    def _save(self, sequence: Sequence, blocks: Blocks, tokens: int) -> None:
        size = self._cache.form.chunk_tokens
        if tokens < size or not self._cache.executors:
            return
        held, per_chunk = blocks.share(), size // BLOCK_TOKENS

        async def read_chunk(index: int) -> list[Bytes]:
            table = held.ids[index * per_chunk : (index + 1) * per_chunk]
            return list(await asyncio.to_thread(self._engine.runner.copy_out, table))

        task = self._cache.save_behind(sequence.scope, sequence.tokens[:tokens], read_chunk)
        task.add_done_callback(lambda _: held.release())

    # ---- for the controller ----

    async def warm(self, prompt: Prompt, fetch: Ticket | None, hold: str | None) -> None:
        runner, count = self._engine.runner, len(prompt.tokens)
        if count > runner.context or max(prompt.tokens) >= runner.vocabulary:
            raise UsageError("the prompt is too long, or has tokens that the model lacks")
        sequence = Sequence(list(prompt.tokens), prompt.scope(self.scope), count)
        try:
            await self.prepare(sequence, count, fetch)
            assert sequence.blocks
            with sequence.blocks.share():
                await self.complete(sequence, log.warning)
                if hold:
                    self._holds[hold] = self._engine.pool.lend(sequence.keys(count))
        finally:
            self._engine.drop(sequence)

    def release(self, hold: str) -> None:
        if blocks := self._holds.pop(hold, None):
            blocks.release()

    def evict(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._engine.pool.forget(key)

    def was_evicted(self, key: Key) -> bool:
        return self._engine.pool.was_evicted(key)


def wanted(sequence: Sequence, stop: int) -> list[Wanted]:
    assert sequence.blocks
    return [Wanted(sequence.blocks.ids, range(min(sequence.computed, stop), stop))]
