"""The attempt loop, which gives every engine the same retries, timing and receipt."""

import contextlib
import re
from collections.abc import AsyncGenerator

import msgspec

from kvfabric.router.attempt import Attempt
from kvfabric.router.clients.protocol import AnswerChunk, EngineCall
from kvfabric.router.dispatch import Dispatcher
from kvfabric.router.errors import ApiError, EngineFailed, no_decoder
from kvfabric.router.generation import Generation
from kvfabric.router.misses import MissTracker
from kvfabric.router.schema import Json

MAX_ATTEMPTS = 5
_FIRST_ID = re.compile(rb'"id":\s*"([^"]+)"')


async def generate(call: EngineCall, dispatcher: Dispatcher) -> AsyncGenerator[AnswerChunk, None]:
    """Yield the chunks of a streamed answer, or an unstreamed answer as one chunk.

    When a decoder fails, the request moves to another. When it cannot, this raises ApiError.
    Closing the generator cancels the workers' jobs, which frees their blocks.
    """
    generation = call.generation
    hints, trail = await dispatcher.hash_prefixes(generation.prompt, generation.variant)
    misses = MissTracker(generation, trail, dispatcher.history, dispatcher.past_requests)
    client_has_chunks = False
    while True:
        with dispatcher.place(generation, hints) as assignment:
            attempt = Attempt(generation, assignment, dispatcher, misses)
            try:
                async with contextlib.aclosing(call.run(attempt)) as chunks:
                    async for chunk in chunks:
                        if not client_has_chunks:
                            misses.record.add_alias(_response_id(chunk))
                        client_has_chunks = True
                        yield chunk
                break
            except EngineFailed as error:
                generation.record_failure(assignment.decoder.info, str(error))

        if not call.can_resume:
            if client_has_chunks:
                raise ApiError(502, f"The answer was cut off: {generation.fallbacks[-1]}.")
            generation.ttft = None  # the answer starts over, with a new first token
        if generation.retries >= MAX_ATTEMPTS:
            raise no_decoder(generation.fallbacks)

    generation.was_served = True
    final_chunks = call.final_chunks()
    if final_chunks:
        if not client_has_chunks:
            misses.record.add_alias(_response_id(final_chunks[0]))
        _add_receipt(final_chunks[-1], generation)
    for chunk in final_chunks:
        yield chunk


def _response_id(first_chunk: AnswerChunk) -> object:
    """Return the id that the client sees in the answer. vLLM makes up its own."""
    if isinstance(first_chunk, dict):
        return first_chunk.get("id")
    match = _FIRST_ID.search(first_chunk)
    return match[1].decode(errors="replace") if match else None


def _add_receipt(chunk: Json, generation: Generation) -> None:
    chunk["kvfabric"] = msgspec.to_builtins(generation.receipt())
    usage = chunk.get("usage")
    if isinstance(usage, dict) and "prompt_tokens" in usage:
        # This replaces the engine's own figure, which counts handed-over tokens as cached.
        details = usage.get("prompt_tokens_details") or {}
        usage["prompt_tokens_details"] = details | {"cached_tokens": generation.cached_tokens}
