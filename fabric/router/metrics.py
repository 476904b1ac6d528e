"""The router's Prometheus metrics, and the recent past that the dashboard shows."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvfabric.control.messages import Receipt
from kvfabric.router.cluster import Cluster
from kvfabric.router.generation import Generation

RECENT_REQUESTS = 40
MAX_LINKS = 4096
_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]


class Metrics(Collector):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT_REQUESTS)
        self.links: dict[tuple[str, ...], tuple[int, float]] = {}
        """By prefill, decode, transport and lane: the bytes and the seconds spent reading."""
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.responses = self._counter("responses", "Completion requests, by status.", "status")
        self._served = self._counter("served_requests", "Requests that got a token.", "tenant")
        self._hits = self._counter("cache_hit_requests", "Those with a hit.", "tenant", "tier")
        self._prompt = self._counter("prompt_tokens", "Their prompt tokens.", "tenant")
        self._cached = self._counter("cached_tokens", "Those not computed.", "tenant", "tier")
        self._saved = self._counter("prefill_saved_seconds", "Cached tokens at the prefill rate.")
        self._transferred = self._counter("transferred_tokens", "Prompt tokens that were moved.")
        self._recomputed = self._counter("recomputed_tokens", "Prompt tokens run on decoders.")
        self._retries = self._counter("retries", "Reads and requests that were tried again.")
        self._fallbacks = self._counter("fallbacks", "Slower paths taken.")
        self._ttft = self._histogram("ttft_seconds", "Time to the first token.", "cache")
        self._phases = self._histogram("ttft_phase_seconds", "Its parts, in a handoff.", "phase")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"kvfabric_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(
            f"kvfabric_{name}", meaning, labels, registry=self.registry, buckets=_SECONDS
        )

    def count(self, status: int, generation: Generation) -> None:
        self.responses.labels(status).inc()
        receipt = generation.receipt()
        self._transferred.inc(receipt.transferred_tokens)
        self._recomputed.inc(receipt.recomputed_tokens)
        self._retries.inc(receipt.retries)
        self._fallbacks.inc(len(receipt.fallbacks))
        if receipt.lane:
            self._count_link(receipt)
        if generation.ttft is not None:
            self._count_first_token(generation, generation.ttft, receipt)

    def _count_link(self, receipt: Receipt) -> None:
        link = tuple(map(str, (receipt.prefill, receipt.decode, receipt.transport, receipt.lane)))
        size, seconds = self.links.pop(link, (0, 0.0))
        self.links[link] = size + receipt.bytes, seconds + receipt.transfer_ms / 1e3
        if len(self.links) > MAX_LINKS:
            del self.links[next(iter(self.links))]

    def _count_first_token(self, generation: Generation, ttft: float, receipt: Receipt) -> None:
        tenant, cached = generation.prompt.tenant or "", generation.cached_tokens
        self._served.labels(tenant).inc()
        self._prompt.labels(tenant).inc(tokens := max(len(generation.prompt.tokens), cached))
        for tier, count in receipt.hits.items():
            self._hits.labels(tenant, tier).inc()
            self._cached.labels(tenant, tier).inc(count)
        self._hits.labels(tenant, "any").inc(bool(cached))
        self._saved.inc(cached / self._cluster.scheduler.usual_rate)
        self._ttft.labels("hit" if cached else "miss").observe(ttft)
        if "loaded" in (steps := receipt.timeline_ms):
            started = steps.get("started", steps["offered"])
            marks = [0, started, steps.get("prefilled", started), steps["loaded"]]
            for at, phase in enumerate(("queue", "prefill", "transfer")):
                self._phases.labels(phase).observe(max(marks[at + 1] - marks[at], 0) / 1e3)
        self.recent.append(
            {
                **msgspec.to_builtins(receipt),
                "id": generation.id,
                "tenant": generation.prompt.tenant,
                "time": time.time(),
                "prompt_tokens": tokens,
                "cached_tokens": cached,
                "ttft_ms": ttft * 1e3,
            }
        )

    def collect(self) -> Iterator[Metric]:
        link = ["prefill", "decode", "transport", "lane"]
        moved = CounterMetricFamily("kvfabric_transfer_bytes", "KV moved to decoders.", labels=link)
        spent = CounterMetricFamily("kvfabric_transfer_seconds", "Time reading it.", labels=link)
        speed = _gauge("link_bytes_per_second", "Their ratio.", *link)
        for labels, (size, seconds) in self.links.items():
            moved.add_metric(labels, size)
            spent.add_metric(labels, seconds)
            speed.add_metric(labels, size / (seconds or 1))
        blocks = _gauge("pool_blocks", "Blocks of each pool.", "worker", "state")
        gpu = _gauge("gpu_utilization_ratio", "Where NVML answers.", "worker")
        used = _gauge("tier_used_bytes", "As that worker sees the tier.", "worker", "tier")
        budget = _gauge("tier_budget_bytes", "The tier's budget.", "worker", "tier")
        events = CounterMetricFamily(
            "kvfabric_tier_events",
            "Hits, misses, writes and faults.",
            labels=["worker", "tier", "event"],
        )
        for worker in self._cluster.workers():
            name = worker.info.id
            for state in ("free", "cached", "in_use"):
                blocks.add_metric([name, state], getattr(worker.blocks, state))
            if worker.load.gpu_utilization is not None:
                gpu.add_metric([name], worker.load.gpu_utilization)
            for tier, use in worker.tiers.items():
                used.add_metric([name, tier], use.used)
                budget.add_metric([name, tier], use.budget)
                for event, count in use.counters.items():
                    events.add_metric([name, tier, event], count)
        yield from (moved, spent, speed, blocks, gpu, used, budget, events)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvfabric_{name}", meaning, labels=labels)
