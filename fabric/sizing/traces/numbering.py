"""Gives small ids to the blocks of a trace's prompts."""

from collections.abc import Sequence

_ROUNDING = 1e-6


class BlockNumbering:
    """Numbers blocks from 0, so that two prompts have the same ids as far as they are the same.

    The prompts' hashes may lie at other distances than the blocks, and each prompt's at its own.
    """

    def __init__(self, block_tokens: int) -> None:
        self.count = 0
        """The number of ids that have been given out."""
        self._block_tokens = block_tokens
        self._ids_by_hash: dict[int, list[int]] = {}
        """Maps a hash to all the ids of the latest prompt that had it."""

    def number(self, hashes: Sequence[int], hash_tokens: float, blocks: int) -> list[int]:
        """Return the ids of a prompt's first `blocks`, given a hash for each `hash_tokens`."""
        shared = self._shared_ids(hashes, hash_tokens)[:blocks]
        first_new = self.count
        self.count += blocks - len(shared)
        ids = [*shared, *range(first_new, self.count)]
        self._ids_by_hash.update(dict.fromkeys(hashes, ids))
        return ids

    def _shared_ids(self, hashes: Sequence[int], hash_tokens: float) -> list[int]:
        """Return the ids of the whole blocks in the longest prefix that an earlier prompt had."""
        for length in range(len(hashes), 0, -1):
            earlier = self._ids_by_hash.get(hashes[length - 1])
            if earlier is not None:
                return earlier[: int(length * hash_tokens / self._block_tokens + _ROUNDING)]
        return []
