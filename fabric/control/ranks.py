"""The messages between an engine's ranks and its worker."""

from kvfabric.control.records import Count, Record, Tagged
from kvfabric.kv.block_table import BlockTable


class Piece(Record, frozen=True):
    """Names one stored piece of the checkpoint after a sequence's first `checkpoint` tokens.

    It has one KV group's tokens from `start` to `stop`. A recurrent state counts as the token 0.
    """

    checkpoint: Count
    group: Count
    start: Count
    stop: Count


class Part(Record, frozen=True):
    """Says that a sequence's tokens from `start` to `stop` belong in these slots of the slab.

    The slots are offsets in bytes. The first is that of the chunk which has the token `start`.
    """

    start: Count
    stop: Count
    slots: list[int]
    piece: Piece | None = None
    """If this is set, the one slot holds that piece of a checkpoint, and no chunk."""

    @property
    def tokens(self) -> range:
        """The positions of the tokens."""
        return range(self.start, self.stop)


class LoadPart(Tagged, frozen=True):
    """Has each rank copy a load's next part into its blocks. No part confirms all earlier ones."""

    name: str
    part: Part | None
    far: bytes = b""
    """If the part lies in a slab that the rank has not mapped, this is that `FarSlab`."""


class SavePart(Tagged, frozen=True):
    """Has each rank copy its heads of a part out of those blocks."""

    name: str
    part: Part
    blocks: list[BlockTable]


class Attach(Tagged, frozen=True):
    """Has a rank take one step in exchanging its slab for another."""

    name: str
    step: bytes


class Copied(Tagged, frozen=True):
    """Says that a rank has done all that it was told under that name, or why it could not."""

    name: str
    rank: Count
    failure: str | None = None


class Pulse(Tagged, frozen=True):
    """Answers the `Ping` of a rank's own worker, with a count that grows while its model runs."""

    progress: int


RankMessage = Attach | LoadPart | SavePart | Copied | Pulse
