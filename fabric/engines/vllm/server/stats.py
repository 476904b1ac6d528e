"""Transfer figures for vLLM's log and its /metrics."""

import math
from dataclasses import dataclass
from statistics import median
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvfabric.control.records import Receipt

_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10]


@dataclass
class Stats(KVConnectorStats):
    """Each row of `data["loads"]` is [lane, bytes, seconds, failed, fallbacks, streamed]."""

    def record(self, receipt: Receipt, failed: bool) -> None:
        """Count one load from another worker."""
        lane = f"{receipt.transport}:{receipt.lane}" if receipt.lane else "none"
        row = [lane, receipt.bytes, receipt.transfer_ms / 1e3, failed, len(receipt.fallbacks)]
        steps = receipt.timeline_ms
        is_streamed = not failed and steps.get("first_read", math.inf) < steps.get("prefilled", 0)
        self.data.setdefault("loads", []).append([*row, is_streamed])

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data.get("loads")

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats({"loads": self.data.get("loads", []) + other.data.get("loads", [])})

    def reduce(self) -> dict[str, Any]:
        lanes, sizes, seconds, failed, _, streamed = zip(*self.data["loads"], strict=True)
        return {
            "Loads": len(lanes),
            "Failed loads": sum(failed),
            "Streamed loads": sum(streamed),
            "Lanes": "+".join(sorted(set(lanes))),
            "MB": round(sum(sizes) / 1e6, 3),
            "Median transfer time (ms)": round(median(seconds) * 1e3, 3),
            "GB/s": round(sum(sizes) / (sum(seconds) or 1) / 1e9, 3),
        }


class ConnectorMetrics(KVConnectorPromMetrics):
    """Publishes the `Stats` as Prometheus metrics, in vLLM's API server."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def metric(kind: Any, name: str, meaning: str, *labels: str, **more: Any) -> Any:
            names = [*self._labelnames, *labels]
            return kind(
                name=f"vllm:kvfabric_{name}", documentation=meaning, labelnames=names, **more
            )

        counter, histogram = self._counter_cls, self._histogram_cls
        self._bytes = metric(counter, "transfer_bytes", "KV read from peers.", "lane")
        self._seconds = metric(
            histogram, "transfer_seconds", "Time spent reading a load.", "lane", buckets=_SECONDS
        )
        self._failures = metric(counter, "failed_loads", "Loads whose KV was discarded.")
        self._streamed = metric(counter, "streamed_loads", "Loads begun while the prefill ran.")
        self._fallbacks = metric(counter, "fallbacks", "Slower paths taken.")

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for lane, size, seconds, failed, fallbacks, streamed in transfer_stats_data.get(
            "loads", []
        ):
            self._failures.labels(*labels).inc(failed)
            self._fallbacks.labels(*labels).inc(fallbacks)
            self._streamed.labels(*labels).inc(streamed)
            if size:
                self._bytes.labels(*labels, lane).inc(size)
                self._seconds.labels(*labels, lane).observe(seconds)
