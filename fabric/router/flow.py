"""The attempt loop, which gives every engine the same retries, timing and receipt."""

import contextlib
import re
from collections.abc import AsyncGenerator, Sequence

import msgspec

from kvfabric.router.api.usage import CacheUse, correct_usage, output_tokens_of, usage_of
from kvfabric.router.engines.protocol import AnswerChunk, Attempt, EngineCall
from kvfabric.router.errors import AnswerDiverged, ApiError, EngineFailed, no_decoder
from kvfabric.router.generation import Generation
from kvfabric.router.misses.tracker import MissTracker
from kvfabric.router.placement import Assignment, Dispatcher

MAX_ATTEMPTS = 5
_FIRST_ID = re.compile(rb'"id":\s*"([^"]+)"')


async def generate(
    call: EngineCall, dispatcher: Dispatcher
) -> AsyncGenerator[list[AnswerChunk], None]:
    """Yield the chunks of a streamed answer as they are ready, or an unstreamed one as one chunk.

    When a decoder fails, the request moves to another. When it cannot, this raises ApiError.
    Closing the generator cancels the workers' jobs, which frees their blocks.
    """
    generation = call.generation
    misses: MissTracker | None = None
    tracked_scope = None
    while True:
        with dispatcher.place(generation) as assignment:
            if misses is None or assignment.revision.scope != tracked_scope:
                tracked_scope = assignment.revision.scope
                misses = MissTracker(generation, assignment.revision, dispatcher)
            attempt = Attempt(generation, assignment, misses)
            try:
                async with contextlib.aclosing(call.run(attempt)) as batches:
                    async for chunks in batches:
                        if not generation.has_begun:
                            dispatcher.ledger.add_alias(misses.record, _response_id(chunks[0]))
                            generation.has_begun = True
                        _correct(chunks, generation, assignment)
                        yield chunks
                break
            except EngineFailed as error:
                generation.record_failure(assignment.decoder.info, str(error))
            except AnswerDiverged:
                raise _diverged(generation, assignment) from None

        if not call.can_resume:
            if generation.has_begun:
                raise ApiError(502, f"The answer was cut off: {generation.fallbacks[-1]}.")
            generation.ttft = None  # the answer starts over, with a new first token
        if generation.retries >= MAX_ATTEMPTS:
            raise no_decoder(generation.fallbacks)

    generation.was_served = True
    final_chunks = call.final_chunks()
    if final_chunks:
        if not generation.has_begun:
            dispatcher.ledger.add_alias(misses.record, _response_id(final_chunks[0]))
        final_chunks[-1]["kvfabric"] = msgspec.to_builtins(generation.receipt())
        _correct(final_chunks, generation, assignment)
        yield list(final_chunks)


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
        return (first_chunk.get("message") or first_chunk.get("response") or first_chunk).get("id")
    match = _FIRST_ID.search(first_chunk)
    return match[1].decode(errors="replace") if match else None


def _correct(chunks: Sequence[AnswerChunk], generation: Generation, assignment: Assignment) -> None:
    """Make the usage of the chunks that have one agree with the receipt."""
    for chunk in chunks:
        usage = usage_of(chunk) if isinstance(chunk, dict) else None
        if usage is not None:
            generation.input_tokens = usage.get("prompt_tokens", 0)
            generation.output_tokens = output_tokens_of(usage) or 0
            block_tokens = assignment.decoder.info.block_tokens
            retained_s = generation.retention.seconds if generation.retention else 0
            correct_usage(usage, CacheUse(generation.cached_tokens, block_tokens, retained_s))
