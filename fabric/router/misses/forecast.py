"""What more host memory would have hit, as told by shadow caches of a sample of the chunks.

Only tokens that were really missed can be gained, and the shadows are sized by how fast the real
tiers fill. So the forecast needs no model of pools, of copies on several hosts, or of answers.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvfabric.control.routing import TierUse
from kvfabric.router.misses.shadow import ShadowCache

FACTORS = (2, 4)
"""The forecast is for these multiples of the host memory."""
SAMPLED_ENTRIES = 2048
"""The shadow of the present memory has at most this many entries, however large that is."""
HIGHEST_RATE = 1 / 8
"""No more than this share of the chunks is sampled, however small it is."""
_AMPLE = 0.5
"""What this share of the memory would have held was not missed for want of room."""


class Sample(NamedTuple):
    """The sampled chunks of one prompt. Every router picks the same, since it goes by the hints."""

    hints: list[int]
    pooled: int
    """This many of them were found in the engine's pool."""
    cached: int
    """This many were found anywhere."""


class Forecast:
    """Follows a cluster's prompts and host tiers. It belongs to the event loop, and does no I/O."""

    def __init__(self) -> None:
        self.rate = 0.0
        """The share of the chunks that is sampled. It is 0 until a host tier has an entry."""
        self._shadows: dict[float, ShadowCache] = {}
        self._writes: dict[str, int] = {}
        self._clock = 0
        self._share = 1.0
        """The share of the real entries that are distinct chunks of prompts."""
        self._recent_stores = self._recent_writes = 0.0

    def follow(self, hosts: Mapping[str, TierUse]) -> None:
        """Size the shadows by each host tier's latest report, given by a name that lasts."""
        used = sum(each.used for each in hosts.values())
        entries = sum(each.entries for each in hosts.values())
        slots = sum(each.budget for each in hosts.values()) * entries / used if used else 0
        before, self._writes = (
            self._writes,
            {name: each.counters.get("writes", 0) for name, each in hosts.items()},
        )
        if slots <= 0:
            self.rate = 0.0
            return
        self.rate = min(SAMPLED_ENTRIES / slots, HIGHEST_RATE)
        writes = sum(max(now - before.get(name, now), 0) for name, now in self._writes.items())
        capacity = self.rate * slots * self._distinct_share(writes, slots)
        for factor in (_AMPLE, 1, *FACTORS):
            size = max(round(factor * capacity), 1)
            if factor not in self._shadows:
                self._shadows[factor] = ShadowCache(size)
            self._shadows[factor].capacity = size

    def _distinct_share(self, writes: int, slots: float) -> float:
        """Return the share of the real size at which a shadow turns over as fast as the tiers do.

        It is a half if each chunk is saved on two hosts. It looks back about one turnover.
        """
        clock = self._shadows[1].clock if self._shadows else 0
        stores, self._clock = (clock - self._clock) / self.rate, clock
        kept = 0.5 ** (writes / slots)
        self._recent_stores = kept * self._recent_stores + stores
        self._recent_writes = kept * self._recent_writes + writes
        doubt = slots / 16  # The first few writes say little.
        return min((self._recent_stores + doubt) / (self._recent_writes + doubt), 1.0)

    def sample(self, chunks: Sequence[int], pooled: int, cached: int) -> Sample | None:
        """Pick from a prompt's hints, of which so many were found. It may pick none."""
        if not self.rate or not len(chunks):
            return None
        hints = np.asarray(chunks, np.int64)
        (picked,) = (hints < int((self.rate - 0.5) * 2**64)).nonzero()
        if not len(picked):
            return None
        places = picked.tolist()
        return Sample(
            hints[picked].tolist(), bisect_left(places, pooled), bisect_left(places, cached)
        )

    def replay(self, sample: Sample) -> dict[int, float]:
        """Enter a prompt, and estimate the chunks that each of the `FACTORS` would have gained."""
        if not self.rate:
            return {}
        hints, pooled, cached = sample
        held = {factor: shadow.use(hints, pooled) for factor, shadow in self._shadows.items()}
        had = max(cached, held[_AMPLE])
        return {factor: max(held[factor] - had, 0) / self.rate for factor in FACTORS}
