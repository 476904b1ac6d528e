"""The one bound on the memory that requests and remembered prompts take together."""

from collections.abc import Callable
from typing import Self

from kvfabric.base.sizes import format_size
from kvfabric.router.errors import ApiError


class MemoryBudget:
    """Counts bytes. Requests come first, so what is only remembered gives way to them."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.booked = 0
        """Requests in progress hold this much."""
        self.remembered = 0
        self.forget_one: Callable[[], bool] = lambda: False
        """Lowers `remembered`, or returns False if nothing is left to forget."""


class Booking:
    """What one request holds of the budget, until its `with` block ends."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._size = 0

    def resize(self, size: int) -> None:
        """Hold so many bytes from now on. Raises ApiError if they are not to be had."""
        budget = self._budget
        booked = budget.booked - self._size + size
        if booked > budget.limit:
            limit = format_size(budget.limit)
            if size > budget.limit:
                raise ApiError(413, f"The request needs more than the --max-memory of {limit}.")
            raise ApiError(429, f"Requests fill the router's --max-memory of {limit}. Try again.")
        budget.booked, self._size = booked, size
        while booked + budget.remembered > budget.limit and budget.forget_one():
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.booked -= self._size
