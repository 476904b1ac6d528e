"""This module keeps simulated time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Events:
    """A queue of timed calls. Those of one instant run in the order in which they were added."""

    def __init__(self) -> None:
        self.now = 0.0
        self._queue: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, when: float, call: Callable[..., None], *arguments: Any) -> None:
        """Schedule a call. One for a time that has passed is made next."""
        heapq.heappush(self._queue, (max(when, self.now), next(self._order), call, arguments))

    def run_until(self, end: float) -> None:
        """Make every call that is due by then, including those that the calls schedule."""
        while self._queue and self._queue[0][0] <= end:
            self.now, _, call, arguments = heapq.heappop(self._queue)
            call(*arguments)
        self.now = end
