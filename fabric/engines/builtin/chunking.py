"""How many tokens of a prompt one step of the engine prefills."""

from collections.abc import Callable

SMALLEST_CHUNK = 256
"""A CPU is busy with this many, and takes long enough over them."""
LONGEST_STEP_S = 0.4
"""Decoding waits for the step, and so does a shorter prompt."""
MOST_ATTENTION_CELLS = 1 << 28
"""A chunk's tokens times those that they attend to. Its mask, and its time, grow with this."""


def find_chunk_tokens(time_step: Callable[[int], float | None], most: int) -> int:
    """Doubles the chunk for as long as the next one should still be quick, and turns out to fit.

    `time_step` prefills that many tokens and returns the seconds, or None if memory is short.
    """
    tokens, seconds = SMALLEST_CHUNK, 0.0
    while tokens < most and 2 * seconds <= LONGEST_STEP_S:
        larger = min(2 * tokens, most)
        measured = time_step(larger)
        if measured is None or measured > LONGEST_STEP_S:
            break
        tokens, seconds = larger, measured
    return tokens


def chunk_at(position: int, chunk_tokens: int) -> int:
    """Returns the tokens to prefill from `position`: fewer, the deeper it is in a long prompt."""
    fitting = MOST_ATTENTION_CELLS // (position + chunk_tokens) // SMALLEST_CHUNK * SMALLEST_CHUNK
    return max(min(chunk_tokens, fitting), SMALLEST_CHUNK)
