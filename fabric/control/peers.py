"""The messages of a peer port, at which a worker that knows only an address asks for a ticket."""

from kvfabric.control.records import Count, Tagged, Ticket
from kvfabric.kv.keys import Scope


class WhichOffer(Tagged, frozen=True):
    """Asks for the ticket of the offer with that name, which need not exist yet."""

    question: int
    name: str


class WhichPrefix(Tagged, frozen=True):
    """Asks for a ticket to more than the first `have` of these packed tokens."""

    question: int
    scope: Scope
    tokens: bytes
    have: Count


class Referral(Tagged, frozen=True):
    """Answers either. It has no ticket if the worker holds no more of the prefix."""

    question: int
    ticket: Ticket | None


PeerMessage = WhichOffer | WhichPrefix | Referral
