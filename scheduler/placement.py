"""What a placement policy sees and answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

UNMEASURED_RATE = 10_000.0


@dataclass(slots=True, kw_only=True)
class Worker:
    """Read-only to policies. Its load includes the placements that it has not yet reported."""

    id: str
    role: str
    context: int = 1 << 31
    block_tokens: int = 16
    token_bytes: int = 0
    lends: bool = False
    """Whether peers can fetch the prefixes that it holds."""

    queued_tokens: int = 0
    """Prompt tokens that it still has to compute."""
    decoding: int = 0
    free_tokens: int = 1 << 62
    inbound_bytes: int = 0
    prefill_rate: float = UNMEASURED_RATE
    """Tokens a second, as are the `tier_rates` of its loads."""
    tier_rates: Mapping[str, float] = field(default_factory=dict)
    links: dict[str, float] = field(default_factory=dict)
    """Bytes a second, by the worker that it read from. A link not lately used is missing."""


class Peer(NamedTuple):
    id: str
    tokens: int


@dataclass(slots=True)
class Request:
    prompt_tokens: int
    max_tokens: int
    pooled: Mapping[str, int] = field(default_factory=dict)
    """By worker: the prefix that its pool holds, or will by this request's turn."""
    stored: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By worker and lower tier: the prefix held there."""
    peer: Peer | None = None
    """The worker with the longest prefix to lend."""
    may_skip_handoff: bool = False
    usual_rate: float = UNMEASURED_RATE
    """The mean of the measured prefill rates. A decoder seldom has one of its own."""
    untried_link: float = float("inf")
    """Bytes a second to expect of a link without a measurement. It is high, so that it gets one."""


class Placement(NamedTuple):
    prefill: str | None
    """None if the decoder is to compute the prompt itself."""
    decode: str
    fetch: bool = False
    """Whether whoever computes the prompt first fetches the prefix of the request's `peer`."""


class Policy(Protocol):
    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        """Both lists are sorted by id. There is at least one decoder, and may be no prefiller."""
