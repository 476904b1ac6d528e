"""What the protocols share: the bases of their messages, a ticket, and a receipt."""

import enum
import hashlib
from typing import Annotated, Self

import msgspec

from kvfabric.base.errors import UsageError

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class Record(msgspec.Struct, frozen=True):
    """The base of the immutable values that messages are made of."""


class Tagged(Record, frozen=True, tag=True):
    """A whole message: a map whose `type` is the class's name."""


class Ticket(Record, frozen=True, omit_defaults=True):
    """Names one attempt at one handoff, from one life of one worker."""

    id: str
    producer: str
    incarnation: str
    address: str
    terms: bytes = b""
    """The encrypted `Terms`, if the offer was complete when the ticket was issued. They
    list the blocks only if those had all been written, and the lease is then `stated_lease`."""
    is_of_a_cache: bool = False
    """If this is set, it names no offer, but the producer's tiers. Any reader may search those."""

    @property
    def stated_lease(self) -> str:
        """Names a lease by its terms, so that no other terms can be confirmed under it."""
        return hashlib.blake2s(msgspec.msgpack.encode((self.incarnation, self.terms))).hexdigest()

    def encode(self) -> bytes:
        """Return the ticket as `KVAgent` takes it."""
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, ticket: bytes) -> Self:
        """Parse a ticket that a user has passed on. Raise UsageError if it is none."""
        try:
            return msgspec.msgpack.decode(ticket, type=cls)
        except (msgspec.DecodeError, TypeError, RecursionError, UnicodeError) as error:
            raise UsageError(f"that is not an offer's ticket: {error}") from None


class FallbackCause(enum.StrEnum):
    """Why a request took a slower path. The metrics count fallbacks by these."""

    DECODER_FAILED = "decoder_failed"
    NO_DECODER = "no_decoder"
    NO_PREFILLER = "no_prefiller"
    NOT_HANDED_OVER = "not_handed_over"
    NO_RECEIPT = "no_receipt"
    HANDOFF_FAILED = "handoff_failed"
    PEER_FAILED = "peer_failed"
    TIER_FAILED = "tier_failed"
    PREEMPTED = "preempted"
    SLOWER_LANE = "slower_lane"
    UNKNOWN = "unknown"
    """A worker of another release has named no cause, or one that this release does not know."""

    @classmethod
    def _missing_(cls, value: object) -> "FallbackCause":
        return cls.UNKNOWN


class Receipt(msgspec.Struct):
    """Records how a request's KV reached its decoder. Clients see it as `kvfabric`."""

    prefill: str | None = None
    decode: str | None = None
    transport: str | None = None
    lane: str | None = None
    bytes: int = 0
    transferred_tokens: int = 0
    recomputed_tokens: int = 0
    transfer_ms: float = 0.0
    retries: int = 0
    fallbacks: list[str] = []
    hits: dict[str, int] = {}
    """Counts the cached tokens by where they were found: `pool`, a tier, or `peer`."""
    timeline_ms: dict[str, float] = {}
    """When the decoder saw each step of the handoff, counted from its first asking."""
    miss: str | None = None
    """Why the rest of the prompt was not served from a cache."""
    fallback_causes: list[FallbackCause] = []
    """There is one for each of the `fallbacks`, in their order."""

    def add_fallback(self, cause: FallbackCause, text: str) -> None:
        """Note that a slower path was taken, unless the receipt says so already."""
        if text not in self.fallbacks:
            self.fallback_causes = [*self.padded_causes(), cause]
            self.fallbacks = [*self.fallbacks, text]

    def add_fallbacks_of(self, other: "Receipt") -> None:
        """Take on another receipt's fallbacks."""
        for cause, text in zip(other.padded_causes(), other.fallbacks, strict=True):
            self.add_fallback(cause, text)

    def padded_causes(self) -> list[FallbackCause]:
        """Return a cause for each fallback, even if the receipt's sender has named none."""
        missing = len(self.fallbacks) - len(self.fallback_causes)
        return self.fallback_causes[: len(self.fallbacks)] + [FallbackCause.UNKNOWN] * missing


class Ping(Tagged, frozen=True):
    """Says that its sender lives. A producer sends it back, and an idle worker to its routers."""
