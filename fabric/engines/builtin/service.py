"""The built-in engine as a worker: a router's jobs become sequences, leases and loans."""

import asyncio
import contextlib
import logging
import os
import secrets

from kvfabric.base.errors import HandoffError, UsageError
from kvfabric.base.lifecycle import run_together, stop_signal
from kvfabric.control.messages import (
    Decode,
    Output,
    Prefill,
    Prefilled,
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
from kvfabric.engines.builtin.runner import Runner
from kvfabric.engines.builtin.sequence import Sequence
from kvfabric.handoff.borrower import Borrower
from kvfabric.handoff.lender import Lender
from kvfabric.handoff.pull import Wanted
from kvfabric.kv.keys import Key, Scope, prompt_key
from kvfabric.kv.pool import BlockCounts
from kvfabric.transports import Endpoint
from kvfabric.worker.member import Member, Send
from kvfabric.worker.options import WorkerOptions

log = logging.getLogger(__name__)


class BuiltinService:
    """The prefiller computes all but the prompt's last token, which gives the decoder logits."""

    def __init__(
        self, name: str, role: Role, options: WorkerOptions, runner: Runner, endpoint: Endpoint
    ) -> None:
        incarnation = secrets.token_hex(8)
        region = endpoint.register(runner.memory)
        self.engine = Engine(runner)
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
            revision=runner.revision,
            dtype=runner.layout.dtype,
            context=runner.context,
            vocabulary=runner.vocabulary,
            handoff_address=self._lender.address,
        )

    async def run(self) -> None:
        await run_together(self.engine.run(), self._lender.run(), self._borrower.run())

    def blocks(self) -> BlockCounts:
        return self.engine.pool.counts()

    def _root(self, prompt: Prompt) -> Key:
        runner = self.engine.runner
        return Scope(
            model=runner.name, revision=runner.revision, dtype=runner.layout.dtype, salt=prompt.salt
        ).root()

    def _check(self, tokens: list[int], longest: int) -> None:
        profile = self.profile
        if not tokens or longest > profile.context or max(tokens) >= profile.vocabulary:
            raise UsageError("the prompt is empty, too long, or has tokens that the model lacks")

    async def prefill(self, job: Prefill, send: Send) -> None:
        tokens = job.prompt.tokens[:-1]
        lease_ended = asyncio.Event()
        lease = self._lender.leases.expect(job.ticket.id, lease_ended.set)
        sequence = Sequence(tokens, self._root(job.prompt), len(tokens), on_ready=lease.announce)
        held = contextlib.ExitStack()

        async def compute() -> None:
            self._check(tokens, len(tokens))
            await self.engine.admit(sequence)
            assert sequence.blocks
            lent = held.enter_context(sequence.blocks.share())
            lease.announce(Ready(sequence.computed))
            key = prompt_key(sequence.root, tokens)
            lease.offer(key, len(tokens), [list(lent.ids)], sequence.computed)
            await self.engine.complete(sequence)
            send(Prefilled(job.job))
            await lease_ended.wait()

        with held:
            try:
                await run_together(compute(), lease_ended.wait())
            finally:
                lease.revoke("its prefill was cancelled or failed")
                self.engine.drop(sequence)

    async def decode(self, job: Decode, send: Send) -> None:
        prompt = job.prompt.tokens
        self._check(prompt + job.generated, len(prompt) + job.sampling.max_tokens)
        sequence = Sequence(
            prompt + job.generated, self._root(job.prompt), len(prompt), job.sampling
        )
        receipt = Receipt(decode=self.profile.id)
        try:
            cached = await self._load(sequence, job.ticket, receipt) if job.ticket else None
            if cached is None:
                await self.engine.admit(sequence)
                cached = min(sequence.computed, len(prompt))
            sequence.on_token = _Reporter(job, sequence, receipt, cached, send)
            await self.engine.complete(sequence)
        finally:
            self.engine.drop(sequence)

    async def _load(self, sequence: Sequence, ticket: Ticket, receipt: Receipt) -> int | None:
        """Returns the tokens that the prefiller had cached, or None if we must recompute."""
        stop = sequence.prompt_length - 1

        async def reserve() -> list[Wanted]:
            await self.engine.admit(sequence)
            assert sequence.blocks
            return [Wanted(sequence.blocks.ids, range(min(sequence.computed, stop), stop))]

        key = prompt_key(sequence.root, sequence.tokens[:stop])
        try:
            offer = await self._borrower.receive(ticket, key, reserve, receipt)
        except HandoffError as error:
            log.warning("%s: recomputing, because %s", ticket.id, error)
            receipt.fallbacks.append(f"recomputed, because {error}")
            return None
        receipt.transferred_tokens = max(stop - sequence.computed, 0)
        sequence.mark_computed(max(stop, sequence.computed))
        return offer.cached_tokens if receipt.transferred_tokens else stop


class _Reporter:
    def __init__(
        self, job: Decode, sequence: Sequence, receipt: Receipt, cached: int, send: Send
    ) -> None:
        self._job, self._sequence, self._receipt = job, sequence, receipt
        self._cached, self._send = cached, send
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
            Output(
                self._job.job,
                index,
                token,
                sequence.finish,
                receipt if changed else None,
                self._cached,
            )
        )


def serve(name: str, role: Role, router: str, options: WorkerOptions, slot: int) -> None:
    async def main(runner: Runner, endpoint: Endpoint) -> None:
        service = BuiltinService(name, role, options, runner, endpoint)
        log.info("serving %d tokens of context; joining the router at %s", runner.context, router)
        await run_together(Member(router, service).run(), service.run(), stop_signal())

    with Endpoint(options.transport, host=options.host, require_lane=options.require_lane) as ours:
        log.info("loading %s", options.model)
        asyncio.run(main(Runner(options, pick_device(options.device, slot)), ours))
