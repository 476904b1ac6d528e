"""Turns a trace's times into milliseconds, and refuses those of a doubtful unit."""

import math
from datetime import UTC, datetime

UNITS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
"""The length of each unit, in milliseconds."""
_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_WITHOUT_ZONE = _EPOCH.replace(tzinfo=None)
_YEAR_2015_MS = 1.42e12
_YEAR_2100_MS = 4.1e12
_LATEST_MS = 1e15

# Mooncake's times are milliseconds, but other tools write its format with seconds or microseconds.
# These bound the traffic that is believed.
_FEWEST_FOR_A_RATE = 10
_HIGHEST_RATE = 200
_LOWEST_RATE = 0.01
_SHORTEST_WITH_FRACTIONS_S = 10
_LONGEST_IN_SECONDS = 31 * 86_400


class Timeline:
    """Reads the times of one file, and knows which of them lie within its first `seconds`."""

    def __init__(self, unit: str | None, seconds: float | None) -> None:
        self.unit = unit
        """The unit of times that are plain numbers, if the user or the format gives one."""
        self.end = math.inf
        """A later time is not wanted. An earlier request that is read later moves this back."""
        self._wanted_ms = math.inf if seconds is None else seconds * 1e3
        self._guessed_unit: str | None = None
        self._has_dates = False
        self._numbers = 0
        self._least = math.inf
        self._most = -math.inf
        self._has_fractions = False

    def place(self, time: float | str) -> float | None:
        """Return a number or an ISO date in milliseconds, or None if it is past the end."""
        if isinstance(time, str) and time[4:5] == "-":
            milliseconds = self._of_date(time)
        else:
            milliseconds = self._of_number(time)
        if milliseconds > self.end:
            return None
        self.end = min(self.end, milliseconds + self._wanted_ms)
        return milliseconds

    def _of_date(self, text: str) -> float:
        try:
            date = datetime.fromisoformat(text)
        except ValueError:
            raise _not_a_time(text) from None
        self._has_dates = True
        epoch = _EPOCH if date.tzinfo else _EPOCH_WITHOUT_ZONE
        return (date - epoch).total_seconds() * 1e3

    def _of_number(self, time: float | str) -> float:
        try:
            number = float(time)
        except (ValueError, OverflowError):
            raise _not_a_time(time) from None
        if self._guessed_unit is None:
            self._guessed_unit = epoch_unit(number) or "ms"
        milliseconds = number * UNITS[self.unit or self._guessed_unit]
        if not 0 <= milliseconds < _LATEST_MS:
            raise ValueError(f"the timestamp {time} is out of range")
        self._numbers += 1
        self._least = min(self._least, number)
        self._most = max(self._most, number)
        self._has_fractions |= not number.is_integer()
        return milliseconds

    def doubt(self, *, expects_milliseconds: bool) -> str | None:
        """Say why the times that were read cannot be trusted, if that is so."""
        if not self._numbers:
            return None
        first_unit = epoch_unit(self._least)
        if self._has_dates and first_unit is None:
            return f"it has both dates and times such as {self._least:.15g}. Write all alike."
        if self.unit is not None:
            return None
        if self._guessed_unit == first_unit == epoch_unit(self._most):
            return None
        span = self._most - self._least
        is_plausible = expects_milliseconds and self._is_plausible_as_milliseconds(span / 1e3)
        is_plain = is_plausible and not self._is_plausible_as_seconds(span)
        if span == 0 or (is_plain and self._guessed_unit == "ms"):
            return None
        is_slow = self._numbers / (span / 1e3) < _LOWEST_RATE
        units = ("ms", "us") if is_slow else ("s", "ms")
        readings = " ".join(self._reading(span, unit) for unit in units)
        return (
            f"the unit of its times, from {self._least:.15g} to {self._most:.15g}, is ambiguous. "
            f"{readings} Give --time-unit {units[0]} or --time-unit {units[1]}."
        )

    @property
    def may_be_seconds(self) -> bool:
        """Whether milliseconds were assumed for times that would also make sense as seconds."""
        is_assumed = self.unit is None and epoch_unit(self._least) is None
        return is_assumed and 0 < self._most - self._least <= _LONGEST_IN_SECONDS

    def _is_plausible_as_milliseconds(self, seconds: float) -> bool:
        if self._has_fractions and seconds < _SHORTEST_WITH_FRACTIONS_S:
            return False
        if self._numbers < _FEWEST_FOR_A_RATE:
            return True
        if seconds > 86_400 and self._numbers < _LOWEST_RATE * seconds:
            return False
        return self._numbers <= _HIGHEST_RATE * seconds

    def _is_plausible_as_seconds(self, span: float) -> bool:
        is_busy_enough = self._numbers >= max(_FEWEST_FOR_A_RATE, _LOWEST_RATE * span)
        return is_busy_enough and span <= _LONGEST_IN_SECONDS

    def _reading(self, span: float, unit: str) -> str:
        seconds = span * UNITS[unit] / 1e3
        return f"As {_NAMES[unit]}, it has {format_traffic(self._numbers, seconds)}."


def epoch_unit(number: float) -> str | None:
    """Return the unit in which the number is a date of our time. At most one unit makes it so."""
    for unit, milliseconds in UNITS.items():
        if _YEAR_2015_MS <= number * milliseconds < _YEAR_2100_MS:
            return unit
    return None


def _not_a_time(time: float | str) -> ValueError:
    return ValueError(
        f"the time {str(time)[:40]!r} is neither a plain number nor a date like 2024-05-10 09:30:00"
    )


def format_traffic(requests: int, seconds: float) -> str:
    """Put a count of requests into words, with their duration and their rate."""
    count = "1 request" if requests == 1 else f"{requests:,} requests"
    if seconds == 0:
        return f"{count} at one instant"
    return f"{count} in {_format_duration(seconds)} ({_rounded(requests / seconds)} a second)"


def _format_duration(seconds: float) -> str:
    for name, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{_rounded(seconds / length)} {name}"
    return f"{_rounded(seconds)} s"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
