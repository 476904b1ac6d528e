"""A measured rate."""

MEASURED_TOKENS = 32
"""A shorter step is mostly overhead, and says little of a prefill rate."""
_KEPT = 0.8


class Rate:
    """Recent work over its time, so that large samples count for more than small ones."""

    def __init__(self) -> None:
        self._amount = self._seconds = 0.0
        self._samples = 0

    def add(self, amount: float, seconds: float) -> None:
        self._samples += 1
        if self._samples == 2:  # the first one includes warming up
            self._amount = self._seconds = 0.0
        self._amount = self._amount * _KEPT + amount
        self._seconds = self._seconds * _KEPT + seconds

    @property
    def value(self) -> float:
        """0 until something has been measured."""
        return self._amount / self._seconds if self._seconds else 0.0
