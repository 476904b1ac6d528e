"""Gives small ids to the blocks of a trace's prompts."""

from kvfabric.sizing.traces.formats import Arrival, Format


class BlockNumbering:
    """Numbers blocks from 0, so that two prompts have the same ids as far as they are the same.

    The prompts' hashes may lie at other distances than the blocks, and each prompt's at its own.
    """

    def __init__(self, reader: Format, block_tokens: int) -> None:
        self.count = 0
        """The number of ids that have been given out."""
        self._reader = reader
        self._block_tokens = block_tokens
        self._ids_by_hash: dict[int, list[int]] = {}
        """Maps a hash to all the ids of the latest prompt that had it."""

    def number(self, request: Arrival, blocks: int) -> list[int]:
        """Return the ids of a prompt's first `blocks`."""
        shared = self._shared_ids(request)[:blocks]
        first_new = self.count
        self.count += blocks - len(shared)
        ids = [*shared, *range(first_new, self.count)]
        self._ids_by_hash.update(dict.fromkeys(request.hashes, ids))
        return ids

    def _shared_ids(self, request: Arrival) -> list[int]:
        """Return the ids of the blocks in the longest prefix that an earlier prompt had."""
        for index in reversed(range(len(request.hashes))):
            earlier = self._ids_by_hash.get(request.hashes[index])
            if earlier is not None:
                return earlier[: self._reader.blocks_in(request.ends[index], self._block_tokens)]
        return []
