"""The Prometheus metrics of one router's requests, and the recent past that the dashboard shows."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from prometheus_client.core import Metric

from kvfabric.control.records import FallbackCause, Receipt
from kvfabric.router.api.overload import Admission
from kvfabric.router.api.schema import Json
from kvfabric.router.budget import MemoryBudget
from kvfabric.router.generation import Generation, KnownBy
from kvfabric.router.misses.forecast import FACTORS
from kvfabric.router.misses.history import Miss
from kvfabric.router.telemetry.forecasting import Forecaster
from kvfabric.router.telemetry.instruments import Counter, Histogram, gauge, total
from kvfabric.router.telemetry.line_writer import LineWriter

RECENT_REQUESTS = 40
MAX_LINKS = 4096
MAX_TENANTS = 1000
OTHER_TENANTS = "(others)"
"""The tenants that come after the first `MAX_TENANTS` share this label."""
_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
_LONGER_SECONDS = [*_SECONDS, 120, 300, 600, 1800]


class WorkerLink(NamedTuple):
    """One way by which KV has moved. Its fields are the labels of the links' metrics."""

    prefill: str
    decode: str
    transport: str
    lane: str


class LinkTotals(NamedTuple):
    """How much has moved over a link, and how long reading it took."""

    bytes: int = 0
    seconds: float = 0.0


class Metrics:
    """Counts the requests that have ended."""

    def __init__(
        self,
        admission: Admission,
        budget: MemoryBudget,
        forecaster: Forecaster,
        trace_writer: LineWriter | None = None,
    ) -> None:
        self._admission = admission
        self._budget = budget
        self._forecaster = forecaster
        self._trace_writer = trace_writer
        self._tenants: set[str] = set()
        self._recent: deque[tuple[Json, Receipt]] = deque(maxlen=RECENT_REQUESTS)
        self.links: dict[WorkerLink, LinkTotals] = {}
        """The link that was used last comes last."""
        self._instruments: list[Counter | Histogram] = []
        self._responses = self._counter("responses", "Requests to the model, by status.", "status")
        self._served = self._counter("served_requests", "Requests that got a token.", "tenant")
        self._hits = self._counter("cache_hit_requests", "Those with a hit.", "tenant", "tier")
        self._prompt = self._counter("prompt_tokens", "Their prompt tokens.", "tenant")
        self._cached = self._counter("cached_tokens", "Those not computed.", "tenant", "tier")
        self._saved = self._counter("prefill_saved_seconds", "Cached tokens at the prefill rate.")
        self._saved_by = self._counter("tier_saved_seconds", "Those, by source.", "tenant", "tier")
        self._missed = self._counter("missed_tokens", "Computed prompt tokens.", "tenant", "cause")
        self._forecast = self._counter(
            "forecast_cached_tokens", "Cached tokens, given more host memory.", "memory"
        )
        self._transferred = self._counter("transferred_tokens", "Prompt tokens that were moved.")
        self._recomputed = self._counter("recomputed_tokens", "Prompt tokens run on decoders.")
        self._retries = self._counter("retries", "Reads and requests that were tried again.")
        self._fallbacks = self._counter("fallbacks", "Slower paths taken.")
        self._ttft = self._histogram("ttft_seconds", "Time to the first token.", "cache")
        self._phases = self._histogram("ttft_phase_seconds", "Its parts, in a handoff.", "phase")
        self._output = self._counter("output_tokens", "Tokens of whole answers.", "tenant")
        self._causes = self._counter("fallback_causes", "Slower paths, by cause.", "cause")
        self._read = self._counter("prompts", "Served prompts, by how we knew them.", "known_by")
        self._misread = self._counter(
            "prompt_disagreements", "Those that the engine saw otherwise.", "known_by"
        )
        self._misread_tokens = self._counter("prompt_disagreement_tokens", "By how much.")
        self._gaps = self._histogram("time_between_tokens_seconds", "The mean of each answer.")
        self._latency = self._histogram(
            "request_seconds", "Time to the end of a whole answer.", buckets=_LONGER_SECONDS
        )
        admission.on_lag = self._histogram("loop_lag_seconds", "How late the router runs.").observe
        for cause in FallbackCause:  # An alert on a rate would miss a series' first increase.
            self._causes.add(0, cause)
        for known_by in KnownBy:
            self._misread.add(0, known_by)
        for factor in FACTORS:
            self._forecast.add(0, f"{factor}x")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        counter = Counter(name, meaning, labels)
        self._instruments.append(counter)
        return counter

    def _histogram(
        self, name: str, meaning: str, *labels: str, buckets: list[float] = _SECONDS
    ) -> Histogram:
        histogram = Histogram(name, meaning, labels, buckets)
        self._instruments.append(histogram)
        return histogram

    def count(self, status: int, generation: Generation | None) -> None:
        """Count a request that has ended with this HTTP status.

        It has no generation if it was only passed on, or has ended before it could be placed.
        """
        self._responses.add(1, str(status))
        if generation is None:
            return
        receipt = generation.receipt()
        self._transferred.add(receipt.transferred_tokens)
        self._recomputed.add(receipt.recomputed_tokens)
        if receipt.retries or receipt.fallbacks:
            self._count_trouble(receipt)
        if status == 200:
            self._count_answer(generation)
        if receipt.lane:
            self._count_link(receipt)
        if generation.was_served:
            self._count_served(generation, receipt)
            self._count_phases(receipt.timeline_ms)

    def _tenant_of(self, generation: Generation) -> str:
        """Return a request's label. Tenants come from the file of keys, which may keep changing."""
        tenant = generation.prompt.tenant or ""
        if len(self._tenants) < MAX_TENANTS:
            self._tenants.add(tenant)
        return tenant if tenant in self._tenants else OTHER_TENANTS

    def _count_trouble(self, receipt: Receipt) -> None:
        self._retries.add(receipt.retries)
        self._fallbacks.add(len(receipt.fallbacks))
        for cause in receipt.fallback_causes:
            self._causes.add(1, cause)

    def _count_answer(self, generation: Generation) -> None:
        now = time.monotonic()
        self._latency.observe(now - generation.arrival_time)
        self._output.add(generation.output_tokens, self._tenant_of(generation))
        gap = generation.mean_gap(now)
        if gap is not None:
            self._gaps.observe(gap)

    def _count_link(self, receipt: Receipt) -> None:
        labels = (receipt.prefill, receipt.decode, receipt.transport, receipt.lane)
        link = WorkerLink(*map(str, labels))
        totals = self.links.pop(link, LinkTotals())
        self.links[link] = LinkTotals(
            totals.bytes + receipt.bytes, totals.seconds + receipt.transfer_ms / 1e3
        )
        if len(self.links) > MAX_LINKS:
            longest_unused = next(iter(self.links))
            del self.links[longest_unused]

    def _count_served(self, generation: Generation, receipt: Receipt) -> None:
        tenant = self._tenant_of(generation)
        cached_tokens = generation.cached_tokens
        prompt_tokens = generation.prompt_tokens
        self._read.add(1, generation.known_by)
        if generation.wrong_tokens:
            self._misread.add(1, generation.known_by)
            self._misread_tokens.add(generation.wrong_tokens)
        self._served.add(1, tenant)
        self._prompt.add(prompt_tokens, tenant)
        for tier, tokens in receipt.hits.items():
            self._hits.add(1, tenant, tier)
            self._cached.add(tokens, tenant, tier)
            self._saved_by.add(tokens / generation.prefill_rate, tenant, tier)
        self._hits.add(1 if cached_tokens else 0, tenant, "any")
        self._saved.add(cached_tokens / generation.prefill_rate)
        self._count_misses(generation, tenant)
        if generation.ttft is not None:
            self._ttft.observe(generation.ttft, "hit" if cached_tokens else "miss")
        request = {
            "id": generation.id,
            "tenant": generation.prompt.tenant,
            "time": time.time(),
            "prompt_tokens": prompt_tokens,
            "cached_tokens": cached_tokens,
            "ttft_ms": None if generation.ttft is None else generation.ttft * 1e3,
        }
        self._recent.append((request, receipt))

    def _count_misses(self, generation: Generation, tenant: str) -> None:
        cached = generation.cached_tokens
        missed = max(generation.prompt_tokens - cached, 0)
        explained = min(generation.miss_tokens, missed)
        if generation.miss and explained:
            self._missed.add(explained, tenant, generation.miss)
        self._missed.add(missed - explained, tenant, Miss.NEW.value)
        gains = self._forecaster.gains(generation)
        for factor in FACTORS:
            self._forecast.add(cached + gains.get(factor, 0), f"{factor}x")

    def cache_totals(self) -> Json:
        """Return the counters from which the dashboard tells what the cache is worth."""
        return {
            "prompt_tokens": self._prompt.rows(),
            "cached_tokens": self._cached.rows(),
            "saved_seconds": self._saved_by.rows(),
            "missed_tokens": self._missed.rows(),
            "forecast_tokens": self._forecast.rows(),
        }

    def recent_requests(self) -> list[Json]:
        """Describe the latest requests that were served."""
        return [msgspec.to_builtins(receipt) | request for request, receipt in self._recent]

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
            self._phases.observe(max(milliseconds, 0) / 1e3, phase)

    def collect(self) -> Iterator[Metric]:
        """Yield all of the metrics, as they are now."""
        yield from (instrument.collect() for instrument in self._instruments)
        in_flight = gauge("requests_in_flight", "Requests that this router is answering.")
        in_flight.add_metric([], self._admission.in_progress)
        yield in_flight
        memory = gauge("memory_bytes", "What is taken of --max-memory.", "use")
        memory.add_metric(["requests"], self._budget.booked)
        memory.add_metric(["prompts"], self._budget.remembered)
        yield memory
        if self._trace_writer is not None:
            dropped = total("trace_dropped_lines", "Requests that --record-trace has left out.")
            dropped.add_metric([], self._trace_writer.dropped)
            yield dropped
        yield from self._link_metrics()

    def _link_metrics(self) -> list[Metric]:
        labels = WorkerLink._fields
        moved = total("transfer_bytes", "KV moved to decoders.", *labels)
        spent = total("transfer_seconds", "Time reading it.", *labels)
        speed = gauge("link_bytes_per_second", "Their ratio.", *labels)
        for link, totals in self.links.items():
            moved.add_metric(link, totals.bytes)
            spent.add_metric(link, totals.seconds)
            speed.add_metric(link, totals.bytes / (totals.seconds or 1))
        return [moved, spent, speed]
