"""Continuous batching. All bookkeeping is on the event loop; only the model runs on a thread."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvfabric.cache.catalog import Catalog, Label
from kvfabric.cache.executor import TierFailed
from kvfabric.control.messages import Ready
from kvfabric.engines.builtin.chunking import chunk_at
from kvfabric.engines.builtin.progress import use_device
from kvfabric.engines.builtin.runner import BLOCK_TOKENS, Piece, Runner
from kvfabric.engines.builtin.sampler import sample
from kvfabric.engines.builtin.sequence import Sequence
from kvfabric.kv.keys import Key
from kvfabric.kv.pool import BlockPool, Blocks
from kvfabric.scheduler.rate import MEASURED_TOKENS, Rate
from kvfabric.scheduler.scheduler import POOL
from kvfabric.worker.events import KVEventBuffer

log = logging.getLogger(__name__)

MAX_BATCH = 64


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._work = asyncio.Event()
        self.holdings, self.catalog = KVEventBuffer(), Catalog()
        self.pool = BlockPool(runner.layout.blocks, self._work.set, self._on_findable)
        self.on_computed: Callable[[Sequence, Blocks, int], None] = lambda *_: None
        """Told of a sequence's blocks and tokens when it will compute no more of them."""
        self.prefill_rate = Rate()
        self.changed = asyncio.Event()
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._thread = ThreadPoolExecutor(1, "kvfabric-model", use_device, (runner.device,))

    def _on_findable(self, key: Key, is_findable: bool) -> None:
        self.holdings.note(POOL, key, is_findable)
        if not is_findable:
            self.catalog.remove(key)

    def publish(self, sequence: Sequence, blocks: Blocks, tokens: int) -> None:
        """Lets others reuse the first `tokens`, whose KV is complete and known to be right."""
        keys = sequence.keys(tokens)
        for at in blocks.publish(keys):
            end = (at + 1) * BLOCK_TOKENS
            own = np.asarray(sequence.tokens[end - BLOCK_TOKENS : end], "<u4").tobytes()
            parent = keys[at - 1] if at else sequence.root
            self.catalog.add(
                Label(keys[at], parent, keys[at], sequence.scope, own, end, time.time())
            )

    def mark_computed(self, sequence: Sequence, tokens: int, *, reused: bool = False) -> None:
        assert sequence.blocks
        sequence.computed = tokens
        self.publish(sequence, sequence.blocks, tokens)
        if reused:
            self.pool.credit(sequence.keys(tokens))

    async def admit(self, sequence: Sequence) -> None:
        """Waits in line until all its tokens have blocks, reusing what is cached."""
        if not sequence.blocks and sequence not in self._waiting:
            self._waiting.append(sequence)
            self._admit_waiting()
        await sequence.admitted.wait()

    async def complete(self, sequence: Sequence) -> None:
        """Raises TierFailed if its `loading` fails. It can then be completed again."""
        await self.admit(sequence)
        if sequence.computed < len(sequence.tokens):
            sequence.ended = asyncio.Future()
            self._running.append(sequence)
            self._work.set()
            await sequence.ended

    def drop(self, sequence: Sequence) -> None:
        """Every sequence ends here, at any point of its life."""
        for line in (self._waiting, self._running):
            with contextlib.suppress(ValueError):
                line.remove(sequence)
        if sequence.blocks:
            self.on_computed(sequence, sequence.blocks, sequence.computed)
            sequence.blocks.release()
            sequence.blocks = None
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting:
            sequence = self._waiting[0]
            count = self.runner.layout.blocks_for(len(sequence.tokens))
            keys = sequence.reusable_keys()
            if self._is_being_computed(keys) or not (blocks := self.pool.reserve(count, keys)):
                return
            self._waiting.popleft()
            sequence.blocks, sequence.computed = blocks, blocks.reused * BLOCK_TOKENS
            sequence.admitted.set()
            if sequence.preemptions:
                self._running.append(sequence)
                self._work.set()

    def _is_being_computed(self, keys: list[Key]) -> bool:
        """Whether the first block that is missing will be here after some more steps."""
        held = len(self.pool.match(keys))
        return held < len(keys) and any(
            other.computed < (held + 1) * BLOCK_TOKENS <= other.prompt_length
            and other.keys((held + 1) * BLOCK_TOKENS)[held] == keys[held]
            for other in self._running
        )

    async def run(self) -> None:
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                self._admit_waiting()
                if batch := self._decode_batch():
                    await self._step(batch, 1)
                if filling := next((s for s in self._running if not s.is_decoding), None):
                    left, loads = len(filling.tokens) - filling.next_token, filling.loading
                    count = min(left, chunk_at(filling.next_token, self.runner.chunk_tokens))
                    started = time.perf_counter()
                    await self._step([filling], count)
                    if count >= MEASURED_TOKENS and not loads:
                        self.prefill_rate.add(count, time.perf_counter() - started)
                    self.changed.set()
                if self._running or batch or filling:
                    self._work.set()
        finally:
            self._thread.shutdown()

    def _decode_batch(self) -> list[Sequence]:
        batch: list[Sequence] = []
        for sequence in list(self._running):
            if len(batch) == MAX_BATCH:
                break
            needed = self.runner.layout.blocks_for(len(sequence.tokens))
            while sequence.blocks and not sequence.blocks.grow(needed):
                self._preempt(self._youngest_generator())
            if sequence.blocks and sequence.is_decoding:
                batch.append(sequence)
        return batch

    def _youngest_generator(self) -> Sequence:
        return next(s for s in reversed(self._running) if s.sampling)

    def _preempt(self, sequence: Sequence) -> None:
        assert sequence.blocks
        log.warning("the pool is full: preempted a request of %d tokens", len(sequence.tokens))
        self._running.remove(sequence)
        sequence.blocks.release()
        sequence.blocks = sequence.loading = None
        sequence.preemptions += 1
        self._waiting.appendleft(sequence)

    async def _step(self, batch: list[Sequence], count: int) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            # A sequence may be dropped while the model writes to its blocks.
            held = [stack.enter_context(s.blocks.share()) for s in batch if s.blocks]
            pieces = [
                Piece(s.tokens[s.next_token : s.next_token + count], s.next_token, blocks.ids)
                for s, blocks in zip(batch, held, strict=True)
            ]
            try:
                tokens = await loop.run_in_executor(
                    self._thread, self._compute, loop, batch, pieces
                )
            except TierFailed as error:
                return self._unload(batch[0], error)
            except Exception as error:
                for sequence in batch:
                    self._end(sequence, error)
                return
            for sequence, blocks in zip(batch, held, strict=True):
                # A decoder can finish reading, and so end the prefill, before the step returns.
                if not sequence.blocks:
                    self.publish(sequence, blocks, sequence.next_token + count)
                    self.on_computed(sequence, blocks, sequence.next_token + count)
        for sequence, token in zip(batch, tokens, strict=True):
            if sequence.blocks:
                self._advance(sequence, count, token)

    def _compute(
        self, loop: asyncio.AbstractEventLoop, batch: list[Sequence], pieces: list[Piece]
    ) -> list[int | None]:
        start, stop = pieces[0].start, pieces[0].start + len(pieces[0].tokens)
        on_ready, loading, held = batch[0].on_ready, batch[0].loading, batch[0].computed

        def fill_layer(layer: int) -> None:
            assert loading
            for hit, content in zip(loading.hits, loading.take(layer), strict=True):
                end, size = hit.entry.header.label.end, len(hit.entry.header.label.tokens) // 4
                table = pieces[0].table[max(end - size, held) // BLOCK_TOKENS : end // BLOCK_TOKENS]
                self.runner.copy_in(layer, table, content)

        def on_layer(layers: int) -> None:
            assert on_ready
            loop.call_soon_threadsafe(on_ready, Ready(held, layers, stop))

        if start == stop:
            try:
                for layer in range(self.runner.layout.layers):
                    fill_layer(layer)
            finally:
                self.runner.progress.end_step()
            return [None]
        logits = self.runner.run(
            pieces, on_layer if on_ready else None, fill_layer if loading else None
        )
        return [
            sample(row, sequence.sampling, len(sequence.tokens))
            if sequence.sampling and piece.start + len(piece.tokens) == len(sequence.tokens)
            else None
            for sequence, piece, row in zip(batch, pieces, logits, strict=True)
        ]

    def _unload(self, sequence: Sequence, error: TierFailed) -> None:
        sequence.loading = None
        if sequence in self._running:
            self._running.remove(sequence)
            if not sequence.ended.done():
                sequence.ended.set_exception(error)

    def _advance(self, sequence: Sequence, count: int, token: int | None) -> None:
        start = sequence.next_token
        if sequence.loading:
            sequence.loading = None
            self.mark_computed(sequence, start, reused=True)
        sequence.prompt_tokens_run += max(min(start + count, sequence.prompt_length) - start, 0)
        self.mark_computed(sequence, start + count)
        if sequence.on_ready:
            sequence.on_ready(Ready(sequence.computed))
        if token is not None and sequence.sampling:
            sequence.tokens.append(token)
            length = len(sequence.tokens)
            if token in self.runner.stop_tokens and not sequence.sampling.ignore_eos:
                sequence.finish = "stop"
            elif length - sequence.prompt_length >= sequence.sampling.max_tokens:
                sequence.finish = "length"
            sequence.on_token(token)
        if sequence.finish or sequence.computed == len(sequence.tokens):
            self._end(sequence)

    def _end(self, sequence: Sequence, error: Exception | None = None) -> None:
        self.drop(sequence)
        if sequence.ended.done():
            return
        if error:
            sequence.ended.set_exception(error)
        else:
            sequence.ended.set_result(None)
