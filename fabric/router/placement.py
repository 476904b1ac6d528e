"""Choosing the workers of an attempt: a revision of the weights, and then its scheduler's pick."""

import contextlib
import logging
import math
import random
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kvfabric.base.errors import describe
from kvfabric.control.records import FallbackCause, Ticket
from kvfabric.control.routing import Adapter, Prompt
from kvfabric.router.errors import ApiError, no_decoder
from kvfabric.router.generation import Generation
from kvfabric.router.misses.ledger import Ledger
from kvfabric.router.workers.cluster import Cluster, Revision
from kvfabric.router.workers.members import Member
from kvfabric.scheduler.scheduler import Decision, Hints, NoDecoder, Overloaded

log = logging.getLogger(__name__)

_BUSIER = 2
"""A request follows its prefix to decoders that are at most this many times as busy."""
_WITHOUT_PREFILLER = 4
"""Decoders that must compute their own prompts count as this many times as busy."""


class Assignment(NamedTuple):
    """The workers that the scheduler chose for one attempt."""

    revision: Revision
    decision: Decision
    prefiller: Member | None
    """If there is none, the decoder computes the prompt."""
    decoder: Member
    peer: Member | None
    """A worker that has a prefix of the prompt which is worth fetching."""

    def lend(self, job_id: str, prefix: Prompt, cleanup: contextlib.ExitStack) -> Ticket:
        """Return the ticket for the peer's prefix, which is on offer until `cleanup` closes."""
        assert self.peer is not None
        tier, spare_from = self.decision.request.peer_tier, self.decision.spare_from
        return self.peer.lend(f"{job_id}/prefix", prefix, tier, cleanup, spare_from)


class Dispatcher:
    """Books attempts with the scheduler, and turns its decisions into assignments."""

    def __init__(self, cluster: Cluster, ledger: Ledger) -> None:
        self._cluster = cluster
        self.model = cluster.model
        self.ledger = ledger

    @contextlib.contextmanager
    def place(self, generation: Generation) -> Iterator[Assignment]:
        """Book the next attempt until the `with` block ends. Raises ApiError if none can run."""
        excluded = self._excluded_workers(generation)
        revision = self._revision_for(generation, excluded)
        decision = self._decide(revision, generation, excluded)
        try:
            self.ledger.note_decision(decision)
            generation.record_placement(revision.scope, revision.scheduler.usual_rate)
            if self._lacks_prefiller(revision, decision):
                text = "recomputed, because no prefill worker can take the prompt"
                generation.record_fallback(FallbackCause.NO_PREFILLER, text)
            if decision.decoder.role == "prefill":
                text = "a prefill worker answered, because no decoder is well"
                generation.record_fallback(FallbackCause.NO_DECODER, text)
            worker = self._cluster.worker
            yield Assignment(
                revision,
                decision,
                prefiller=worker(decision.prefiller.id) if decision.prefiller else None,
                decoder=worker(decision.decoder.id),
                peer=worker(decision.peer.id) if decision.peer else None,
            )
        finally:
            revision.scheduler.finish(decision)

    def _revision_for(self, generation: Generation, excluded: set[str]) -> Revision:
        revisions = list(self._cluster.revisions.values())
        if generation.has_begun:  # Other weights would go on with another answer.
            revisions = [each for each in revisions if each.scope == generation.scope]
        if not revisions:
            raise no_decoder(generation.fallbacks)
        if len(revisions) == 1:
            return revisions[0]
        return choose_revision(revisions, generation, excluded) or revisions[0]

    def _decide(self, revision: Revision, generation: Generation, excluded: set[str]) -> Decision:
        is_unrestricted = generation.allowed_workers is None
        hints = generation.prefixes.hints(revision)
        generation.block_hints = hints.blocks
        try:
            return revision.scheduler.place(
                f"{generation.id}/{generation.retries}",
                generation.prompt_tokens,
                generation.max_tokens,
                _before_last_token(hints, generation.prompt_tokens),
                avoid=excluded,
                # A request that was accepted once is not turned away for load later.
                may_refuse=is_unrestricted and generation.retries == 0,
                may_skip=is_unrestricted,
                # A peer is asked for a prefix by its tokens, which do not name media.
                may_fetch=generation.can_hand_off and not generation.prefixes.media,
                prefillers_stand_in=self._cluster.prefillers_stand_in,
            )
        except NoDecoder:
            raise no_decoder(generation.fallbacks) from None
        except Overloaded as error:
            wait = max(math.ceil(error.excess), 1)
            raise ApiError(429, f"The cluster is busy: {error}.", retry_after=wait) from None
        except Exception as error:  # the policy may be a user's own
            log.exception("the placement policy failed")
            raise ApiError(500, f"The placement policy failed: {describe(error)}") from None

    def _excluded_workers(self, generation: Generation) -> set[str]:
        excluded: set[str] = set()
        if generation.failed_decoders:
            excluded |= self._failed_decoders(generation)
        if generation.allowed_workers is not None:
            everyone = {worker.info.id for worker in self._cluster.workers()}
            excluded |= everyone - generation.allowed_workers
        if generation.required_decoder is not None:
            everyone = {worker.info.id for worker in self._cluster.workers()}
            excluded |= everyone - {generation.required_decoder}
        if not generation.can_hand_off and not self._cluster.prefillers_stand_in:
            excluded |= {worker.info.id for worker in self._cluster.prefillers()}
        if generation.prompt.adapter is not None:
            excluded |= self._lacking(generation.prompt.adapter, excluded)
        return excluded

    def _lacking(self, adapter: Adapter, excluded: set[str]) -> set[str]:
        """Return the workers without that adapter. If no decoder has it, any may load or refuse."""
        workers = self._cluster.workers()
        lacking = {worker.info.id for worker in workers if not worker.has_adapter(adapter)}
        decoders = {worker.info.id for worker in self._cluster.decoders()}
        return lacking if decoders - excluded - lacking else set()

    def _failed_decoders(self, generation: Generation) -> set[str]:
        decoders = [worker.info for worker in self._cluster.decoders()]
        failed = generation.failed_decoders
        if all(info.incarnation in failed for info in decoders):
            # One that failed earlier may have recovered, and is better than none.
            failed = failed[-1:]
        return {info.id for info in decoders if info.incarnation in failed}

    def _lacks_prefiller(self, revision: Revision, decision: Decision) -> bool:
        """Tell whether a decode-only worker computes the prompt out of need, not by choice."""
        if decision.prefiller is not None or decision.decoder.role != "decode":
            return False
        prompt_tokens = decision.request.prompt_tokens
        workers = revision.scheduler.workers.values()
        return not any(each.role == "prefill" and each.context >= prompt_tokens for each in workers)


def _before_last_token(hints: Hints, prompt_tokens: int) -> Hints:
    """Leave out a block or a chunk that ends with the prompt. An engine computes all of it."""
    most = max(prompt_tokens - 1, 0)
    blocks = {}
    for size, each in hints.blocks.items():
        blocks[size] = each if prompt_tokens % size else each[: most // size]
    return Hints(blocks, hints.chunks[: most // hints.chunk_tokens], hints.chunk_tokens)


class _RevisionChoice(NamedTuple):
    revision: Revision
    load: float
    """The number of requests that each of its decoders would have on average."""
    cached_tokens: int
    decoders: int


def choose_revision(
    revisions: Collection[Revision], generation: Generation, avoid: set[str]
) -> Revision | None:
    """Return the revision for a request's next attempt, or None if none has a decoder for it.

    The revisions share the requests by their numbers of decoders, but a conversation stays where
    most of it is cached. Decoders whose prefill workers have not joined yet only help out.
    """
    candidates = [_candidate(each, generation, avoid) for each in revisions]
    candidates = [each for each in candidates if each.decoders]
    if not candidates:
        return None
    least_load = min(each.load for each in candidates)
    candidates = [each for each in candidates if each.load <= _BUSIER * least_load]
    most_cached = max(each.cached_tokens for each in candidates)
    tolerated_loss = generation.prompt_tokens / 2
    candidates = [each for each in candidates if most_cached - each.cached_tokens <= tolerated_loss]
    return random.choices(candidates, [each.decoders for each in candidates])[0].revision


def _candidate(revision: Revision, generation: Generation, avoid: set[str]) -> _RevisionChoice:
    prompt_tokens = generation.prompt_tokens
    workers = [each for each in revision.scheduler.workers.values() if each.id not in avoid]
    needed = prompt_tokens + generation.max_tokens
    decoders = [each for each in workers if each.role != "prefill" and each.context >= needed]
    load = 1 + sum(each.decoding for each in decoders) / max(len(decoders), 1)
    hints = generation.prefixes.hints(revision)
    held = revision.scheduler.survey(prompt_tokens, generation.max_tokens, hints)
    cached_tokens = max([*held.pooled.values(), held.peer.tokens if held.peer else 0])
    if all(each.role == "decode" for each in workers):
        load *= _WITHOUT_PREFILLER
    return _RevisionChoice(revision, load, cached_tokens, len(decoders))
