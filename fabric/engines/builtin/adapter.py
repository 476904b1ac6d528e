"""The built-in engine as a worker: each of a router's jobs becomes a sequence."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from collections.abc import Sequence as SequenceOf

from kvfabric.base.errors import HandoffError, UsageError
from kvfabric.base.event_loop import in_new_thread
from kvfabric.base.lifecycle import run_until_first_ends, until_cancelled
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.copier import FarReader, SlabCopier, map_near, tables_for
from kvfabric.cache.format.chunks import form_of_one_pool
from kvfabric.cache.load import PrefillCost
from kvfabric.cache.manage.pool import PoolFacts
from kvfabric.cache.save import Ending
from kvfabric.cache.service.worker_cache import RequestSaving
from kvfabric.cache.slab import SharedSlab
from kvfabric.cache.store.retention import Wish
from kvfabric.control.ranks import Part
from kvfabric.control.records import FallbackCause, Receipt, Ticket
from kvfabric.control.routing import Decode, Fetch, Job, Output, Prefill, Prompt, Role
from kvfabric.engines.builtin.engine import Engine
from kvfabric.engines.builtin.runner import BLOCK_TOKENS, Runner
from kvfabric.engines.builtin.sequence import Sequence
from kvfabric.engines.gpu import gpu_utilization
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.offer import KVOffer
from kvfabric.kv.block_table import BlockIds, BlockTable
from kvfabric.kv.keys import Key, Scope, prompt_key
from kvfabric.kv.pool import BlockCounts, Blocks
from kvfabric.scheduler.scheduler import Load
from kvfabric.transports.events import fence_now
from kvfabric.worker.adapter import HeldBlocks, Send
from kvfabric.worker.kv_worker import KVWorker, describe_worker
from kvfabric.worker.options import WorkerOptions
from kvfabric.worker.request import KVRequest, RemoteSource, TierSource

LEASE_DURATION_S = 10.0
OFFERS_AHEAD = 16
"""At most this many prompts are offered but not yet computed. Each holds blocks on both sides."""
FETCH_ROOM_S = 5.0
"""A peer's prefix waits this long for room. Two full pools could otherwise wait for each other."""


class BuiltinAdapter:
    """Connects the built-in engine to a `KVWorker`. It belongs to the event loop that made it.

    A prefill worker computes all but the prompt's last token. The decode worker runs that one,
    which gives it the logits for the first new token.
    """

    def __init__(self, name: str, role: Role, options: WorkerOptions, runner: Runner) -> None:
        self._runner = runner
        self._streams = options.streaming
        self._offers_ahead = asyncio.Semaphore(OFFERS_AHEAD)
        self._computing: set[Sequence] = set()
        self.agent = KVAgent(
            runner.kv_group(),
            name=name,
            host=options.host,
            transport=options.transport,
            require_lane=options.require_lane,
            encrypt=options.encrypt,
            verify=options.verify,
            lease_duration=LEASE_DURATION_S,
            loop=asyncio.get_running_loop(),
        )
        layout = runner.layout
        chunk_tokens = options.cache.chunk_tokens
        info = describe_worker(
            self.agent,
            role=role,
            pid=os.getpid(),
            model=options.model,
            scope=Scope(model=runner.name, revision=runner.revision, dtype=layout.dtype),
            context=runner.context,
            vocabulary=runner.vocabulary,
            block_tokens=BLOCK_TOKENS,
            token_bytes=layout.token_bytes,
            chunk_tokens=chunk_tokens,
            lends=True,
        )
        form = form_of_one_pool("builtin", self.agent, chunk_tokens)
        total_tokens = layout.blocks * BLOCK_TOKENS
        pool = PoolFacts(info.scope, BLOCK_TOKENS, total_tokens, total_tokens - runner.context)
        self.worker = KVWorker(self, self.agent, info, pool, options, form)
        self.engine = Engine(runner, self.worker.index, self._on_computed, self._on_prefilled)
        self._copier: SlabCopier | None = None
        self._far_reader = FarReader(self.agent)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["asyncio.Task[None]"]:
        """Run the engine and its cache within the block, in a task that ends only if they fail.

        The block begins once the cache is ready. The caller closes `agent` afterwards.
        """
        is_ready = asyncio.Event()

        async def keep_pins() -> None:
            await self.worker.cache.until_ready()
            is_ready.set()
            await self.worker.admin.keep_pins()

        parts = self.engine.run(), self.worker.run(), keep_pins()
        task = asyncio.create_task(run_until_first_ends(*parts))
        task.add_done_callback(lambda _: is_ready.set())
        try:
            await is_ready.wait()
            if task.done():
                task.result()
            yield task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            await self.use_slab(None)

    # ---- the router's requests ----

    async def serve(self, job: Job, send: Send) -> None:
        """Run a `Prefill` or a `Decode` job."""
        if isinstance(job, Prefill):
            await self._serve_prefill(job)
        elif isinstance(job, Decode):
            await self._serve_decode(job, send)
        else:
            raise UsageError(f"the built-in engine takes no job of the kind {type(job).__name__}")

    async def _serve_prefill(self, job: Prefill) -> None:
        """Compute the prompt under an offer. The job ends when the offer does, even if early."""
        tokens = job.prompt.tokens[:-1]
        sequence = Sequence(tokens, job.prompt.scope(self.worker.scope), len(tokens))
        sequence.retention = job.retention
        self._computing.add(sequence)

        async def compute_in_turn() -> None:
            self._check(tokens, len(tokens))
            # One that fetches cannot wait for its turn, because its peer holds blocks meanwhile.
            async with contextlib.nullcontext() if job.prefix_ticket else self._offers_ahead:
                await self._prefill_and_announce(offer, sequence, request)
            await until_cancelled()  # The decoder may still be reading.

        async def offer_ends() -> None:
            await offer

        with (
            self._kv_request(job.job, sequence, len(tokens), peer=job.prefix_ticket) as request,
            self.agent.offer(name=job.prefill_ticket.id) as offer,
        ):
            await run_until_first_ends(compute_in_turn(), offer_ends())

    async def _prefill_and_announce(
        self, offer: KVOffer, sequence: Sequence, request: KVRequest
    ) -> None:
        await self._admit_and_load(sequence, request)
        if offer.done():  # The decoder has left, and this task is about to be cancelled.
            return
        assert sequence.blocks
        lent = sequence.blocks.share()
        offer.add_done_callback(lambda _: lent.release())

        def announce(tokens: int) -> None:
            offer.ready(tokens=tokens, after=self._runner.progress.last_step)

        if self._streams:
            sequence.on_layer = lambda layer, tokens: offer.ready(layer, tokens=tokens)
            sequence.on_step = announce
            announce(sequence.computed)
        count = len(sequence.tokens)
        key = prompt_key(sequence.root, sequence.tokens)
        offer.update(lent.ids, tokens=count, key=key, metadata=request.offer_metadata)
        await self.engine.complete(sequence)
        announce(count)

    async def _serve_decode(self, job: Decode, send: Send) -> None:
        prompt = job.prompt.tokens
        self._check(prompt + job.generated, len(prompt) + job.sampling.max_tokens)
        scope = job.prompt.scope(self.worker.scope)
        sequence = Sequence(prompt + job.generated, scope, len(prompt), job.sampling)
        sequence.retention = job.retention
        stop = len(prompt) - 1
        with self._kv_request(
            job.job, sequence, stop, job.prefill_ticket, job.prefix_ticket
        ) as request:
            if job.prefill_ticket is None:
                self._computing.add(sequence)
            await self._admit_and_load(sequence, request)
            # What a handoff has not brought counts as this worker's queue only from here on.
            self._computing.add(sequence)
            sequence.on_token = _TokenSender(job.job, sequence, request, send)
            await self.engine.complete(sequence)

    def _check(self, tokens: list[int], longest: int) -> None:
        if not tokens or longest > self._runner.context or max(tokens) >= self._runner.vocabulary:
            raise UsageError("the prompt is empty, too long, or has tokens that the model lacks")

    # ---- the steps of any request ----

    @contextlib.contextmanager
    def _kv_request(
        self,
        name: str,
        sequence: Sequence,
        stop: int,
        prefiller: Ticket | None = None,
        peer: Ticket | None = None,
    ) -> Iterator[KVRequest]:
        """Begin to look for the KV of the first `stop` tokens, and free everything afterwards."""
        request = KVRequest(
            self.worker.services,
            name,
            sequence.scope,
            sequence.tokens[: sequence.prompt_length],
            stop,
            prefiller=Fetch(prefiller, stop) if prefiller else None,
            peer=Fetch(peer, stop) if peer else None,
        )
        try:
            yield request
        finally:
            request.stop_loading()
            self._computing.discard(sequence)
            self.engine.drop(sequence)

    async def _admit_and_load(self, sequence: Sequence, request: KVRequest) -> None:
        """Admit the sequence, and load all of its KV that is worth loading."""
        await request.wait_for_offer()
        no_room = f"there was no room for it within {FETCH_ROOM_S:g} s"
        timer = asyncio.get_running_loop().call_later(
            FETCH_ROOM_S, request.give_up_on_peer, no_room
        )
        try:
            await self.engine.admit(sequence)
        finally:
            timer.cancel()
        while source := await request.wait_for_source(sequence.computed):
            if isinstance(source, RemoteSource):
                await self._load_from_worker(sequence, request, source)
            elif isinstance(source, TierSource):
                await self._load_from_tiers(sequence, request, source)
        request.begin_computing(sequence.computed)

    async def _load_from_worker(
        self, sequence: Sequence, request: KVRequest, source: RemoteSource
    ) -> None:
        assert sequence.blocks
        # A step holds its blocks until it has ended, so reads need not wait for the one that runs.
        last_step = self._runner.progress.last_step
        source.load.into(sequence.blocks.ids, tokens=source.tokens, after=last_step)
        try:
            receipt = await source.load
        except HandoffError as error:
            request.record_failure(source, str(error), [source.load.receipt])
        else:
            self.engine.mark_computed(sequence, source.tokens.stop, reused=not request.is_handoff)
            request.record_loaded(source, [receipt])

    async def _load_from_tiers(
        self, sequence: Sequence, request: KVRequest, source: TierSource
    ) -> None:
        """Load while the model's thread goes on with other sequences, however slow a tier is."""
        assert sequence.blocks
        tables = [BlockTable.of(sequence.blocks.ids, self._runner.layout.blocks)]
        last_step = fence_now(self._runner.progress.last_step, self._runner.device.index)
        far, receipt = source.loading.far, Receipt()
        try:
            async with contextlib.aclosing(source.loading.parts(source.tokens.start)) as parts:
                async for part in parts:
                    if far is None:
                        await self._attached_copier().load(part, tables, last_step)
                    else:
                        await self._far_reader.load(far, part, tables, last_step, receipt)
        except TierFailed as error:
            request.record_failure(source, str(error), [receipt])
        else:
            self.engine.mark_computed(sequence, source.tokens.stop, reused=True)
            request.record_loaded(source, [receipt])

    def _on_prefilled(self, sequence: Sequence) -> None:
        self.worker.changed.set()
        count = self.worker.tokens_to_save(sequence.computed)
        if sequence.blocks and count > sequence.saved:
            held = _held(sequence.blocks.share(), count)
            self.worker.save(self._saving_of(sequence, count), held, sequence.saved)
            sequence.saved = count

    def _on_computed(self, sequence: Sequence, blocks: Blocks, computed: int) -> None:
        """Save all of it, since a tier that was behind may have skipped earlier chunks."""
        count = self.worker.tokens_to_save(computed)
        wishes = [Wish.of(sequence.retention)] if sequence.retention else []
        if count or wishes:
            # A turn that is cut short still retains what the tiers hold of its prompt.
            saving = self._saving_of(sequence, max(count, sequence.prompt_length if wishes else 0))
            ending = Ending(sequence.prompt_length, wishes)
            self.worker.save(saving, _held(blocks.share(), count), ending=ending)

    def _saving_of(self, sequence: Sequence, tokens: int) -> RequestSaving:
        sequence.saving = sequence.saving or self.worker.cache.begin_saving(sequence.scope)
        sequence.saving.extend(sequence.tokens, tokens)
        return sequence.saving

    # ---- the rest of `EngineAdapter` ----

    def blocks(self) -> BlockCounts:
        return self.engine.pool.counts()

    def prefill_cost(self) -> PrefillCost:
        queued = sum(max(each.prompt_length - each.computed, 0) for each in self._computing)
        return PrefillCost(queued, self.engine.prefill_rate.value)

    def workload(self) -> Load:
        queued, rate = self.prefill_cost()
        blocks = self.blocks()
        room = (blocks.total - blocks.in_use) * BLOCK_TOKENS
        utilization = gpu_utilization(self._runner.device.index)
        return Load(queued, room, rate, gpu_utilization=utilization)

    async def hold(self, keys: SequenceOf[Key]) -> HeldBlocks:
        blocks = self.engine.pool.lend(keys)
        return _held(blocks, len(blocks.ids) * BLOCK_TOKENS)

    async def prefill(self, prompt: Prompt, fetch: Ticket | None) -> HeldBlocks:
        count = len(prompt.tokens)
        self._check(prompt.tokens, count)
        sequence = Sequence(list(prompt.tokens), prompt.scope(self.worker.scope), count)
        with self._kv_request("the cache's prefill", sequence, count, peer=fetch) as request:
            await self._admit_and_load(sequence, request)
            assert sequence.blocks
            with sequence.blocks.share():  # The sequence's own references end with it.
                await self.engine.complete(sequence)
                return await self.hold(sequence.keys(count))

    async def use_slab(self, slab: SharedSlab | None) -> None:
        earlier, self._copier = self._copier, None
        if earlier is not None:
            await in_new_thread(earlier.close)
        if slab is not None:
            self._copier = await in_new_thread(self._copier_for, slab)

    def _copier_for(self, slab: SharedSlab) -> SlabCopier:
        memory = map_near(slab, self._runner.device.index, share=0, shares=1)
        return SlabCopier(self.agent, self.worker.cache.form, memory, slab.lifeline)

    def _attached_copier(self) -> SlabCopier:
        if self._copier is None:
            raise TierFailed("the host's cache has gone")
        return self._copier

    async def copy_out(self, tables: list[BlockIds], part: Part) -> None:
        await self._attached_copier().save(part, tables_for(part, tables, self.worker.cache.form))

    def evict(self, keys: SequenceOf[Key]) -> None:
        for key in keys:
            self.engine.pool.forget(key)


def _held(blocks: Blocks, tokens: int) -> HeldBlocks:
    def release() -> None:
        blocks.release(None if held.spare_from is None else -(-held.spare_from // BLOCK_TOKENS))

    held = HeldBlocks([blocks.ids], tokens, release)
    return held


class _TokenSender:
    """Sends the router each token. The receipt goes with the first, and after each preemption."""

    def __init__(self, job: str, sequence: Sequence, request: KVRequest, send: Send) -> None:
        self._job = job
        self._sequence = sequence
        self._request = request
        self._send = send
        self._reported_preemptions: int | None = None

    def __call__(self, token: int) -> None:
        sequence = self._sequence
        receipt = None
        if self._reported_preemptions != sequence.preemptions:
            self._reported_preemptions = sequence.preemptions
            receipt = self._request.receipt
            receipt.recomputed_tokens = sequence.prompt_tokens_run
            if sequence.preemptions:
                text = "preempted, because the decoder's pool was full"
                receipt.add_fallback(FallbackCause.PREEMPTED, text)
        index = len(sequence.tokens) - sequence.prompt_length - 1
        self._send(Output(self._job, index, token, sequence.finish, receipt))
