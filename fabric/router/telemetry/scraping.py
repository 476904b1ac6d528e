"""Answering a scrape for all of a router's processes, since it reaches only one of them."""

from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from kvfabric.router.api.schema import Json
from kvfabric.router.options import Siblings
from kvfabric.router.telemetry.fleet_metrics import fleet_metrics
from kvfabric.router.telemetry.metrics import Metrics
from kvfabric.router.workers.membership import Membership
from kvfabric.router.workers.other_routers import OtherRouters


class _Families(NamedTuple):
    """A collector of metrics that have been collected already."""

    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Scraper:
    """Writes the metrics as Prometheus text.

    Each process's own counts keep a `process` label. A sum would fall whenever one of them restarts
    or is slow to answer, and Prometheus would take that for a reset of the whole.
    """

    def __init__(
        self,
        membership: Membership,
        metrics: Metrics,
        others: OtherRouters,
        siblings: Siblings | None,
    ) -> None:
        self._membership = membership
        self._metrics = metrics
        self._others = others
        self._siblings = siblings
        others.topics["metrics"] = self._rows_for

    async def scrape(self) -> bytes:
        """Return the text for `/metrics`."""
        if self._siblings is None:
            own = list(self._metrics.collect())
        else:
            family = self._siblings.family
            own = _merged(await self._others.ask_all("metrics", family=family))
        return generate_latest(_Families([*own, *fleet_metrics(self._membership)]))

    def _rows_for(self, family: str) -> list[Json]:
        if self._siblings is None or family != self._siblings.family:
            return []
        process = {"process": str(self._siblings.number)}
        return [
            {
                "metric": [metric.name, metric.documentation, metric.type],
                "samples": [[s.name, s.labels | process, s.value] for s in metric.samples],
            }
            for metric in self._metrics.collect()
        ]


def _merged(rows: list[Json]) -> list[Metric]:
    metrics: dict[str, Metric] = {}
    for row in rows:
        metric = metrics.setdefault(row["metric"][0], Metric(*row["metric"]))
        for sample in row["samples"]:
            metric.add_sample(*sample)
    return list(metrics.values())
