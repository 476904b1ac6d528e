"""Telling other hosts which prefixes were used here. Without it, each would evict what others read.

All hosts merge their latest uses into one record in the tier. If two write it at once, the loser's
next exchange adds its uses again.
"""

import logging
import threading

import msgspec

from kvfabric.base.errors import describe
from kvfabric.cache.index import Index, Use
from kvfabric.cache.records import Records

log = logging.getLogger(__name__)

MOST_USES = 20_000
_EXCHANGES_A_TURNOVER = 64
"""A use must be known everywhere before eviction comes to it, however quickly a tier turns over."""
_USES_A_TRANSACTION = 500


class _Record(msgspec.Struct):
    uses: list[Use] = []
    grace: float | None = None
    """All hosts tune this one value, or the one with the least would evict for all."""
    writes: int = 0
    """This counts all hosts' writes. A scan misses those that were evicted before it came."""


class UseExchange:
    """Keeps an index and its tier's record of uses in step. Any thread may call it, and wait."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._name = records.seal.name("uses")
        self._taken: set[Use] = set()
        self._events = 0
        self._writes_told = 0
        self._clock_offset = 0
        self._clock_of: Index | None = None
        self._turn = threading.Lock()

    def count(self, index: Index, capacity: int) -> None:
        """Count a use or an eviction, and exchange uses after so many of them."""
        self._events += 1
        if self._events * _EXCHANGES_A_TURNOVER >= capacity and not self._turn.locked():
            self.exchange(index, capacity)

    def exchange(
        self, index: Index, capacity: int, *, anew: bool = False, by_age: bool = False
    ) -> None:
        """Merge the record with the index. After a scan, take all of its uses `anew`."""
        with self._turn:
            self._events = 0
            stored, _ = self._records.read(self._name, _Record) or (_Record(), 0)
            theirs = stored.uses
            grace = index.share_grace(stored.grace, capacity)
            writes = self._share_clock(index, stored.writes)
            news = [use for use in theirs if anew or use not in self._taken]
            for at in range(0, len(news), _USES_A_TRANSACTION):
                index.add_uses(news[at : at + _USES_A_TRANSACTION], capacity, by_age=by_age)
            most = min(capacity, MOST_USES)
            by_time = sorted({*theirs, *index.latest_uses(most)}, key=lambda use: use.time)
            self._taken = set(by_time)
            latest = {use.name: use for use in by_time}.values()
            merged = sorted(latest, key=lambda use: use.time)[-most:]
            if set(merged) != set(theirs) or writes != stored.writes:
                try:
                    self._records.write(self._name, _Record(merged, grace, writes))
                except Exception as error:  # A tier that is read-only can still be read.
                    log.debug("cannot write a tier's uses: %s", describe(error))

    def _share_clock(self, index: Index, writes: int) -> int:
        """Add our writes to those of all hosts, and keep the index's clock in step with the sum."""
        ours = self._records.counters["writes"]
        writes += ours - self._writes_told
        self._writes_told = ours
        if index is not self._clock_of:
            self._clock_of, self._clock_offset = index, index.state().clock - writes
        index.advance_clock(writes + self._clock_offset)
        return writes
