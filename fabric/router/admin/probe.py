"""Trying each prefill-to-decode link with a small, real request, for `kvfabric doctor`."""

import asyncio
import contextlib
import secrets

import msgspec

from kvfabric.control.records import FallbackCause
from kvfabric.control.routing import WorkerInfo
from kvfabric.router import flow
from kvfabric.router.api.models import Model, Models
from kvfabric.router.api.schema import COMPLETION_PATH, Json
from kvfabric.router.engines.protocol import ApiRequest
from kvfabric.router.errors import ApiError

PROMPT_TOKENS = 33
TIMEOUT_S = 120
CONCURRENT_PROBES = 8


async def probe_links(models: Models, headers: dict[str, str]) -> list[Json]:
    """Return a receipt for each possible pair of prefiller and decoder, with whether it `works`."""
    slots = asyncio.Semaphore(CONCURRENT_PROBES)

    async def probe_in_turn(model: Model, prefiller: WorkerInfo, decoder: WorkerInfo) -> Json:
        async with slots:
            return await _probe(model, prefiller, decoder, headers)

    probes = [
        probe_in_turn(model, prefiller.info, decoder.info)
        for model in models
        for prefiller in model.cluster.prefillers()
        for decoder in model.cluster.decoders()
        if decoder.info.role != "prefill" and decoder.info.scope == prefiller.info.scope
    ]
    return await asyncio.gather(*probes)


async def _probe(
    model: Model, prefiller: WorkerInfo, decoder: WorkerInfo, headers: dict[str, str]
) -> Json:
    length = min(PROMPT_TOKENS, prefiller.context - 1, decoder.context - 1)
    # With a new salt, neither has the prompt cached.
    fields = {"prompt": [0] * length, "max_tokens": 1, "cache_salt": secrets.token_hex(8)}
    call = await model.clients.current().prepare(ApiRequest(COMPLETION_PATH, fields, headers))
    generation = call.generation
    generation.allowed_workers = frozenset((prefiller.id, decoder.id))
    chunks = flow.generate(call, model.dispatcher)
    try:
        async with asyncio.timeout(TIMEOUT_S), contextlib.aclosing(chunks):
            await anext(chunks)
    except ApiError as error:
        generation.record_fallback(FallbackCause.DECODER_FAILED, str(error))
    except TimeoutError:
        generation.record_fallback(FallbackCause.DECODER_FAILED, f"no answer came in {TIMEOUT_S} s")
    receipt = generation.receipt()
    return {
        **msgspec.to_builtins(receipt),
        "prefill": prefiller.id,
        "decode": decoder.id,
        "works": receipt.transferred_tokens > 0,
    }
