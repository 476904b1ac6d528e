"""Asking the scheduler where a request runs, and keeping its recent answers to show."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.errors import describe
from kvfabric.control.messages import Prompt
from kvfabric.kv.keys import block_keys, hint_of
from kvfabric.router.cluster import Cluster, Worker
from kvfabric.router.errors import ApiError
from kvfabric.router.generation import Generation
from kvfabric.scheduler.scheduler import Decision, Hints, NoDecoder, Overloaded

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
SHOWN_DECISIONS = 200
_HASHED_IN_LINE = 2048


class Route(NamedTuple):
    decision: Decision
    prefiller: Worker | None
    decoder: Worker
    peer: Worker | None


class Placer:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._scheduler = cluster, cluster.scheduler
        self.recent: deque[dict[str, Any]] = deque(maxlen=SHOWN_DECISIONS)

    async def hints(self, prompt: Prompt) -> Hints:
        if not (info := self._cluster.any_info):
            return Hints()
        root, sizes = prompt.scope(info.scope).root(), self._scheduler.block_sizes

        chunk = info.chunk_tokens

        def chain(size: int) -> list[int]:
            return [hint_of(key) for key in block_keys(root, prompt.tokens, size)]

        def derive() -> Hints:
            return Hints({size: chain(size) for size in sizes}, chain(chunk), chunk)

        short = len(prompt.tokens) <= _HASHED_IN_LINE
        return derive() if short else await asyncio.to_thread(derive)

    @contextlib.contextmanager
    def route(self, generation: Generation, hints: Hints) -> Iterator[Route]:
        """Books the generation's next attempt. Only a first one is turned away for load."""
        try:
            if generation.retries >= MAX_ATTEMPTS:
                raise NoDecoder
            decision = self._scheduler.place(
                f"{generation.id}/{generation.retries}",
                len(generation.prompt.tokens),
                generation.sampling.max_tokens,
                hints,
                avoid=self._avoided(generation),
                may_refuse=not (generation.retries or generation.only),
                may_skip=not generation.only,
            )
        except NoDecoder:
            causes = "".join(f" {fallback}." for fallback in generation.fallbacks)
            raise ApiError(503, f"No decode worker can take the request.{causes}") from None
        except Overloaded as error:
            wait = max(math.ceil(error.excess), 1)
            raise ApiError(429, f"The cluster is busy: {error}.", retry_after=wait) from None
        except Exception as error:
            log.exception("the placement policy failed")
            raise ApiError(500, f"The placement policy failed: {describe(error)}") from None
        try:
            self.recent.append(_shown(decision))
            yield self._route(decision, generation)
        finally:
            self._scheduler.finish(decision)

    def _avoided(self, generation: Generation) -> set[str]:
        if not (generation.failed or generation.only or generation.alone):
            return set()
        # One that failed it earlier may have recovered, and is better than none.
        decoders = {w.info.incarnation for w in self._cluster.workers("decode", "both")}
        failed = generation.failed if decoders - set(generation.failed) else generation.failed[-1:]
        return {
            info.id
            for info in (worker.info for worker in self._cluster.workers())
            if info.incarnation in failed
            or (generation.only and info.id not in generation.only)
            or (generation.alone and info.role == "prefill")
        }

    def _route(self, decision: Decision, generation: Generation) -> Route:
        prefiller, peer = (
            self._cluster.named(each.id) if each else None
            for each in (decision.prefiller, decision.peer)
        )
        if not prefiller and decision.decoder.role == "decode":
            contexts = (worker.info.context for worker in self._cluster.workers("prefill"))
            if max(contexts, default=-1) < decision.request.prompt_tokens:
                generation.note_fallback(
                    "recomputed, because no prefill worker can take the prompt"
                )
        return Route(decision, prefiller, self._cluster.named(decision.decoder.id), peer)

    def arrived(self, route: Route) -> None:
        """The decoder has the prompt's KV."""
        self._scheduler.prefilled(route.decision)


def _shown(decision: Decision) -> dict[str, Any]:
    terms = decision.estimate._asdict()
    return {
        "request": decision.job,
        "prompt_tokens": decision.request.prompt_tokens,
        "cached_tokens": terms.pop("cached_tokens"),
        "prefill": decision.prefiller.id if decision.prefiller else None,
        "decode": decision.decoder.id,
        "fetch_from": decision.peer.id if decision.peer else None,
        "ttft_s": decision.estimate.ttft,
        "terms_s": msgspec.to_builtins(terms),
    }
