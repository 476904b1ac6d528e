"""A measured rate."""

MEASURED_TOKENS = 32
"""A step of fewer tokens is mostly overhead, and says little of a prefill rate."""
_KEPT = 0.8
"""Each new sample multiplies the weight of the earlier ones by this."""


class Rate:
    """A moving average of work over time, in which large samples count for more than small ones.

    One thread adds samples, and any may read the value.
    """

    def __init__(self) -> None:
        self._amount = self._seconds = 0.0
        self._samples = 0

    def add(self, amount: float, seconds: float) -> None:
        """Record that `amount` of work took `seconds`."""
        self._samples += 1
        if self._samples == 2:  # the first one includes warming up
            self._amount = self._seconds = 0.0
        self._amount = self._amount * _KEPT + amount
        self._seconds = self._seconds * _KEPT + seconds

    @property
    def value(self) -> float:
        """The amount of work a second, or 0 until something has been measured."""
        return self._amount / self._seconds if self._seconds else 0.0
