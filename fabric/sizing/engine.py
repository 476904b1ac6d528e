"""Simulated time, and one engine's steps in it, at a cost that does not grow with their number."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any

from kvfabric.scheduler.speeds import Speeds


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


Callback = Callable[[], None]


class SimulatedEngine:
    """Each step decodes a token for the whole batch, and computes a chunk of at most one prompt.

    Work starts and ends only between steps. All the steps from one such change to the next take
    equally long, so they are one event.
    """

    def __init__(self, events: Events, speeds: Speeds) -> None:
        self._events = events
        self._speeds = speeds
        self._batch = 0
        self._context_tokens = 0
        self._chunk_s = 0.0
        self._chunk_tokens = 0.0
        self._prefill_ends_at_step = 0
        self._steps_done = 0
        self._counted_at = 0.0
        """When `_steps_done` was right, and since when each step takes `_step_s`."""
        self._step_s = 0.0
        self._changes: list[tuple[int, int, Callback]] = []
        """A heap of the calls to make once so many steps are done."""
        self._order = itertools.count()
        self._wake_ups = 0

    @property
    def tokens_left(self) -> float:
        """The tokens of the current prompt that are still to be computed."""
        return max(self._prefill_ends_at_step - self._position(), 0) * self._chunk_tokens

    def prefill(self, tokens: int, seconds: float, on_end: Callback) -> None:
        """Compute that many tokens, which takes `seconds` if nothing is being decoded."""
        chunks = max(math.ceil(tokens / self._speeds.step_tokens), 1)

        def begin() -> None:
            self._chunk_s = seconds / chunks

        def end() -> None:
            self._chunk_s = 0.0
            on_end()

        self._chunk_tokens = tokens / chunks
        self._prefill_ends_at_step = self._schedule((0, begin), (chunks, end))

    def decode(self, context: int, steps: int, after_first: Callback, on_end: Callback) -> None:
        """Add a sequence to the batch for at least one step. `context` is its mean length."""

        def join() -> None:
            self._batch += 1
            self._context_tokens += context

        def leave() -> None:
            self._batch -= 1
            self._context_tokens -= context
            on_end()

        self._schedule((0, join), (1, after_first), (steps, leave))

    def _position(self) -> float:
        """Count the steps that are done, and the part of the one that runs."""
        elapsed = self._events.now - self._counted_at
        return self._steps_done + (elapsed / self._step_s if self._step_s else 0)

    def _schedule(self, *changes: tuple[int, Callback]) -> int:
        """Make each call so many steps after the one that runs. Return the last one's step."""
        if not self._step_s:
            self._counted_at = self._events.now
        start = math.ceil(self._position() - 1e-6)
        for steps, call in changes:
            heapq.heappush(self._changes, (start + steps, next(self._order), call))
        self._sleep_until_next_change()
        return start + changes[-1][0]

    def _sleep_until_next_change(self) -> None:
        self._wake_ups += 1
        if self._changes:
            seconds = (self._changes[0][0] - self._steps_done) * self._step_s
            self._events.at(self._counted_at + seconds, self._wake_up, self._wake_ups)

    def _wake_up(self, number: int) -> None:
        if number != self._wake_ups:  # A later one has replaced it.
            return
        self._steps_done = self._changes[0][0]
        self._counted_at = self._events.now
        while self._changes and self._changes[0][0] <= self._steps_done:
            heapq.heappop(self._changes)[2]()
        self._step_s = self._seconds_of_a_step()
        self._sleep_until_next_change()

    def _seconds_of_a_step(self) -> float:
        speeds = self._speeds
        if not self._batch:
            return self._chunk_s
        shared = min(self._chunk_s, speeds.step_s(1)) if speeds.mixes_steps else 0.0
        return self._chunk_s + speeds.step_s(self._batch, self._context_tokens) - shared
