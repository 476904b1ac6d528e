"""OpenTelemetry spans for each request. This module needs the extra `otel`.

The router makes them all: its own, and one for each phase that the decoder's receipt has timed. So
the workers need no exporter, and their clocks need not agree.
"""

import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvfabric.router.generation import Generation

_Attributes = Mapping[str, str | int | list[str] | None]


class Tracer:
    """Sends spans to an OTLP collector over HTTP, from a thread of the library's."""

    def __init__(self, endpoint: str) -> None:
        named = Resource.create({"service.name": "kvfabric"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvfabric")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, engine_headers: dict[str, str]) -> trace.Span:
        """Start a request's span within its client's trace, and name it in the engine's headers."""
        client = self._propagator.extract(engine_headers)
        span = self._tracer.start_span("router", client, trace.SpanKind.SERVER)
        self._propagator.inject(engine_headers, trace.set_span_in_context(span))
        return span

    def end(self, span: trace.Span, status: int, generation: Generation | None) -> None:
        """End a request's span, and add those of its last attempt."""
        span.set_attribute("http.response.status_code", status)
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        if generation is not None and span.is_recording():
            self._describe(span, generation)
        span.end()

    def _describe(self, span: trace.Span, generation: Generation) -> None:
        receipt = generation.receipt()
        attributes: _Attributes = {
            "request_id": generation.client_id or generation.id,
            "prompt_tokens": len(generation.prompt.tokens),
            "cached_tokens": generation.cached_tokens,
            "output_tokens": generation.output_tokens,
            "retries": receipt.retries,
            "fallbacks": receipt.fallbacks,
        }
        _set(span, attributes)
        if generation.placement_time is None or receipt.decode is None:
            return
        now_ns = time.time_ns()
        elapsed_ms = (time.monotonic() - generation.placement_time) * 1e3

        def add(name: str, start_ms: float, end_ms: float, attributes: _Attributes) -> None:
            start, end = (now_ns - int(max(elapsed_ms - ms, 0) * 1e6) for ms in (start_ms, end_ms))
            child = self._tracer.start_span(name, trace.set_span_in_context(span), start_time=start)
            _set(child, attributes)
            child.end(end)

        steps = receipt.timeline_ms
        loaded = steps.get("loaded", 0.0)
        if loaded:
            add("prefill", 0, steps.get("prefilled", loaded), {"worker": receipt.prefill})
            link = {"transport": receipt.transport, "lane": receipt.lane, "bytes": receipt.bytes}
            add("transfer", steps.get("first_read", loaded), loaded, link)
        add("decode", loaded, elapsed_ms, {"worker": receipt.decode})

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()


def _set(span: trace.Span, attributes: _Attributes) -> None:
    for name, value in attributes.items():
        if value is not None:
            span.set_attribute(f"kvfabric.{name}", value)
