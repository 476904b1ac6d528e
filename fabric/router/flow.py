"""The attempt loop, which gives every engine the same retries, timing and receipt."""

import contextlib
import re
from collections.abc import AsyncGenerator

import msgspec

from kvfabric.router.attempt import Attempt
from kvfabric.router.clients.protocol import AnswerChunk, EngineCall
from kvfabric.router.dispatch import Assignment, Dispatcher
from kvfabric.router.errors import AnswerDiverged, ApiError, EngineFailed, no_decoder
from kvfabric.router.generation import Generation
from kvfabric.router.misses import MissTracker
from kvfabric.router.usage import CacheUse, correct_usage, usage_of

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
                        _correct(chunk, generation, assignment)
                        yield chunk
                break
            except EngineFailed as error:
                generation.record_failure(assignment.decoder.info, str(error))
            except AnswerDiverged:
                raise _diverged(generation, assignment) from None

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
        final_chunks[-1]["kvfabric"] = msgspec.to_builtins(generation.receipt())
    for chunk in final_chunks:
        _correct(chunk, generation, assignment)
        yield chunk


def _diverged(generation: Generation, assignment: Assignment) -> ApiError:
    causes = "; ".join(generation.fallbacks)
    successor = assignment.decoder.info.id
    return ApiError(
        502,
        f"The answer was cut off: {causes}, and {successor} answered differently from its start.",
    )


def _response_id(first_chunk: AnswerChunk) -> object:
    """Return the id that the client sees in the answer. vLLM makes up its own."""
    if isinstance(first_chunk, dict):
        return first_chunk.get("message", first_chunk).get("id")
    match = _FIRST_ID.search(first_chunk)
    return match[1].decode(errors="replace") if match else None


def _correct(chunk: AnswerChunk, generation: Generation, assignment: Assignment) -> None:
    """Make the chunk's usage, if it has one, agree with the receipt."""
    usage = usage_of(chunk) if isinstance(chunk, dict) else None
    if usage is not None:
        block_tokens = assignment.decoder.info.block_tokens
        correct_usage(usage, CacheUse(generation.cached_tokens, block_tokens))
