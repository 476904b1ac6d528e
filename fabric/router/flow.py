"""One request's way through the cluster: placement, tickets, and another try if a decoder fails."""

import contextlib
import logging
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import msgspec

from kvfabric.control.messages import Decode, Failed, Prefill, Prompt, Receipt, Sampling, Ticket
from kvfabric.router.cluster import Cluster, Job, Worker
from kvfabric.router.errors import ApiError
from kvfabric.scheduler.placement import Policy, Request

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3


@dataclass
class Generation:
    """What is asked for, and what has come so far."""

    id: str
    prompt: Prompt
    sampling: Sampling
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None
    cached_tokens: int = 0
    decoder_receipt: Receipt = field(default_factory=Receipt)
    retries: int = 0
    fallbacks: list[str] = field(default_factory=list)

    def note_fallback(self, text: str) -> None:
        log.warning("%s: %s", self.id, text)
        self.fallbacks.append(text)

    def receipt(self) -> Receipt:
        theirs = self.decoder_receipt
        return msgspec.structs.replace(
            theirs,
            transfer_ms=round(theirs.transfer_ms, 3),
            retries=theirs.retries + self.retries,
            fallbacks=self.fallbacks + theirs.fallbacks,
        )


class Flow:
    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self._cluster = cluster
        self._policy = policy

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        """Yields each token once. Closing it frees the workers' blocks."""
        failed: list[Worker] = []
        while True:
            prefiller, decoder = self._place(generation, failed)
            with contextlib.ExitStack() as jobs:
                job = self._start(generation, prefiller, decoder, jobs)
                while not isinstance(event := await job.events.get(), Failed):
                    if event.index != len(generation.tokens):
                        event = Failed(event.job, "a token was lost on the way")
                        break
                    generation.tokens.append(event.token)
                    generation.finish = event.finish
                    generation.cached_tokens = event.cached_tokens
                    generation.decoder_receipt = event.receipt or generation.decoder_receipt
                    yield event.token
                    if event.finish:
                        return
            failed.append(decoder)
            generation.retries += 1
            generation.note_fallback(f"{decoder.profile.id} failed: {event.reason}")

    def _place(self, generation: Generation, failed: list[Worker]) -> tuple[Worker | None, Worker]:
        request = Request(len(generation.prompt.tokens), generation.sampling.max_tokens)

        def able(tokens: int, *roles: str) -> dict[str, Worker]:
            workers = self._cluster.workers(*roles)
            return {
                w.profile.id: w for w in workers if w.profile.context >= tokens and w not in failed
            }

        prefillers = able(request.prompt_tokens, "prefill")
        decoders = able(request.prompt_tokens + request.max_tokens, "decode", "both")
        if not decoders or len(failed) == MAX_ATTEMPTS:
            causes = "".join(f" {fallback}." for fallback in generation.fallbacks)
            raise ApiError(503, f"No decode worker can take the request.{causes}")
        placement = self._policy.place(
            request,
            [worker.candidate() for worker in prefillers.values()],
            [worker.candidate() for worker in decoders.values()],
        )
        decoder = decoders[placement.decode]
        if not prefillers and decoder.profile.role == "decode":
            generation.note_fallback("recomputed, because no prefill worker can take the prompt")
        # The decoder always runs the last token, so a prompt of one has nothing to hand over.
        if placement.prefill is None or request.prompt_tokens == 1:
            return None, decoder
        return prefillers[placement.prefill], decoder

    def _start(
        self,
        generation: Generation,
        prefiller: Worker | None,
        decoder: Worker,
        jobs: contextlib.ExitStack,
    ) -> Job:
        name, ticket = f"{generation.id}/{generation.retries}", None
        if prefiller:
            lender = prefiller.profile
            ticket = Ticket(name, lender.id, lender.incarnation, lender.handoff_address)
            prefill = Prefill(name, ticket, generation.prompt)
            jobs.enter_context(self._cluster.assign(prefiller, prefill))
        decode = Decode(name, ticket, generation.prompt, generation.sampling, generation.tokens)
        return jobs.enter_context(self._cluster.assign(decoder, decode))
