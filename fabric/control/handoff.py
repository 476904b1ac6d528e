"""The messages between a handoff's consumer and its producer."""

from kvfabric.control.records import Count, Record, Tagged
from kvfabric.kv.block_table import BlockTable
from kvfabric.kv.layout import Layout

MOST_TOKENS = (1 << 32) - 1
"""A layer that has this many tokens ready has all of them."""


class Shard(Record, frozen=True):
    """One rank's pool: a layout for each KV group, and the region that holds them."""

    layouts: list[Layout]
    descriptor: bytes
    layer_names: list[str | None] = []
    """These run through all the groups in order. A layer that was given in a list has none."""


class Reader(Record, frozen=True):
    """Identifies one load, by one of the consumer's ranks."""

    id: str
    rank: Count
    ranks: Count


class Terms(Record, frozen=True):
    """What a lease offers: the first `tokens` of the prompt that `key` names."""

    key: bytes
    tokens: Count
    blocks: list[BlockTable]
    """There is one table for each KV group."""
    growing: bool = False
    """True while the tables may still get longer."""
    metadata: bytes = b""


class Want(Tagged, frozen=True):
    """Asks for the offer and renews the lease. It is repeated, so a lost message only delays."""

    ticket: str
    incarnation: str
    reader: Reader
    needs_shards: bool


class Waiting(Tagged, frozen=True):
    """Answers `Want` before the offer exists. `expected` says that the engine has the request."""

    ticket: str
    expected: bool


class Offer(Tagged, frozen=True):
    """Answers `Want` with the lease's terms, and with the tokens that each layer has ready."""

    ticket: str
    lease: str
    terms: Terms
    ready: list[Count]
    shards: list[Shard] | None


class Progress(Tagged, frozen=True):
    """Announces the tokens that each layer has ready."""

    ticket: str
    lease: str
    ready: list[Count]


class Refusal(Tagged, frozen=True):
    """Says that the ticket's lease has ended, or cannot begin."""

    ticket: str
    reason: str


class Release(Tagged, frozen=True):
    """Gives a lease back. `complete` says that the reader has read all that it wanted."""

    ticket: str
    lease: str | None
    reader: Reader
    complete: bool
    failure: str | None = None
    """If this release ends the lease, its other readers are given this as the reason."""


class Released(Tagged, frozen=True):
    """Answers `Release`. Only if the lease `held` until then was the KV that was read right."""

    ticket: str
    lease: str | None
    reader: Reader
    held: bool
    reason: str | None = None
    """If the lease had ended before, this says why."""


class Written(Tagged, frozen=True):
    """Tells the holder of a lease what one of its own ranks has written. None means all."""

    ticket: str
    rank: Count
    layer: Count | None
    tokens: Count | None


class Borrowing(Tagged, frozen=True):
    """Carries a frame between a cache and its borrower, who hangs up with an empty one."""

    incarnation: str
    """The lender's."""
    frame: bytes


HandoffMessage = (
    Want | Waiting | Offer | Progress | Refusal | Release | Released | Written | Borrowing
)
