"""Trying each prefill-to-decode link with a small, real request."""

import asyncio
import contextlib
import secrets
from typing import Any

import msgspec

from kvfabric.control.messages import WorkerInfo
from kvfabric.router.cluster import Cluster
from kvfabric.router.errors import ApiError
from kvfabric.router.serving import Serving

PROMPT_TOKENS = 33
TIMEOUT_S = 120
AT_ONCE = 8


async def probe_links(
    cluster: Cluster, serving: Serving, headers: dict[str, str]
) -> list[dict[str, Any]]:
    turns = asyncio.Semaphore(AT_ONCE)

    async def probe(prefill: WorkerInfo, decode: WorkerInfo) -> dict[str, Any]:
        tokens = [0] * min(PROMPT_TOKENS, prefill.context - 1, decode.context - 1)
        # With a new salt, neither has the prompt cached.
        fields = {"prompt": tokens, "max_tokens": 1, "cache_salt": secrets.token_hex(8)}
        generation, chunks = await serving.start("/v1/completions", fields, headers, None)
        generation.only = prefill.id, decode.id
        try:
            async with turns, asyncio.timeout(TIMEOUT_S), contextlib.aclosing(chunks):
                await anext(chunks)
        except (ApiError, TimeoutError) as error:
            generation.note_fallback(str(error) or f"no answer came in {TIMEOUT_S} s")
        receipt = generation.receipt()
        link = {"prefill": prefill.id, "decode": decode.id, "works": receipt.transferred_tokens > 0}
        return {**msgspec.to_builtins(receipt), **link}

    prefillers, decoders = cluster.workers("prefill"), cluster.workers("decode", "both")
    return await asyncio.gather(*(probe(p.info, d.info) for p in prefillers for d in decoders))
