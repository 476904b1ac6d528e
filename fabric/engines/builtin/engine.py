"""Continuous batching. All bookkeeping is on the event loop; only the model runs on a thread."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvfabric.cache.format.chunks import Label
from kvfabric.engines.builtin.chunking import chunk_at
from kvfabric.engines.builtin.progress import use_device
from kvfabric.engines.builtin.runner import BLOCK_TOKENS, ModelInput, Runner
from kvfabric.engines.builtin.sampler import sample
from kvfabric.engines.builtin.sequence import Sequence
from kvfabric.kv.keys import Key
from kvfabric.kv.pool import BlockPool, Blocks
from kvfabric.scheduler.rate import MEASURED_TOKENS, Rate
from kvfabric.worker.pool_index import PoolIndex

log = logging.getLogger(__name__)

MAX_BATCH = 64


class Engine:
    """Admits sequences to the pool, and steps them through the model. It belongs to its event loop.

    `on_computed` gets a sequence, its blocks and its count of tokens when it will compute no more.
    `on_prefilled` gets a sequence after each step of its prefill.
    """

    def __init__(
        self,
        runner: Runner,
        index: PoolIndex,
        on_computed: Callable[[Sequence, Blocks, int], None],
        on_prefilled: Callable[[Sequence], None],
    ) -> None:
        self.runner = runner
        self._index = index
        self._on_computed = on_computed
        self._on_prefilled = on_prefilled
        self._work = asyncio.Event()
        self.pool = BlockPool(runner.layout.blocks, self._work.set, self._on_findable)
        self.prefill_rate = Rate()
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._thread = ThreadPoolExecutor(1, "kvfabric-model", use_device, (runner.device,))

    def _on_findable(self, key: Key, is_findable: bool) -> None:
        if not is_findable:
            self._index.remove(key)

    def _publish(self, sequence: Sequence, blocks: Blocks, tokens: int) -> None:
        """Let others reuse the first `tokens`, whose KV is complete and known to be right."""
        keys = sequence.keys(tokens)
        for at in blocks.publish(keys):
            end = (at + 1) * BLOCK_TOKENS
            own = np.asarray(sequence.tokens[end - BLOCK_TOKENS : end], "<u4").tobytes()
            parent = keys[at - 1] if at else sequence.root
            self._index.add(
                Label(keys[at], parent, keys[at], sequence.scope, own, end, time.time())
            )

    def mark_computed(self, sequence: Sequence, tokens: int, *, reused: bool = False) -> None:
        """Record that the first `tokens` are in its blocks. `reused` counts them as cache hits."""
        assert sequence.blocks
        sequence.computed = tokens
        self._publish(sequence, sequence.blocks, tokens)
        if reused:
            self.pool.credit(sequence.keys(tokens))

    async def admit(self, sequence: Sequence) -> None:
        """Wait in line until all its tokens have blocks, reusing what is cached."""
        if not sequence.blocks and sequence not in self._waiting:
            self._waiting.append(sequence)
            self._admit_waiting()
        await sequence.admitted.wait()

    async def complete(self, sequence: Sequence) -> None:
        """Run the sequence to its end."""
        await self.admit(sequence)
        if sequence.computed < len(sequence.tokens):
            sequence.ended = asyncio.Future()
            self._running.append(sequence)
            self._work.set()
            await sequence.ended

    def drop(self, sequence: Sequence) -> None:
        """Free what a sequence holds. Every sequence ends here, at any point of its life."""
        for line in (self._waiting, self._running):
            with contextlib.suppress(ValueError):
                line.remove(sequence)
        if sequence.blocks:
            self._on_computed(sequence, sequence.blocks, sequence.computed)
            sequence.blocks.release()
            sequence.blocks = None
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting:
            sequence = self._waiting[0]
            count = self.runner.layout.blocks_for(len(sequence.tokens))
            keys = sequence.reusable_keys()
            if self._is_being_computed(keys):
                return
            blocks = self.pool.reserve(count, keys)
            if blocks is None:
                return
            self._waiting.popleft()
            sequence.blocks = blocks
            sequence.computed = blocks.reused * BLOCK_TOKENS
            sequence.admitted.set()
            if sequence.preemptions:
                self._running.append(sequence)
                self._work.set()

    def _is_being_computed(self, keys: list[Key]) -> bool:
        """Tell whether the first block that is missing will be here after some more steps."""
        held = len(self.pool.match(keys))
        return held < len(keys) and any(
            other.computed < (held + 1) * BLOCK_TOKENS <= other.prompt_length
            and other.keys((held + 1) * BLOCK_TOKENS)[held] == keys[held]
            for other in self._running
        )

    async def run(self) -> None:
        """Alternate between one decode step for all and one chunk of a prefill, until cancelled."""
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                self._admit_waiting()
                batch = self._decode_batch()
                if batch:
                    await self._step(batch, 1)
                prefilling = next((each for each in self._running if not each.is_decoding), None)
                if prefilling:
                    await self._prefill_chunk(prefilling)
                if self._running or batch or prefilling:
                    self._work.set()
        finally:
            self._thread.shutdown()

    async def _prefill_chunk(self, sequence: Sequence) -> None:
        left = len(sequence.tokens) - sequence.computed
        count = min(left, chunk_at(sequence.computed, self.runner.prefill_step_tokens))
        started = time.perf_counter()
        await self._step([sequence], count)
        if count >= MEASURED_TOKENS:
            self.prefill_rate.add(count, time.perf_counter() - started)
        self._on_prefilled(sequence)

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
        sequence.blocks = None
        sequence.preemptions += 1
        self._waiting.appendleft(sequence)

    async def _step(self, batch: list[Sequence], count: int) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            # A sequence may be dropped while the model writes to its blocks.
            held = [stack.enter_context(s.blocks.share()) for s in batch if s.blocks]
            inputs = [
                ModelInput(s.tokens[s.computed : s.computed + count], s.computed, blocks.ids)
                for s, blocks in zip(batch, held, strict=True)
            ]
            try:
                tokens = await loop.run_in_executor(self._thread, self._compute, batch, inputs)
            except Exception as error:
                for sequence in batch:
                    self._end(sequence, error)
                return
            for sequence, blocks in zip(batch, held, strict=True):
                # A decoder can finish reading, and so end the prefill, before the step returns.
                if not sequence.blocks:
                    self._publish(sequence, blocks, sequence.computed + count)
                    self._on_computed(sequence, blocks, sequence.computed + count)
        for sequence, token in zip(batch, tokens, strict=True):
            if sequence.blocks:
                self._advance(sequence, count, token)

    def _compute(self, batch: list[Sequence], inputs: list[ModelInput]) -> list[int | None]:
        """Run one step on the model's thread, and return each sequence's new token, if any."""
        first = batch[0]  # One that announces its layers is prefilling, and so is alone.
        stop = inputs[0].start + len(inputs[0].tokens)

        def on_layer(layers: int) -> None:
            assert first.on_layer
            first.on_layer(layers - 1, stop)

        logits = self.runner.run(inputs, on_layer if first.on_layer else None)
        return [
            sample(row, sequence.sampling, len(sequence.tokens))
            if sequence.sampling and each.start + len(each.tokens) == len(sequence.tokens)
            else None
            for sequence, each, row in zip(batch, inputs, logits, strict=True)
        ]

    def _advance(self, sequence: Sequence, count: int, token: int | None) -> None:
        start = sequence.computed
        sequence.prompt_tokens_run += max(min(start + count, sequence.prompt_length) - start, 0)
        self.mark_computed(sequence, start + count)
        sequence.on_step(sequence.computed)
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
