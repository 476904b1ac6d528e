"""A prompt as the router's history knows it: two numbers for each block, and no text."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from kvfabric.control.messages import Prompt
from kvfabric.router import _history


class Trail(NamedTuple):
    """Names each prefix of a prompt that ends with a whole block, within this process."""

    prompt: Prompt
    block_tokens: int
    hints: "array[int]"
    """These are placement's hints, which depend on the tenant and the salt."""
    variant: int
    """This stands for whatever else changes the KV and is not in the hints, such as an image."""
    digests: "array[int]"
    """These depend on the tenant and the variant, but not on the salt."""
    salt: int


def trail_of(
    prompt: Prompt, packed: bytes, hints: Sequence[int], block_tokens: int, variant: str = ""
) -> Trail:
    """Make a prompt's trail from its packed tokens and its hints."""
    seed = hash(("digests", prompt.tenant, variant))
    digests = array("q", _history.digests(packed, block_tokens, len(hints), seed))
    return Trail(prompt, block_tokens, array("q", hints), hash(variant), digests, hash(prompt.salt))
