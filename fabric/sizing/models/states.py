"""The kinds of state that a layer keeps for a sequence. All are immutable, for any thread."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple


class Kind(enum.StrEnum):
    """The name of a kind of state, as `kvfabric plan` prints it."""

    FULL = "full"
    WINDOWED = "windowed"
    CHUNKED = "chunked"
    LATENT = "latent"
    COMPRESSED = "compressed"
    SHARED = "shared"
    INDEXER = "indexer"
    RECURRENT = "recurrent"
    COMPRESSOR = "compressor"


@dataclass(frozen=True, kw_only=True)
class TokenState:
    """State that has a row for each token, or for each few tokens, and that attention reads."""

    kind: Kind
    kv_heads: int
    """Tensor parallelism splits these. A latent or an index has one, and a shared layer none."""
    head_values: int
    """One head of one row has this many values, keys and values together."""
    pair_flops: int
    """The score and value products of one query with one row take this many, over all heads."""
    window: int | None = None
    tokens_per_row: int = 1
    top_k: int | None = None
    """A query reads only this many rows, which an indexer picks. All rows are kept."""
    fp8_head_bytes: int | None = None
    """In fp8, a head has this size, if it holds scales or wider values as well."""

    def row_bytes(self, value_bytes: int, tp: int = 1) -> int:
        """Return the size of one row on one of `tp` GPUs, where the KV has values of that size."""
        is_fp8 = value_bytes == 1 or self.kind is Kind.INDEXER
        head_bytes = self.head_values * value_bytes
        if is_fp8 and self.fp8_head_bytes:
            head_bytes = self.fp8_head_bytes
        return math.ceil(self.kv_heads / tp) * head_bytes

    def bytes_for(self, tokens: int, value_bytes: int, tp: int = 1) -> int:
        """Return the most that a sequence of that many tokens needs on one of `tp` GPUs."""
        kept = min(tokens, self.window or tokens)
        return kept // self.tokens_per_row * self.row_bytes(value_bytes, tp)

    def flops(self, tokens: int) -> float:
        """Return the FLOPs of the score and value products, in a causal prefill."""
        if self.kind is Kind.CHUNKED and self.window:
            chunks, rest = divmod(tokens, self.window)
            return self.pair_flops * (chunks * _causal_pairs(self.window) + _causal_pairs(rest))
        reach = self.top_k * self.tokens_per_row if self.top_k else self.window
        out_of_reach = _causal_pairs(max(tokens - reach, 0)) if reach else 0
        return self.pair_flops * (_causal_pairs(tokens) - out_of_reach) / self.tokens_per_row


class Shards(NamedTuple):
    """Equal shards of a tensor, such as its heads. Each GPU holds at least one."""

    shards: int
    bytes_each: int


@dataclass(frozen=True)
class FixedState:
    """State whose size depends neither on the sequence's length nor on the KV's dtype."""

    kind: Kind
    tensors: tuple[Shards, ...]

    def bytes_for(self, tokens: int, value_bytes: int, tp: int = 1) -> int:
        """Return what a sequence needs on one of `tp` GPUs."""
        return sum(math.ceil(shards / tp) * bytes_each for shards, bytes_each in self.tensors)


State = TokenState | FixedState


@dataclass(frozen=True)
class Mixer:
    """The part of a layer that looks at other tokens: its states, and the count of its weights."""

    states: tuple[State, ...] = ()
    parameters: int = 0

    def __add__(self, other: "Mixer") -> "Mixer":
        return Mixer(self.states + other.states, self.parameters + other.parameters)


def _causal_pairs(tokens: int) -> float:
    return tokens * (tokens + 1) / 2
