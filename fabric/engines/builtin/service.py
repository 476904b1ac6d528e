"""The built-in engine as a worker: a router's jobs become sequences, leases and loans."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Iterator

from kvfabric.base.errors import HandoffError, UsageError
from kvfabric.base.lifecycle import run_together, stop_signal
from kvfabric.cache.admin import CacheAdmin
from kvfabric.cache.cache import Cache, Form
from kvfabric.cache.executor import TierFailed
from kvfabric.control.messages import (
    Decode,
    Job,
    Lend,
    Offer,
    Output,
    Prefill,
    Ready,
    Receipt,
    Role,
    Shard,
    Ticket,
    WorkerInfo,
)
from kvfabric.engines.builtin.engine import Engine
from kvfabric.engines.builtin.loading import pick_device
from kvfabric.engines.builtin.reuse import Reuse, wanted
from kvfabric.engines.builtin.runner import BLOCK_TOKENS, Runner
from kvfabric.engines.builtin.sequence import Sequence
from kvfabric.engines.gpu import gpu_utilization
from kvfabric.handoff.borrower import Borrower
from kvfabric.handoff.leases import Lease
from kvfabric.handoff.lender import Lender
from kvfabric.handoff.pull import Wanted
from kvfabric.kv.keys import Scope, prompt_key
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import PEER, POOL, Load
from kvfabric.transports import Endpoint
from kvfabric.worker.options import WorkerOptions
from kvfabric.worker.session import RouterSession, Send

log = logging.getLogger(__name__)

OFFERS_AHEAD = 16
"""Prompts that are offered but not yet computed. Each holds blocks here and at its decoder."""


class BuiltinService:
    """The prefiller computes all but the prompt's last token, which gives the decoder logits."""

    def __init__(
        self, name: str, role: Role, options: WorkerOptions, runner: Runner, endpoint: Endpoint
    ) -> None:
        incarnation = secrets.token_hex(8)
        region = endpoint.register(runner.memory)
        self.engine = Engine(runner)
        self.holdings, self.changed = self.engine.holdings, self.engine.changed
        self._streams, self._offers = options.streaming, asyncio.Semaphore(OFFERS_AHEAD)
        self._computing: set[Sequence] = set()
        self._lender = Lender(
            options.host, incarnation, [Shard([runner.layout], region.descriptor)]
        )
        self._borrower = Borrower(name, endpoint, region, [runner.layout])
        self.info = WorkerInfo(
            id=name,
            incarnation=incarnation,
            role=role,
            pid=os.getpid(),
            model=options.model,
            scope=Scope(model=runner.name, revision=runner.revision, dtype=runner.layout.dtype),
            context=runner.context,
            vocabulary=runner.vocabulary,
            handoff_address=self._lender.address,
            block_tokens=BLOCK_TOKENS,
            token_bytes=runner.layout.token_bytes,
            chunk_tokens=options.cache.chunk_tokens,
            lends=True,
        )
        layout, size = runner.layout, options.cache.chunk_tokens
        shape = (
            f"builtin: {layout.layers} layers of {size} tokens x {layout.heads} x "
            f"{layout.row_bytes} bytes of {layout.dtype}"
        )
        form = Form(shape, layout.dtype, size, size * layout.token_bytes)
        stores = options.cache.stores(runner.allocate_on_host)
        self.cache = Cache(options.cache, stores, form, self.holdings.note)
        self._reuse = Reuse(self.info.scope, self.engine, self.cache, self._borrower)
        self.admin = CacheAdmin(name, self.cache, self._reuse)

    async def run(self) -> None:
        parts = self.engine, self._lender, self._borrower, self.cache, self.admin.pins
        await run_together(*(part.run() for part in parts))

    def blocks(self) -> BlockCounts:
        return self.engine.pool.counts()

    def load(self) -> Load:
        queued = sum(max(each.prompt_length - each.next_token, 0) for each in self._computing)
        blocks = self.blocks()
        room = (blocks.total - blocks.in_use) * BLOCK_TOKENS
        busy = gpu_utilization(self.engine.runner.device.index)
        return Load(queued, room, self.engine.prefill_rate.value, gpu_utilization=busy)

    async def serve(self, job: Job, send: Send) -> None:
        self._reuse.on_measured = send
        if isinstance(job, Prefill):
            await self.prefill(job)
        elif isinstance(job, Decode):
            await self.decode(job, send)
        elif isinstance(job, Lend):
            await self.lend(job)
        else:
            raise UsageError(f"the built-in engine takes no job of the kind {type(job).__name__}")

    def _check(self, tokens: list[int], longest: int) -> None:
        info = self.info
        if not tokens or longest > info.context or max(tokens) >= info.vocabulary:
            raise UsageError("the prompt is empty, too long, or has tokens that the model lacks")

    @contextlib.contextmanager
    def _running(self, sequence: Sequence) -> Iterator[Sequence]:
        try:
            yield sequence
        finally:
            self._computing.discard(sequence)
            self.engine.drop(sequence)

    @contextlib.contextmanager
    def _leasing(self, ticket: Ticket) -> Iterator[tuple[Lease, asyncio.Event]]:
        ended = asyncio.Event()
        with self._lender.leases.expect(ticket.id, ended.set) as lease:
            yield lease, ended

    async def prefill(self, job: Prefill) -> None:
        tokens = job.prompt.tokens[:-1]
        sequence = Sequence(tokens, job.prompt.scope(self.info.scope), len(tokens))
        self._computing.add(sequence)

        async def compute() -> None:
            origin = await self._reuse.prepare(sequence, len(tokens), job.fetch)
            assert sequence.blocks
            lent = held.enter_context(sequence.blocks.share())
            if self._streams:
                sequence.on_ready = lease.announce
                lease.announce(Ready(sequence.computed))
            lease.offer(prompt_key(sequence.root, tokens), len(tokens), [list(lent.ids)], origin)
            try:
                await self.engine.complete(sequence)
            except TierFailed as error:
                lease.revoke(str(error))  # layers that were announced would be written again
            lease.announce(Ready(len(tokens)))

        async def compute_in_turn() -> None:
            self._check(tokens, len(tokens))
            # One that fetches cannot wait, because its peer's lease would lapse.
            async with contextlib.nullcontext() if job.fetch else self._offers:
                await compute()
            await ended.wait()

        with (
            contextlib.ExitStack() as held,
            self._running(sequence),
            self._leasing(job.ticket) as (lease, ended),
        ):
            await run_together(compute_in_turn(), ended.wait())

    async def lend(self, job: Lend) -> None:
        scope, tokens = job.prompt.scope(self.info.scope), job.prompt.tokens
        with contextlib.ExitStack() as held, self._leasing(job.ticket) as (lease, ended):
            blocks = held.enter_context(await self._reuse.gather(scope, tokens))
            count = len(blocks.ids) * BLOCK_TOKENS
            lease.announce(Ready(count))
            lease.offer(prompt_key(scope.root(), tokens), count, [list(blocks.ids)])
            await ended.wait()

    async def decode(self, job: Decode, send: Send) -> None:
        prompt, scope = job.prompt.tokens, job.prompt.scope(self.info.scope)
        self._check(prompt + job.generated, len(prompt) + job.sampling.max_tokens)
        sequence = Sequence(prompt + job.generated, scope, len(prompt), job.sampling)
        receipt = Receipt(decode=self.info.id)

        def on_failed_load(fallback: str) -> None:
            receipt.hits = {place: n for place, n in receipt.hits.items() if place in (POOL, PEER)}
            receipt.fallbacks.append(fallback)

        with self._running(sequence):
            if not (job.ticket and await self._take_over(sequence, job.ticket, receipt)):
                self._computing.add(sequence)
                origin = await self._reuse.prepare(sequence, len(prompt) - 1, job.fetch)
                receipt.hits = origin.hits
                receipt.fallbacks += origin.fallbacks
            sequence.on_token = _Reporter(job, sequence, receipt, send)
            await self._reuse.complete(sequence, on_failed_load)

    async def _take_over(self, sequence: Sequence, ticket: Ticket, receipt: Receipt) -> bool:
        """False if we must recompute."""
        stop = sequence.prompt_length - 1

        async def reserve(offer: Offer) -> list[Wanted]:
            await self.engine.admit(sequence)
            return wanted(sequence, stop)

        try:
            await self._reuse.pull(sequence, ticket, stop, reserve, receipt)
        except HandoffError as error:
            log.warning("%s: recomputing, because %s", ticket.id, error)
            receipt.fallbacks.append(f"recomputed, because {error}")
            return False
        if not receipt.transferred_tokens:
            receipt.hits = {POOL: stop}
        return True


class _Reporter:
    def __init__(self, job: Decode, sequence: Sequence, receipt: Receipt, send: Send) -> None:
        self._job, self._sequence, self._receipt, self._send = job, sequence, receipt, send
        self._preemptions: int | None = None

    def __call__(self, token: int) -> None:
        sequence, receipt = self._sequence, self._receipt
        changed = self._preemptions != sequence.preemptions
        if changed and sequence.preemptions and not self._preemptions:
            receipt.fallbacks.append("preempted, because the decoder's pool was full")
        self._preemptions = sequence.preemptions
        receipt.recomputed_tokens = sequence.prompt_tokens_run
        index = len(sequence.tokens) - sequence.prompt_length - 1
        self._send(
            Output(self._job.job, index, token, sequence.finish, receipt if changed else None)
        )


def serve(name: str, role: Role, router: str, options: WorkerOptions, slot: int) -> None:
    async def main(runner: Runner, endpoint: Endpoint) -> None:
        service = BuiltinService(name, role, options, runner, endpoint)
        log.info("prefilling up to %d tokens a step", runner.chunk_tokens)
        log.info("serving %d tokens of context; joining the router at %s", runner.context, router)
        member = RouterSession(router, service)
        await run_together(member.run(), service.run(), stop_signal(member.drain))

    with options.endpoint() as ours:
        log.info("loading %s", options.model)
        asyncio.run(main(Runner(options, pick_device(options.device, slot)), ours))
