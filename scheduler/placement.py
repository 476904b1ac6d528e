"""What a placement policy sees and answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvfabric.scheduler.speeds import Speeds

UNMEASURED_RATE = 10_000.0
"""Workers are taken to prefill this many tokens a second until one has been measured."""


@dataclass(slots=True, kw_only=True)
class Worker:
    """A worker as the scheduler sees it. Policies must not change it.

    Its load includes the placements that the worker has not yet reported.
    """

    id: str
    role: str
    """This is `prefill`, `decode` or `both`."""
    context: int = 1 << 31
    """A prompt and its answer may have at most this many tokens."""
    block_tokens: int = 16
    token_bytes: int = 0
    """The KV of one token takes this many bytes."""
    lends: bool = False
    """Whether peers can fetch the prefixes that the worker holds."""

    queued_tokens: int = 0
    """The worker still has to compute this many prompt tokens."""
    decoding: int = 0
    """Counts the requests that the worker is decoding, or is about to."""
    free_tokens: int = 1 << 62
    """The worker's pool has room for this many more tokens."""
    inbound_bytes: int = 0
    """The worker still has to read this much KV from prefill workers."""
    prefill_rate: float = UNMEASURED_RATE
    """This is in tokens a second, as are the `tier_rates` at which it loads from each tier."""
    tier_rates: Mapping[str, float] = field(default_factory=dict)
    links: dict[str, float] = field(default_factory=dict)
    """The bytes a second from each worker that it has lately read from."""
    has_checkpoints: bool = False
    """A model with sliding windows or recurrent state resumes a prefix only at a checkpoint."""
    step_s: float = 0.0
    """With one more short request, a decode step takes this long. It is 0 without `--rates`."""


class Peer(NamedTuple):
    """A worker from which the first `tokens` of a prompt can be fetched."""

    id: str
    tokens: int


@dataclass(slots=True)
class Request:
    """A request to be placed, with what the cluster already holds of its prompt."""

    prompt_tokens: int
    max_tokens: int
    pooled: Mapping[str, int] = field(default_factory=dict)
    """The prompt tokens that each worker's pool holds, or will by the request's turn."""
    stored: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The prompt tokens that are held in each worker's lower tiers, by tier."""
    peer: Peer | None = None
    """The worker that can lend the longest prefix, if any can."""
    may_skip_handoff: bool = False
    """Whether the decoder may compute the prompt although there are prefill workers."""
    usual_rate: float = UNMEASURED_RATE
    """The mean of the measured prefill rates. A decoder seldom has one of its own."""
    untried_link: float = float("inf")
    """Expect this many bytes a second of an unmeasured link. It is high, so the link gets tried."""
    speeds: Speeds | None = None
    """The speeds from `--rates`, if the router has any."""
    peer_load_s: float = 0.0
    """The `peer` would need this long for its prefix itself. No reader gets it sooner."""
    peer_tier: str | None = None
    """The tier in which the `peer` has its prefix, or None if its pool has as much."""


class Placement(NamedTuple):
    """A policy's answer: the ids of the workers that prefill and decode one request."""

    prefill: str | None
    """This is None if the decoder is to compute the prompt itself."""
    decode: str
    fetch: bool = False
    """If true, the worker that computes the prompt first fetches the prefix from `Request.peer`."""


class Policy(Protocol):
    """A policy chooses the workers for each request. It runs on the router's event loop."""

    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        """Choose the workers for one request, without blocking.

        Both lists are sorted by id. There is at least one decoder, and there may be no prefiller.
        """
