"""Trying each prefill-to-decode link with a small, real request."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec

from kvfabric.control.messages import Prompt, Sampling
from kvfabric.router.cluster import Cluster, Worker
from kvfabric.router.errors import ApiError
from kvfabric.router.flow import Flow, Generation
from kvfabric.scheduler.placement import Candidate, Placement, Request

PROMPT_TOKENS = 33
TIMEOUT_S = 120
AT_ONCE = 8


class _OnlyLink:
    def __init__(self, prefill: str, decode: str) -> None:
        self._placement = Placement(prefill, decode)

    def place(
        self, request: Request, prefillers: Sequence[Candidate], decoders: Sequence[Candidate]
    ) -> Placement:
        able = {each.id for each in (*prefillers, *decoders)}
        if not able >= {self._placement.prefill, self._placement.decode}:
            raise ApiError(503, "one of the two has failed or left")
        return self._placement


async def probe_links(cluster: Cluster) -> list[dict[str, Any]]:
    turns = asyncio.Semaphore(AT_ONCE)

    async def probe(prefiller: Worker, decoder: Worker) -> dict[str, Any]:
        prefill, decode = prefiller.profile, decoder.profile
        tokens = [0] * min(PROMPT_TOKENS, prefill.context, decode.context - 1)
        salt = secrets.token_hex(8)  # so that neither has the prompt cached
        generation = Generation(f"probe-{salt}", Prompt(tokens, salt), Sampling(1))
        try:
            async with turns, asyncio.timeout(TIMEOUT_S):
                async for _ in Flow(cluster, _OnlyLink(prefill.id, decode.id)).generate(generation):
                    pass
        except (ApiError, TimeoutError) as error:
            generation.note_fallback(str(error) or f"no answer came in {TIMEOUT_S} s")
        receipt = generation.receipt()
        link = {"prefill": prefill.id, "decode": decode.id, "works": receipt.transferred_tokens > 0}
        return {**msgspec.to_builtins(receipt), **link}

    decoders = cluster.workers("decode", "both")
    return await asyncio.gather(
        *(probe(p, d) for p in cluster.workers("prefill") for d in decoders)
    )
