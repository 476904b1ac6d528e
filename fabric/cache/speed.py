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


class LoadSpeed:
    """Measures one tier's loads. It belongs to the cache's event loop.

    It goes by the best of the last few, so that one hiccup does not turn a good tier off.
    """

    def __init__(self) -> None:
        self.delivered_bytes = 0
        self.queued_bytes = 0
        """The loads under way have yet to read this many."""
        self._samples: deque[tuple[int, float]] = deque(maxlen=3)
        self._measured = 0.0

    def add(self, size: int, seconds: float) -> None:
        """Record how many bytes the tier has delivered, to all its loads, during one of them."""
        self._samples.append((size, seconds))
        self._measured = time.monotonic()

    @property
    def bytes_per_s(self) -> float:
        """This is 0 until it is known."""
        if len(self._samples) == 1 and self._samples[0][1] < _CONCLUSIVE_S:
            return 0.0
        return max((size / seconds for size, seconds in self._samples), default=0.0)

    def seconds_for(self, size: int) -> float:
        """Estimate a new load's time. An unmeasured tier takes none, and so is tried."""
        rate = self.bytes_per_s
        return (self.queued_bytes + size) / rate if rate else 0.0

    def claim_measurement(self) -> bool:
        """Tell whether the caller should measure the tier again, which only one caller is told."""
        is_stale = time.monotonic() > self._measured + STALE_S
        if is_stale:
            self._measured = time.monotonic()
        return is_stale
