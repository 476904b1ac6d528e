"""The loops over a prompt's blocks that `history.py` needs. A table is a row of slots."""

from array import array

SLOT_BYTES: int

def digests(packed: bytes, block_tokens: int, seed: int, before: int, position: int, /) -> bytes:
    """Return a 64-bit number for each whole block, which names all tokens up to its end.

    The tokens begin at that `position` of their prompt, and `before` names those before it.
    """

def recall(
    table: memoryview, hints: array[int], variant: int, digests: array[int], salt: int, /
) -> tuple[bytes, bytes, bytes]:
    """Return the last three fields of a `KnownBlocks`."""

def note(
    table: memoryview,
    hints: array[int],
    variant: int,
    digests: array[int],
    salt: int,
    blocks: int,
    reused_blocks: int,
    now: float,
    /,
) -> None:
    """Enter the first blocks as used now. Those that were not reused count as computed now."""
