from array import array

class HintTable:
    """Maps each hint to a mask of its holders. A holder is one of 32 bits."""

    def __len__(self) -> int: ...
    def add(self, bit: int, room: int, hints: array[int], /) -> int:
        """Give the holder these hints. Returns how many new ones were left out beyond `room`."""

    def remove(self, bit: int, hints: array[int], /) -> None:
        """Take these hints from the holder."""

    def drop(self, bit: int, /) -> None:
        """Take all hints from the holder."""

    def match(self, hints: array[int], /) -> list[tuple[int, int]]:
        """Return each count of leading hints, with the mask of those that have just so many."""

    def masks(self, hints: array[int], /) -> bytes:
        """Return the mask of each hint, as 32-bit numbers."""
