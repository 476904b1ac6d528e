"""The built-in engine as a worker: a router's jobs become sequences, leases and loans."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Iterator

from kvfabric.base.errors import HandoffError, UsageError
from kvfabric.base.lifecycle import run_together, stop_signal
from kvfabric.control.messages import (
    Decode,
    Job,
    Lend,
    Measured,
    Offer,
    Origin,
    Output,
    Prefill,
    Profile,
    Prompt,
    Ready,
    Receipt,
    Role,
    Shard,
    Ticket,
)
from kvfabric.engines.builtin.engine import Engine
from kvfabric.engines.builtin.loading import pick_device
from kvfabric.engines.builtin.runner import BLOCK_TOKENS, Runner
from kvfabric.engines.builtin.sequence import Sequence
from kvfabric.handoff.borrower import Borrower, Reserve
from kvfabric.handoff.leases import Lease
from kvfabric.handoff.lender import Lender
from kvfabric.handoff.pull import Wanted
from kvfabric.kv.keys import Key, Scope, prompt_key
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import POOL, Load
from kvfabric.transports import Endpoint
from kvfabric.worker.member import Member, Send
from kvfabric.worker.options import WorkerOptions

log = logging.getLogger(__name__)

PEER = "peer"
FETCH_ROOM_S = 5.0
"""Two full pools could otherwise each wait for blocks that it has lent to the other."""


class BuiltinService:
    """The prefiller computes all but the prompt's last token, which gives the decoder logits."""

    def __init__(
        self, name: str, role: Role, options: WorkerOptions, runner: Runner, endpoint: Endpoint
    ) -> None:
        incarnation = secrets.token_hex(8)
        region = endpoint.register(runner.memory)
        self.engine = Engine(runner)
        self.holdings, self.changed = self.engine.holdings, self.engine.changed
        self._streams = options.streaming
        self._computing: set[Sequence] = set()
        self._lender = Lender(
            options.host, incarnation, [Shard([runner.layout], region.descriptor)]
        )
        self._borrower = Borrower(name, endpoint, region, [runner.layout])
        self.profile = Profile(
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
            lends=True,
        )

    async def run(self) -> None:
        await run_together(self.engine.run(), self._lender.run(), self._borrower.run())

    def blocks(self) -> BlockCounts:
        return self.engine.pool.counts()

    def load(self) -> Load:
        queued = sum(max(each.prompt_length - each.computed, 0) for each in self._computing)
        blocks = self.blocks()
        room = (blocks.total - blocks.in_use) * BLOCK_TOKENS
        return Load(queued, room, self.engine.prefill_rate.value)

    async def serve(self, job: Job, send: Send) -> None:
        if isinstance(job, Prefill):
            await self.prefill(job, send)
        elif isinstance(job, Decode):
            await self.decode(job, send)
        elif isinstance(job, Lend):
            await self.lend(job)
        else:
            raise UsageError(f"the built-in engine takes no job of the kind {type(job).__name__}")

    def _root(self, prompt: Prompt) -> Key:
        return prompt.scope(self.profile.scope).root()

    def _check(self, tokens: list[int], longest: int) -> None:
        profile = self.profile
        if not tokens or longest > profile.context or max(tokens) >= profile.vocabulary:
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
        lease = self._lender.leases.expect(ticket.id, ended.set)
        try:
            yield lease, ended
        finally:
            lease.revoke("its job was cancelled or failed")

    async def prefill(self, job: Prefill, send: Send) -> None:
        tokens = job.prompt.tokens[:-1]
        sequence = Sequence(tokens, self._root(job.prompt), len(tokens))
        self._computing.add(sequence)

        async def compute() -> None:
            self._check(tokens, len(tokens))
            origin = await self._reuse(sequence, job.fetch, len(tokens), send)
            assert sequence.blocks
            lent = held.enter_context(sequence.blocks.share())
            if self._streams:
                sequence.on_ready = lease.announce
                lease.announce(Ready(sequence.computed))
            lease.offer(prompt_key(sequence.root, tokens), len(tokens), [list(lent.ids)], origin)
            await self.engine.complete(sequence)
            lease.announce(Ready(len(tokens)))
            await ended.wait()

        with (
            contextlib.ExitStack() as held,
            self._running(sequence),
            self._leasing(job.ticket) as (lease, ended),
        ):
            await run_together(compute(), ended.wait())

    async def lend(self, job: Lend) -> None:
        tokens = job.prompt.tokens[:-1]
        wanted = Sequence(tokens, self._root(job.prompt), len(tokens))
        keys, pool = wanted.reusable_keys(), self.engine.pool
        blocks = pool.reserve(len(pool.match(keys)), keys)
        assert blocks
        with blocks, self._leasing(job.ticket) as (lease, ended):
            count = len(blocks.ids) * BLOCK_TOKENS
            lease.announce(Ready(count))
            lease.offer(prompt_key(wanted.root, tokens), count, [list(blocks.ids)])
            await ended.wait()

    async def decode(self, job: Decode, send: Send) -> None:
        prompt = job.prompt.tokens
        self._check(prompt + job.generated, len(prompt) + job.sampling.max_tokens)
        sequence = Sequence(
            prompt + job.generated, self._root(job.prompt), len(prompt), job.sampling
        )
        receipt = Receipt(decode=self.profile.id)
        with self._running(sequence):
            if not (job.ticket and await self._take_over(sequence, job.ticket, receipt, send)):
                self._computing.add(sequence)
                origin = await self._reuse(sequence, job.fetch, len(prompt) - 1, send)
                receipt.hits = origin.hits
                receipt.fallbacks += origin.fallbacks
            sequence.on_token = _Reporter(job, sequence, receipt, send)
            await self.engine.complete(sequence)

    async def _take_over(
        self, sequence: Sequence, ticket: Ticket, receipt: Receipt, send: Send
    ) -> bool:
        """False if we must recompute."""
        stop = sequence.prompt_length - 1

        async def reserve(offer: Offer) -> list[Wanted]:
            await self.engine.admit(sequence)
            return _wanted(sequence, stop)

        try:
            await self._pull(sequence, ticket, stop, reserve, receipt, send)
        except HandoffError as error:
            log.warning("%s: recomputing, because %s", ticket.id, error)
            receipt.fallbacks.append(f"recomputed, because {error}")
            return False
        if not receipt.transferred_tokens:
            receipt.hits = {POOL: stop}
        return True

    async def _reuse(
        self, sequence: Sequence, fetch: Ticket | None, stop: int, send: Send
    ) -> Origin:
        """Admits the sequence, with as much of its first `stop` tokens as need no computing."""
        receipt, fallbacks = Receipt(), []

        async def reserve(offer: Offer) -> list[Wanted]:
            async with asyncio.timeout(FETCH_ROOM_S):
                await self.engine.admit(sequence)
            return _wanted(sequence, min(offer.tokens, stop))

        try:
            if fetch:
                await self._pull(sequence, fetch, stop, reserve, receipt, send)
        except HandoffError as error:
            fallbacks.append(f"recomputed a peer's prefix, because {error}")
            log.warning("%s: %s", fetch and fetch.id, fallbacks[-1])
        await self.engine.admit(sequence)
        fetched = receipt.transferred_tokens
        hits = {POOL: min(sequence.computed, sequence.prompt_length) - fetched, PEER: fetched}
        return Origin({place: count for place, count in hits.items() if count}, fallbacks)

    async def _pull(
        self,
        sequence: Sequence,
        ticket: Ticket,
        stop: int,
        reserve: Reserve,
        receipt: Receipt,
        send: Send,
    ) -> None:
        key = prompt_key(sequence.root, sequence.tokens[:stop])
        offer = await self._borrower.receive(ticket, key, reserve, receipt)
        receipt.transferred_tokens = max(min(offer.tokens, stop) - sequence.computed, 0)
        sequence.mark_computed(sequence.computed + receipt.transferred_tokens)
        send(Measured(ticket.lender, receipt.bytes, receipt.transfer_ms / 1e3))


def _wanted(sequence: Sequence, stop: int) -> list[Wanted]:
    assert sequence.blocks
    return [Wanted(sequence.blocks.ids, range(min(sequence.computed, stop), stop))]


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
        log.info("serving %d tokens of context; joining the router at %s", runner.context, router)
        member = Member(router, service)
        await run_together(member.run(), service.run(), stop_signal(member.drain))

    with Endpoint(options.transport, host=options.host, require_lane=options.require_lane) as ours:
        log.info("loading %s", options.model)
        asyncio.run(main(Runner(options, pick_device(options.device, slot)), ours))
