"""The loops over a prompt's blocks that `history.py` needs. A table is a row of slots."""

from array import array

SLOT_BYTES: int

def digests(packed_tokens: bytes, block_tokens: int, blocks: int, seed: int, /) -> bytes:
    """Return a 64-bit number for each of the first blocks, which names all tokens up to its end."""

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
