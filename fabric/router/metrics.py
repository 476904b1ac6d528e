"""The router's Prometheus counters."""

from prometheus_client import CollectorRegistry, Counter

from kvfabric.router.generation import Generation


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.responses = self._counter("responses", "Completion requests, by status.", "status")
        self._bytes = self._counter("transfer_bytes", "KV moved to decoders.", "transport", "lane")
        self._transferred = self._counter("transferred_tokens", "Prompt tokens that were moved.")
        self._recomputed = self._counter("recomputed_tokens", "Prompt tokens run on decoders.")
        self._retries = self._counter("retries", "Reads and requests that were tried again.")
        self._fallbacks = self._counter("fallbacks", "Slower paths taken.")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"kvfabric_{name}", meaning, labels, registry=self.registry)

    def count(self, status: int, generation: Generation) -> None:
        self.responses.labels(status).inc()
        receipt = generation.receipt()
        if receipt.lane:
            self._bytes.labels(receipt.transport, receipt.lane).inc(receipt.bytes)
        self._transferred.inc(receipt.transferred_tokens)
        self._recomputed.inc(receipt.recomputed_tokens)
        self._retries.inc(receipt.retries)
        self._fallbacks.inc(len(receipt.fallbacks))
