"""The kinds of fallback, by which the metrics count them. A receipt gives each one in words."""

import enum


class Cause(enum.StrEnum):
    """Says why a request took a slower path."""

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


NO_RECEIPT = "the decoder sent no receipt"

# The first of these that a text has decides. Each part of a worker has its own way to begin one.
_PHRASES = {
    NO_RECEIPT: Cause.NO_RECEIPT,
    "recomputed a peer's prefix": Cause.PEER_FAILED,
    "preempted, because": Cause.PREEMPTED,
    " tier": Cause.TIER_FAILED,
    "recomputed, because": Cause.HANDOFF_FAILED,
}


def cause_of(fallback: str) -> Cause:
    """Return the kind of a fallback on a decoder's receipt."""
    causes = (cause for phrase, cause in _PHRASES.items() if phrase in fallback)
    return next(causes, Cause.SLOWER_LANE)
