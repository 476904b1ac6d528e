"""Refusing requests at once while the router has more than it can do."""

import asyncio
import logging
import time
from collections.abc import Callable

from kvfabric.router.errors import ApiError

log = logging.getLogger(__name__)

BEAT_S = 0.02
TOLERATED_LAG_S = 0.05
"""A token may wait for this long in the router before new requests have to give way."""
BURST_S = 0.5
"""A lag that has not yet lasted this long is a burst, which the router works off."""
CALM_S = 1.0
"""An overload is over when nothing has had to be refused for this long."""
_LATE_BEATS = 3


class Admission:
    """Counts the requests in progress, and decides on each new one by the event loop's lag.

    The lag is how long anything that is ready must wait for its turn, so it measures the sum of all
    the router's work, whatever that is made of.
    """

    def __init__(self, max_requests: int) -> None:
        self.in_progress = 0
        self.last_arrival = 0.0
        """When a request has last come, by `time.monotonic`."""
        self.on_lag: Callable[[float], None] = lambda seconds: None
        """This is told of each measurement."""
        self._max_requests = max_requests
        self._beat_due = float("inf")
        self._cpu_at_beat = 0.0
        self._lag = 0.0
        self._overloaded_until = 0.0

    async def run(self) -> None:
        """Measure the lag until cancelled."""
        late_beats = 0
        last_on_time = time.monotonic()
        while True:
            self._beat_due = time.monotonic() + BEAT_S
            self._cpu_at_beat = time.thread_time()
            await asyncio.sleep(BEAT_S)
            now = time.monotonic()
            self._lag = max(now - self._beat_due, 0)
            self.on_lag(self._lag)
            late_beats += 1
            if self._lag < TOLERATED_LAG_S:
                late_beats, last_on_time = 0, now
            elif late_beats >= _LATE_BEATS and now - last_on_time > BURST_S:
                self._note_overload(now)

    def _note_overload(self, now: float) -> None:
        if now > self._overloaded_until:
            log.warning("overloaded, so some requests get 429. Add routers, or use --processes.")
        self._overloaded_until = now + CALM_S

    def _is_too_busy(self, now: float) -> bool:
        lag_so_far = now - self._beat_due
        if now < self._overloaded_until:
            return max(lag_so_far, self._lag) > TOLERATED_LAG_S
        # One turn of the loop may bring a whole flood. A pause of the process takes no CPU time.
        return lag_so_far > BURST_S and time.thread_time() - self._cpu_at_beat > BURST_S

    def refusal(self) -> str | None:
        """Return why a request that comes now gets 429, if it does."""
        now = self.last_arrival = time.monotonic()
        if self.in_progress >= self._max_requests:
            return f"{self._max_requests} requests are in progress. Try again soon."
        if self._is_too_busy(now):
            self._note_overload(now)
            return "The router is overloaded. Try again soon."
        return None

    def __enter__(self) -> None:
        """Count a request until the `with` block ends, or else raise ApiError."""
        refusal = self.refusal()
        if refusal is not None:
            raise ApiError(429, refusal)
        self.in_progress += 1

    def __exit__(self, *_: object) -> None:
        self.in_progress -= 1
