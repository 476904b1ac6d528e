"""What an engine and its hashing process say to each other. Each `Update` gets a `Batch`."""

import msgspec

from kvfabric.engines.vllm.identity.lora import Lora
from kvfabric.kv.keys import Scope

Blocks = dict[str, list[int | bytes]]
"""Published block hashes, by medium."""


class Hashing(msgspec.Struct, frozen=True):
    """How the engine hashes its blocks, and describes those of its main KV group."""

    algorithm: str
    none_hash: bytes
    hash_block_tokens: int
    block_tokens: int
    lookahead: int
    group: int
    kind: str
    window: int | None
    tags_hashes: bool


class Weights(msgspec.Struct, frozen=True):
    """Says which entries the engine's requests can hit now, and under which hashes."""

    scope: Scope
    tag: bytes
    loras: dict[str, Lora]
    """They are known by their content."""


class TierChange(msgspec.Struct, frozen=True):
    """What one tier has gained and lost."""

    tier: str
    labels: bytes = b""
    """An encoded list of `Label`, which the engine passes on unread."""
    removed: bytes = b""
    """Packed 64-bit hints."""


class Update(msgspec.Struct, frozen=True):
    """Brings the process up to date, and asks for the next events."""

    changes: list[TierChange]
    weights: Weights | None
    """None if they are as before."""
    clears: int
    """Counts the times that the subscribers have been told to forget all blocks."""
    joins: int
    """Counts the times that a subscriber has come who may have missed some events."""


class Batch(msgspec.Struct, frozen=True):
    """Events that are encoded as vLLM's publisher would, so the engine need not decode them."""

    events: list[msgspec.Raw]
    has_more: bool
    announced: bytes
    """The blocks that they store, as an encoded `Blocks`. The engine keeps it for a successor."""
    is_all: bool
    """True if `announced` has every block that a subscriber may know, and replaces the earlier."""
