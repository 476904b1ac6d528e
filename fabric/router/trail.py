"""A prompt as the router's history knows it: two numbers for each block, and no text."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfabric.control.messages import Prompt

Numbers = NDArray[np.uint64]

_SEED = np.uint64(secrets.randbits(64))
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


class Trail(NamedTuple):
    """Names each prefix of a prompt that ends with a whole block."""

    prompt: Prompt
    block_tokens: int
    hints: Numbers
    """These are placement's hints, which depend on the tenant and the salt."""
    digests: Numbers
    """These depend on the tenant, but not on the salt."""

    @property
    def salt(self) -> np.uint64:
        """A number that stands for the prompt's salt."""
        return _number_for(self.prompt.salt)


def trail_of(prompt: Prompt, hints: Sequence[int], block_tokens: int, variant: str = "") -> Trail:
    """Make a prompt's trail from its hints, with no Python for each token or block.

    `variant` names whatever else changes the KV and is not in the hints, such as an adapter.
    """
    length = len(hints) * block_tokens
    tokens = np.fromiter(prompt.tokens, np.uint64, length)
    # Each token is scrambled together with its position, so a running sum names a prefix.
    terms = (np.arange(length, dtype=np.uint64) << _HALF | tokens) ^ _SEED
    for _ in range(2):
        terms *= _ODD
        terms ^= terms >> _HALF
    sums = terms.cumsum()[block_tokens - 1 :: block_tokens]
    return Trail(
        prompt,
        block_tokens,
        hints=np.array(hints, np.int64).view(np.uint64) ^ _number_for(variant),
        digests=sums ^ _number_for((prompt.tenant, variant)),
    )


def _number_for(value: object) -> np.uint64:
    return np.uint64(hash(repr(value)) % (1 << 64))
