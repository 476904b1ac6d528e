"""Counters and histograms for one thread. The library's own take a lock for each addition."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

_Labels = tuple[str, ...]


def total(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    """Make an empty family of counters."""
    return CounterMetricFamily(f"kvfabric_{name}", meaning, labels=labels)


def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    """Make an empty family of gauges."""
    return GaugeMetricFamily(f"kvfabric_{name}", meaning, labels=labels)


class Counter:
    """Holds a total for each combination of labels."""

    def __init__(self, name: str, meaning: str, label_names: _Labels) -> None:
        self._description = name, meaning, *label_names
        self._totals: dict[_Labels, float] = {} if label_names else {(): 0}

    def add(self, amount: float, *labels: str) -> None:
        """Raise one total."""
        self._totals[labels] = self._totals.get(labels, 0) + amount

    def rows(self) -> list[tuple[_Labels, float]]:
        """Return each total after its labels."""
        return list(self._totals.items())

    def collect(self) -> Metric:
        """Return the totals as they are now."""
        family = total(*self._description)
        for labels, value in self._totals.items():
            family.add_metric(labels, value)
        return family


class Histogram:
    """Holds, for each combination of labels, a count for each bucket and then the values' sum."""

    def __init__(
        self, name: str, meaning: str, label_names: _Labels, bounds: Sequence[float]
    ) -> None:
        self._description = f"kvfabric_{name}", meaning
        self._label_names = label_names
        self._bounds = [*bounds, float("inf")]
        self._rows: dict[_Labels, list[float]] = {}
        if not label_names:
            self._new_row(())

    def _new_row(self, labels: _Labels) -> list[float]:
        return self._rows.setdefault(labels, [0.0] * (len(self._bounds) + 1))

    def observe(self, value: float, *labels: str) -> None:
        """Count one value."""
        row = self._rows.get(labels) or self._new_row(labels)
        row[bisect_left(self._bounds, value)] += 1
        row[-1] += value

    def collect(self) -> Metric:
        """Return the buckets as they are now."""
        family = HistogramMetricFamily(*self._description, labels=self._label_names)
        names = [floatToGoString(bound) for bound in self._bounds]  # type: ignore[no-untyped-call]
        for labels, (*counts, values_sum) in self._rows.items():
            family.add_metric(labels, list(zip(names, accumulate(counts), strict=True)), values_sum)
        return family
