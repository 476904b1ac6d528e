"""Whether a load from a tier will beat computing the same tokens, by measured rates."""

import time
from collections import deque
from typing import NamedTuple

MARGIN_S = 0.05
"""A load is declined only if it would lose by more than this. It also spares the device work."""
STALE_S = 10.0
"""A tier whose loads are declined is measured again in the background after this long."""
_CONCLUSIVE_S = 0.5
"""A first load includes warming up, so it counts alone only if it took longer than this."""


class Prefill(NamedTuple):
    """Says what computing would cost an engine now."""

    queued_tokens: int
    tokens_per_s: float
    """This is 0 until the engine has measured it."""

    def seconds_for(self, tokens: int) -> float | None:
        """Estimate when the engine would have those tokens, which may be in its queue already."""
        return max(self.queued_tokens, tokens) / self.tokens_per_s if self.tokens_per_s else None


UNMEASURED = Prefill(0, 0.0)


class _Samples:
    """The last few loads of one size. The best counts, so one hiccup turns no good tier off."""

    def __init__(self) -> None:
        self.loads: deque[tuple[int, float]] = deque(maxlen=3)
        self.measured = 0.0

    @property
    def bytes_per_s(self) -> float:
        if len(self.loads) == 1 and self.loads[0][1] < _CONCLUSIVE_S:
            return 0.0
        return max((size / seconds for size, seconds in self.loads), default=0.0)


class LoadSpeed:
    """Measures one tier's loads. It belongs to the cache's event loop.

    A load of less than `parallel_bytes` leaves some of the tier's threads idle. So it says nothing
    of a larger one, and the two kinds are measured apart.
    """

    def __init__(self, parallel_bytes: int) -> None:
        self.delivered_bytes = 0
        self.queued_bytes = 0
        """The loads under way have yet to read this many."""
        self._parallel_bytes = parallel_bytes
        self._small = _Samples()
        self._large = _Samples()

    def _like(self, size: int) -> _Samples:
        return self._small if size < self._parallel_bytes else self._large

    def add(self, size: int, seconds: float) -> None:
        """Record how many bytes the tier has delivered, to all its loads, during one of them."""
        samples = self._like(size)
        samples.loads.append((size, seconds))
        samples.measured = time.monotonic()

    @property
    def bytes_per_s(self) -> float:
        """This is 0 until it is known."""
        return self._large.bytes_per_s or self._small.bytes_per_s

    def seconds_for(self, size: int) -> float:
        """Estimate a new load's time. An unmeasured one takes none, and so is tried."""
        rate = self._like(self.queued_bytes + size).bytes_per_s
        return (self.queued_bytes + size) / rate if rate else 0.0

    def claim_measurement(self, size: int) -> bool:
        """Tell whether the caller should measure such a load again. Only one caller is told so."""
        samples = self._like(size)
        is_stale = time.monotonic() > samples.measured + STALE_S
        if is_stale:
            samples.measured = time.monotonic()
        return is_stale
