def chain(start: bytes, tokens: bytes, step: int, named: int, is_plain: bool = False, /) -> bytes:
    """Return a key for each `step` bytes of the tokens, end to end.

    A key is the SHA-256 of `start` and the next `named` bytes. It then takes the place of the last
    32 bytes of `start`. With `is_plain`, the processor's SHA instructions are not used.
    """

def pack(tokens: list[int], /) -> bytes:
    """Return the tokens as little-endian 32-bit numbers."""

def each(before: bytes, keys: bytes, after: bytes, /) -> bytes:
    """Return the SHA-256 of each 32-byte key between `before` and `after`, end to end."""
