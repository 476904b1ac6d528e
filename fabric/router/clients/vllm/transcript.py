"""The events of a stream, kept as they came, in case another decoder has to continue it."""

from collections.abc import Iterator

import zstandard

_EVENTS_A_BATCH = 256
_compressor = zstandard.ZstdCompressor(level=1)


class Transcript:
    """Holds server-sent events, at a few bytes each. It belongs to the event loop.

    Nearly every stream ends without a failure, and so nothing is parsed until one needs it.
    """

    def __init__(self) -> None:
        self._batches: list[bytes] = []
        self._latest: list[bytes] = []

    def add(self, event: bytes) -> None:
        """Keep an event, which ends in its only blank line."""
        self._latest.append(event)
        if len(self._latest) == _EVENTS_A_BATCH:
            self._batches.append(_compressor.compress(b"".join(self._latest)))
            self._latest = []

    def __iter__(self) -> Iterator[bytes]:
        for batch in self._batches:
            yield from zstandard.decompress(batch).split(b"\n\n")[:-1]
        yield from self._latest
