"""The router's Prometheus metrics, and the recent past that the dashboard shows."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvfabric.control.messages import Receipt
from kvfabric.router.generation import Generation
from kvfabric.router.membership import Cluster
from kvfabric.router.schema import Json

RECENT_REQUESTS = 40
MAX_LINKS = 4096
_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]


class Link(NamedTuple):
    """One way by which KV has moved. Its fields are the labels of the links' metrics."""

    prefill: str
    decode: str
    transport: str
    lane: str


class LinkTotals(NamedTuple):
    """How much has moved over a link, and how long reading it took."""

    bytes: int = 0
    seconds: float = 0.0


class Metrics(Collector):
    """Counts finished requests, and reads the workers' latest reports when it is scraped."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.recent_requests: deque[Json] = deque(maxlen=RECENT_REQUESTS)
        self.links: dict[Link, LinkTotals] = {}
        """The link that was used last comes last."""
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._responses = self._counter("responses", "Requests to the model, by status.", "status")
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

    def count_status(self, status: int) -> None:
        """Count a request that was only passed on, or that ended before it could be placed."""
        self._responses.labels(status).inc()

    def count(self, status: int, generation: Generation) -> None:
        """Count a request that has ended with this HTTP status."""
        self._responses.labels(status).inc()
        receipt = generation.receipt()
        self._transferred.inc(receipt.transferred_tokens)
        self._recomputed.inc(receipt.recomputed_tokens)
        self._retries.inc(receipt.retries)
        self._fallbacks.inc(len(receipt.fallbacks))
        if receipt.lane:
            self._count_link(receipt)
        if generation.was_served:
            self._count_served(generation, receipt)
            self._count_phases(receipt.timeline_ms)

    def _count_link(self, receipt: Receipt) -> None:
        labels = (receipt.prefill, receipt.decode, receipt.transport, receipt.lane)
        link = Link(*map(str, labels))
        totals = self.links.pop(link, LinkTotals())
        self.links[link] = LinkTotals(
            totals.bytes + receipt.bytes, totals.seconds + receipt.transfer_ms / 1e3
        )
        if len(self.links) > MAX_LINKS:
            longest_unused = next(iter(self.links))
            del self.links[longest_unused]

    def _count_served(self, generation: Generation, receipt: Receipt) -> None:
        tenant = generation.prompt.tenant or ""
        cached_tokens = generation.cached_tokens
        # The router cannot tokenize every prompt that vLLM can.
        prompt_tokens = max(len(generation.prompt.tokens), cached_tokens)
        self._served.labels(tenant).inc()
        self._prompt.labels(tenant).inc(prompt_tokens)
        for tier, tokens in receipt.hits.items():
            self._hits.labels(tenant, tier).inc()
            self._cached.labels(tenant, tier).inc(tokens)
        self._hits.labels(tenant, "any").inc(1 if cached_tokens else 0)
        self._saved.inc(cached_tokens / self._cluster.scheduler.usual_rate)
        if generation.ttft is not None:
            self._ttft.labels("hit" if cached_tokens else "miss").observe(generation.ttft)
        self.recent_requests.append(
            {
                **msgspec.to_builtins(receipt),
                "id": generation.id,
                "tenant": generation.prompt.tenant,
                "time": time.time(),
                "prompt_tokens": prompt_tokens,
                "cached_tokens": cached_tokens,
                "ttft_ms": None if generation.ttft is None else generation.ttft * 1e3,
            }
        )

    def _count_phases(self, timeline_ms: dict[str, float]) -> None:
        if "loaded" not in timeline_ms:
            return
        started = timeline_ms.get("started", timeline_ms["offered"])
        prefilled = timeline_ms.get("prefilled", started)
        phases_ms = {
            "queue": started,
            "prefill": prefilled - started,
            "transfer": timeline_ms["loaded"] - prefilled,
        }
        for phase, milliseconds in phases_ms.items():
            self._phases.labels(phase).observe(max(milliseconds, 0) / 1e3)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics whose labels come and go with the workers. The registry calls this."""
        yield from self._link_metrics()
        yield from self._pool_metrics()
        yield from self._tier_metrics()

    def _link_metrics(self) -> list[Metric]:
        labels = Link._fields
        moved = _total("transfer_bytes", "KV moved to decoders.", *labels)
        spent = _total("transfer_seconds", "Time reading it.", *labels)
        speed = _gauge("link_bytes_per_second", "Their ratio.", *labels)
        for link, totals in self.links.items():
            moved.add_metric(link, totals.bytes)
            spent.add_metric(link, totals.seconds)
            speed.add_metric(link, totals.bytes / (totals.seconds or 1))
        return [moved, spent, speed]

    def _pool_metrics(self) -> list[Metric]:
        blocks = _gauge("pool_blocks", "Blocks of each pool.", "worker", "state")
        gpu = _gauge("gpu_utilization_ratio", "Where NVML answers.", "worker")
        for worker in self._cluster.workers():
            for state in ("free", "cached", "in_use"):
                blocks.add_metric([worker.info.id, state], getattr(worker.blocks, state))
            if worker.load.gpu_utilization is not None:
                gpu.add_metric([worker.info.id], worker.load.gpu_utilization)
        return [blocks, gpu]

    def _tier_metrics(self) -> list[Metric]:
        labels = ("worker", "tier")
        used = _gauge("tier_used_bytes", "As that worker sees the tier.", *labels)
        budget = _gauge("tier_budget_bytes", "The tier's budget.", *labels)
        events = _total("tier_events", "Hits, misses, writes and faults.", *labels, "event")
        for worker in self._cluster.workers():
            for tier, use in worker.tiers.items():
                used.add_metric([worker.info.id, tier], use.used)
                budget.add_metric([worker.info.id, tier], use.budget)
                for event, count in use.counters.items():
                    events.add_metric([worker.info.id, tier, event], count)
        return [used, budget, events]


def _total(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"kvfabric_{name}", meaning, labels=labels)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvfabric_{name}", meaning, labels=labels)
