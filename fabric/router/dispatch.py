"""Asking the scheduler which workers run an attempt."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from kvfabric.base.errors import describe
from kvfabric.control.messages import Adapter, Prompt
from kvfabric.kv.keys import block_keys, hint_of
from kvfabric.router.errors import ApiError, no_decoder
from kvfabric.router.generation import Generation
from kvfabric.router.history import History
from kvfabric.router.membership import Cluster, Member
from kvfabric.router.past_requests import PastRequests
from kvfabric.router.schema import Json
from kvfabric.router.trail import Trail, trail_of
from kvfabric.scheduler.scheduler import Decision, Hints, NoDecoder, Overloaded

log = logging.getLogger(__name__)

SHOWN_DECISIONS = 200
_MAX_TOKENS_HASHED_ON_LOOP = 2048


class Assignment(NamedTuple):
    """The workers that the scheduler chose for one attempt."""

    decision: Decision
    prefiller: Member | None
    """If there is none, the decoder computes the prompt."""
    decoder: Member
    peer: Member | None
    """A worker that has a prefix of the prompt which is worth fetching."""


class Dispatcher:
    """Books attempts with the scheduler, and turns its decisions into assignments."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._scheduler = cluster.scheduler
        self.recent_decisions: deque[Json] = deque(maxlen=SHOWN_DECISIONS)
        self.history = History()
        self.past_requests = PastRequests()

    async def hash_prefixes(self, prompt: Prompt, variant: str = "") -> tuple[Hints, Trail]:
        """Hash the prompt's prefixes, so that the scheduler and the history can look them up."""
        info = self._cluster.common_info
        if info is None:
            return Hints(), trail_of(prompt, [], block_tokens=1)
        root = prompt.scope(info.scope).root()
        block_sizes = self._scheduler.block_sizes or {info.block_tokens}

        def hints_at(size: int) -> list[int]:
            keys = block_keys(root, prompt.tokens, size, info.scope.lookahead)
            return [hint_of(key) for key in keys]

        def all_hints() -> tuple[Hints, Trail]:
            by_block_size = {size: hints_at(size) for size in block_sizes}
            hints = Hints(by_block_size, hints_at(info.chunk_tokens), info.chunk_tokens)
            largest = max(block_sizes)
            return hints, trail_of(prompt, by_block_size[largest], largest, variant)

        if len(prompt.tokens) <= _MAX_TOKENS_HASHED_ON_LOOP:
            return all_hints()
        return await asyncio.to_thread(all_hints)

    @contextlib.contextmanager
    def place(self, generation: Generation, hints: Hints) -> Iterator[Assignment]:
        """Book the next attempt until the `with` block ends. Raises ApiError if none can run."""
        decision = self._decide(generation, hints)
        try:
            self.recent_decisions.append(_describe(decision))
            if self._lacks_prefiller(decision):
                generation.record_fallback(
                    "recomputed, because no prefill worker can take the prompt"
                )
            if decision.decoder.role == "prefill":
                generation.record_fallback("a prefill worker answered, because no decoder is well")
            worker = self._cluster.worker
            yield Assignment(
                decision,
                prefiller=worker(decision.prefiller.id) if decision.prefiller else None,
                decoder=worker(decision.decoder.id),
                peer=worker(decision.peer.id) if decision.peer else None,
            )
        finally:
            self._scheduler.finish(decision)

    def end_prefill(self, assignment: Assignment) -> None:
        """Take the prefill and the transfer off the books, as the decoder has the prompt's KV."""
        self._scheduler.prefilled(assignment.decision)

    def _decide(self, generation: Generation, hints: Hints) -> Decision:
        is_unrestricted = generation.allowed_workers is None
        try:
            return self._scheduler.place(
                f"{generation.id}/{generation.retries}",
                len(generation.prompt.tokens),
                generation.max_tokens,
                hints,
                avoid=self._excluded_workers(generation),
                # A request that was accepted once is not turned away for load later.
                may_refuse=is_unrestricted and generation.retries == 0,
                may_skip=is_unrestricted,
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
        if not generation.can_hand_off and not self._cluster.prefillers_stand_in:
            excluded |= {worker.info.id for worker in self._cluster.prefillers()}
        if generation.prompt.adapter is not None:
            excluded |= self._lacking(generation.prompt.adapter, excluded)
        return excluded

    def _lacking(self, adapter: Adapter, excluded: set[str]) -> set[str]:
        """Return the workers without that adapter. If no decoder has it, any may load or refuse."""
        workers = self._cluster.workers()
        lacking = {w.info.id for w in workers if w.adapters.get(adapter.name) != adapter.content}
        decoders = {worker.info.id for worker in self._cluster.decoders()}
        return lacking if decoders - excluded - lacking else set()

    def _failed_decoders(self, generation: Generation) -> set[str]:
        decoders = [worker.info for worker in self._cluster.decoders()]
        failed = generation.failed_decoders
        if all(info.incarnation in failed for info in decoders):
            # One that failed earlier may have recovered, and is better than none.
            failed = failed[-1:]
        return {info.id for info in decoders if info.incarnation in failed}

    def _lacks_prefiller(self, decision: Decision) -> bool:
        """Tell whether a decode-only worker computes the prompt out of need, not by choice."""
        if decision.prefiller is not None or decision.decoder.role != "decode":
            return False
        prompt_tokens = decision.request.prompt_tokens
        return all(worker.info.context < prompt_tokens for worker in self._cluster.prefillers())


def _describe(decision: Decision) -> Json:
    """Return the decision as `/decisions` shows it."""
    terms = decision.estimate._asdict()
    cached_tokens = terms.pop("cached_tokens")
    return {
        "request": decision.job,
        "prompt_tokens": decision.request.prompt_tokens,
        "cached_tokens": cached_tokens,
        "prefill": decision.prefiller.id if decision.prefiller else None,
        "decode": decision.decoder.id,
        "fetch_from": decision.peer.id if decision.peer else None,
        "ttft_s": decision.estimate.ttft,
        "terms_s": terms,
    }
