"""What an operator sees of a router: its probes, keys, metrics and traces."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvfabric.control.records import FallbackCause, Receipt
from kvfabric.control.routing import Drain, Output
from kvfabric.router.http import access
from kvfabric.router.telemetry.tracing import Tracer
from tests.router.engines.answers import metric
from tests.support import until

TIMELINE = {"offered": 0.1, "started": 0.1, "first_read": 0.2, "prefilled": 0.3, "loaded": 0.4}
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


async def complete(router, decoder, headers=None, before_answer=None, **receipt):
    body = {"prompt": "Once", "max_tokens": 3}
    response = asyncio.create_task(router.post("/v1/completions", json=body, headers=headers))
    job = await decoder.next_job()
    if before_answer:
        await before_answer()
    for index, finish in enumerate([None, None, "length"]):
        decoder.send(Output(job.job, index, 65, finish, Receipt(decode=decoder.info.id, **receipt)))
    return await response


async def test_a_router_without_workers_lives_but_is_not_ready(router):
    assert [(await router.get(path)).status_code for path in ("/live", "/health")] == [200, 503]


async def test_the_metrics_follow_a_request(router, join):
    async def check_that_it_is_in_flight():
        assert await metric(router, "requests_in_flight") == 1

    _, decoder = await join("prefill-0", "decode-0")
    fallback = {
        "fallbacks": ["recomputed, because its lease lapsed"],
        "fallback_causes": [FallbackCause.HANDOFF_FAILED],
    }
    await complete(router, decoder, before_answer=check_that_it_is_in_flight, **fallback)
    expected = {
        "workers": 2,
        "requests_in_flight": 0,
        "output_tokens_total": 3,
        "time_between_tokens_seconds_count": 1,
        "request_seconds_count": 1,
        "fallback_causes_total": 1,
    }
    assert {name: await metric(router, name) for name in expected} == expected
    text = (await router.get("/metrics")).text
    assert 'fallback_causes_total{cause="handoff_failed"} 1.0' in text
    assert 'queued_tokens{role="prefill",worker="prefill-0"} 0.0' in text
    assert "loop_lag_seconds_bucket" in text


@pytest.mark.parametrize(
    ("sent", "counted"),
    [(["tier_failed"], "tier_failed"), ([], "unknown"), (["of_next_year"], "unknown")],
)
async def test_a_fallback_is_counted_under_the_cause_that_its_worker_sent(
    router, join, sent, counted
):
    (decoder,) = await join("both-0")
    text = "recomputed, because an entry fails authentication"
    response = await complete(router, decoder, fallbacks=[text], fallback_causes=sent)
    assert response.json()["kvfabric"]["fallback_causes"] == [counted]
    assert await metric(router, "fallback_causes_total") == 1
    assert f'fallback_causes_total{{cause="{counted}"}} 1.0' in (await router.get("/metrics")).text


@pytest.mark.parametrize(("given", "is_kept"), [("order 17", True), ("x" * 300, False)])
async def test_a_clients_request_id_is_kept(router, join, given, is_kept):
    (decoder,) = await join("both-0")
    response = await complete(router, decoder, {"x-request-id": given})
    assert (response.headers["x-request-id"] == given) == is_kept
    explained = await router.post("/cache/explain", json={"request_id": given})
    assert (explained.status_code == 200) == is_kept


async def test_a_requests_spans_join_its_clients_trace(router_with, join):
    spans = {}

    async def collect(request):
        export = ExportTraceServiceRequest.FromString(await request.read())
        spans.update((span.name, span) for span in export.resource_spans[0].scope_spans[0].spans)
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    _, decoder = await join("prefill-0", "decode-0")
    async with Server(app, host="127.0.0.1") as collector:
        tracer = Tracer(str(collector.make_url("/v1/traces")))
        router = await router_with({"traceparent": f"00-{TRACE}-{PARENT}-01"}, tracer)
        await complete(router, decoder, prefill="prefill-0", lane="tcp", timeline_ms=TIMELINE)
        await asyncio.to_thread(tracer.close)

    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    whole = spans.pop("router")
    assert whole.parent_span_id.hex() == PARENT
    assert list(spans) == ["prefill", "transfer", "decode"]
    for span in spans.values():
        assert span.parent_span_id == whole.span_id
        assert whole.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano


async def test_keys_change_without_a_restart_and_a_bad_file_changes_nothing(
    router_with, tmp_path, monkeypatch, caplog
):
    async def accepted():
        responses = {key: await router.get("/status", headers={"x-api-key": key}) for key in keys}
        return [key for key, response in responses.items() if response.status_code == 200]

    monkeypatch.setattr(access, "RELOAD_S", 0)
    keys = old, new = "the old key of the admin", "the key that follows it"
    path = tmp_path / "keys.toml"
    path.write_text(f'admin = "{old}"')
    router = await router_with(api_keys=str(path))
    assert await accepted() == [old]
    path.write_text(f'admin = "{new}"')
    assert await accepted() == [new]
    for spoil in (lambda: path.write_text("admin = "), lambda: path.write_text(""), path.unlink):
        spoil()
        assert await accepted() == [new]
    assert caplog.text.count("keeping the API keys") == 3


async def test_a_worker_is_drained_by_name(router, join):
    (worker,) = await join("both-0")
    assert (await router.post("/drain", json={"worker": "nobody"})).status_code == 400
    assert (await router.post("/drain", json={"worker": "both-0"})).status_code == 200
    await until(lambda: Drain() in worker.orders)
