"""How long an engine takes. The router, the simulator and `kvfabric plan` share this model."""

from bisect import bisect_left
from itertools import pairwise
from typing import Annotated

import msgspec
from msgspec import Meta

HANDOFF_S = 0.002
"""Unless it was measured, the messages around a transfer take this many seconds."""
STEP_TOKENS = 2048

Seconds = Annotated[float, Meta(ge=0, le=1e6)]
Positive = Annotated[int, Meta(ge=1, le=1 << 60)]


class Step(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A decode step of `batch` sequences with no context takes this many seconds."""

    batch: Positive
    seconds: Seconds


class Speeds(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The speeds of one worker. They are immutable, for any thread."""

    prefill_fixed_s: Seconds = 0.0
    """Every prefill takes this long, however short it is."""
    prefill_token_s: Annotated[float, Meta(ge=1e-12, le=1e6)]
    prefill_pair_s: Seconds = 0.0
    """Attention takes this long for each pair of a computed token and one before it."""
    decode_steps: Annotated[tuple[Step, ...], Meta(min_length=1, max_length=256)]
    """Between two batches, and past the last, a step's time is taken to be linear."""
    decode_context_s: Seconds = 0.0
    """A step takes this much longer for each token in its sequences' contexts."""
    handoff_s: Seconds = HANDOFF_S
    step_tokens: Positive = STEP_TOKENS
    """A worker that also decodes prefills this many tokens between two of its decode steps."""
    mixes_steps: bool = True
    """Whether those tokens and the decode step share one pass over the weights."""

    def __post_init__(self) -> None:
        if any(one.batch >= other.batch for one, other in pairwise(self.decode_steps)):
            raise ValueError("decode_steps must be in order of batch, with each batch once")

    def prefill_s(self, tokens: int, cached: int = 0) -> float:
        """Return the seconds to compute a prompt, of which the first `cached` tokens are there."""
        pairs = (tokens * tokens - cached * cached) / 2
        linear = self.prefill_fixed_s + (tokens - cached) * self.prefill_token_s
        return linear + pairs * self.prefill_pair_s

    def step_s(self, batch: int, context_tokens: float = 0) -> float:
        """Return the seconds of a decode step, whose sequences have that many tokens in all."""
        steps = self.decode_steps
        above = min(bisect_left(steps, batch, key=lambda step: step.batch), len(steps) - 1)
        seconds = steps[above].seconds
        if above:
            low = steps[above - 1]
            slope = max(seconds - low.seconds, 0) / (steps[above].batch - low.batch)
            seconds += slope * (batch - steps[above].batch)
        return seconds + context_tokens * self.decode_context_s
