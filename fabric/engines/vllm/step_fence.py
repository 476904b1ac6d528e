"""Knowing when a step's KV has been written.

On a GPU a step's output reaches the scheduler before its drafter has run. So with a drafter,
whatever reads that KV waits at a `StepFence`.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from kvfabric.transports.events import Fence, fence_now

Action = Callable[[], object]


class _Deferred(NamedTuple):
    mark: int
    then: Action
    otherwise: Action | None


class StepFence:
    """Runs actions once all ranks have finished the earlier steps. It belongs to vLLM's thread.

    The next step carries a mark. Each rank answers it when its device has got that far. Unless the
    fence `is_needed`, a step's output proves as much, and so an action runs at once.
    """

    def __init__(self, ranks: int, *, is_needed: bool) -> None:
        self._ranks = ranks
        self._is_needed = is_needed
        self._next_mark = 0
        self._waiting: deque[_Deferred] = deque()
        self._answers: Counter[int] = Counter()

    @property
    def is_waiting(self) -> bool:
        """True if vLLM must keep stepping, since only its steps carry marks and answers."""
        return bool(self._waiting)

    def after_steps(self, then: Action, otherwise: Action | None = None) -> None:
        """Run `then` when the steps that have given their output are complete, drafter and all."""
        if self._is_needed:
            self._waiting.append(_Deferred(self._next_mark, then, otherwise))
        else:
            then()

    def take_mark(self) -> int | None:
        """Return the mark for the step that is being sent, if anything waits for one."""
        if not self._waiting or self._waiting[-1].mark < self._next_mark:
            return None
        self._next_mark += 1
        return self._next_mark - 1

    def on_answer(self, mark: int) -> None:
        """Take in one rank's answer to a mark."""
        self._answers[mark] += 1
        if self._answers[mark] == self._ranks:
            del self._answers[mark]
            while self._waiting and self._waiting[0].mark <= mark:
                self._waiting.popleft().then()

    def abandon(self) -> None:
        """Run the `otherwise` of everything that waits."""
        while self._waiting:
            otherwise = self._waiting.popleft().otherwise
            if otherwise is not None:
                otherwise()


class RankMarks:
    """Answers a `StepFence`'s marks for one rank. It belongs to the thread that runs the model."""

    def __init__(self) -> None:
        self._unpassed: deque[tuple[int, Fence]] = deque()

    def add(self, mark: int, earlier_steps: Any) -> None:
        """Take a step's mark, with the event that follows all the steps before it."""
        self._unpassed.append((mark, fence_now(earlier_steps, None)))

    def take_passed(self) -> list[int]:
        """Return the marks that the device has passed since the last call."""
        passed = []
        while self._unpassed and self._unpassed[0][1].is_passed():
            passed.append(self._unpassed.popleft()[0])
        return passed
