"""A tier's budget, which is stored in the tier so that all who open it keep to the same one."""

import logging
import math
import time

import msgspec

from kvfabric.base.errors import describe
from kvfabric.base.sizes import format_size
from kvfabric.cache.index import State
from kvfabric.cache.records import Records

log = logging.getLogger(__name__)


class _Record(msgspec.Struct, frozen=True, order=True):
    """The stored budget. Of two, the greater counts, so a tier that loses it gets it back."""

    given: float
    """This says when a user gave the size. It is 0 if nobody has."""
    size: int


class Budget:
    """Follows one tier's budget. Any thread may read `size`, and one at a time may `sync`.

    A size that is `given` replaces the tier's, once. The `default` is for a tier that has none yet,
    and grows to what that tier holds already.
    """

    def __init__(self, tier: str, records: Records, given: int | None, default: int) -> None:
        self.size = default if given is None else given
        self.is_given = given is not None
        self._tier = tier
        self._records = records
        self._name = records.seal.name("budget")
        self._known: _Record | None = None

    @property
    def is_settled(self) -> bool:
        """Whether `size` is the tier's own, and no longer a default that may still grow."""
        return self._known is not None

    def sync(self, state: State, *, has_written: bool) -> None:
        """Take in the stored budget, or store ours. One who only reads settles no default."""
        stored, _ = self._records.read(self._name, _Record) or (None, 0)
        ours = self._known
        if ours is None and self.is_given:
            # It must count as the later one even if another host's clock is ahead of ours.
            after = math.nextafter(stored.given, math.inf) if stored else 0
            ours = _Record(max(time.time(), after), self.size)
        elif ours is None and stored is None:
            self.size = max(self.size, state.used)
            if state.is_scanning or not has_written:
                return
            ours = _Record(0, self.size)
        latest = max(filter(None, [ours, stored]))
        before = self._known or stored
        if before is None:
            log.info("the %s tier's budget is %s", self._tier, format_size(latest.size))
        elif before.size != latest.size:
            sizes = format_size(before.size), format_size(latest.size)
            log.warning("the %s tier's budget changes from %s to %s", self._tier, *sizes)
        self._known, self.size = latest, latest.size
        if latest != stored:
            try:
                self._records.write(self._name, latest)
            except Exception as error:  # A tier that is read-only can still be read.
                log.debug("cannot write the %s tier's budget: %s", self._tier, describe(error))
