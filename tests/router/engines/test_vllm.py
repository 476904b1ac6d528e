"""vLLM's client, against a server and workers that the test plays."""

import asyncio
import json
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Failed, FirstToken, Leaving, Loaded, Managed
from tests.router.engines.answers import chunks_of, metric
from tests.support import until

PAUSE_S = 0.2
USAGE = {"prompt_tokens": 4, "completion_tokens": 2}


class Exchange:
    """One request to the fake server, which the test answers piece by piece."""

    def __init__(self, request, body):
        self.body = body
        self.response = web.StreamResponse()
        self.ended = asyncio.Event()
        self._request = request

    async def write(self, text):
        await self.response.prepare(self._request)
        await self.response.write(text.encode())

    async def send_chunk(self, **chunk):
        await self.write(f"data: {json.dumps({'id': 'first', **chunk})}\n\n")

    async def send_token(self, token, finish_reason=None):
        choice = {"text": f"<{token}>", "token_ids": [token], "finish_reason": finish_reason}
        await self.send_chunk(choices=[choice | {"prompt_token_ids": [1, 2, 3, 4]}])

    async def end_stream(self, usage=USAGE):
        await self.send_chunk(choices=[], usage=usage)
        self.ended.set()

    async def answer(self, content, status=200):
        self.response.set_status(status)
        await self.write(json.dumps(content))
        self.ended.set()


@pytest.fixture
async def vllm():
    """A server whose `requests` are a queue of exchanges."""

    async def handle(request):
        if request.path.endswith("/render"):
            return web.json_response({"token_ids": [1, 2, 3, 4]})
        exchange = Exchange(request, await request.json())
        server.requests.put_nowait(exchange)
        await exchange.ended.wait()
        return exchange.response

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    async with Server(app, host="127.0.0.1") as server:
        server.requests = asyncio.Queue()
        server.url = f"http://127.0.0.1:{server.port}"
        yield server


@pytest.fixture
async def decoder(join, vllm):
    (worker,) = await join("both-0", url=vllm.url)
    return worker


def post(router, path="/v1/completions", **fields):
    return asyncio.create_task(router.post(path, json={"prompt": "Once", **fields}))


async def accept(worker, vllm):
    """Take the next request as a decoder does, up to its receipt."""
    job = await worker.next_job()
    worker.send(Loaded(job.job, Receipt(decode=worker.info.id, hits={"pool": 3})))
    return job, await vllm.requests.get()


async def assert_ttft_is_between_the_pauses(router, started):
    latency = time.monotonic() - started
    assert await metric(router, "ttft_seconds_count") == 1
    assert PAUSE_S <= await metric(router, "ttft_seconds_sum") <= latency - PAUSE_S


async def test_an_unstreamed_answer_has_the_ttft_that_its_decoder_reports(router, decoder, vllm):
    started = time.monotonic()
    response = post(router)
    job, exchange = await accept(decoder, vllm)
    await asyncio.sleep(PAUSE_S)
    decoder.send(FirstToken(job.job))
    await asyncio.sleep(2 * PAUSE_S)
    await exchange.answer({"usage": USAGE})
    answer = (await response).json()
    assert answer["usage"] == USAGE | {"prompt_tokens_details": {"cached_tokens": 3}}
    assert answer["kvfabric"]["decode"] == "both-0"
    await assert_ttft_is_between_the_pauses(router, started)


@pytest.mark.parametrize("flag", ["true", 1, "yes"])
async def test_a_stream_may_be_asked_for_as_vllm_allows(router, decoder, vllm, flag):
    response = post(router, stream=flag)
    _, exchange = await accept(decoder, vllm)
    await exchange.send_token(5, "stop")
    await exchange.end_stream()
    assert chunks_of(await response)[-1]["kvfabric"]["decode"] == "both-0"
    assert (await post(router, stream="perhaps")).json()["error"]["param"] == "stream"


async def test_a_fault_of_the_router_is_a_500_and_not_a_client_that_left(router, decoder, vllm):
    response = post(router, stream=True)
    _, exchange = await accept(decoder, vllm)
    await exchange.send_chunk(choices=["not an object"])
    exchange.ended.set()
    assert (await response).status_code == 500
    assert '"500"' in (await router.get("/metrics")).text


@pytest.mark.parametrize(("tokens", "ttfts"), [(1, 1), (2, 0)])
async def test_latency_is_ttft_only_for_an_answer_of_one_token(
    router, decoder, vllm, tokens, ttfts
):
    response = post(router)
    _, exchange = await accept(decoder, vllm)
    await exchange.answer({"usage": USAGE | {"completion_tokens": tokens}})
    await response
    assert await metric(router, "ttft_seconds_count") == ttfts
    assert await metric(router, "served_requests_total") == 1
    assert await metric(router, "cached_tokens_total") == 3


async def test_a_streams_ttft_ends_at_its_first_chunk(router, decoder, vllm):
    started = time.monotonic()
    response = post(router, stream=True)
    _, exchange = await accept(decoder, vllm)
    await asyncio.sleep(PAUSE_S)
    await exchange.send_token(5)
    await asyncio.sleep(2 * PAUSE_S)
    await exchange.send_token(6, "length")
    await exchange.end_stream()
    await response
    await assert_ttft_is_between_the_pauses(router, started)


async def test_events_before_the_first_token_do_not_end_the_ttft(router, decoder, vllm):
    names = ["response.created", "response.output_text.delta", "response.completed"]
    created, delta, completed = (f'event: {name}\ndata: {{"type":"{name}"}}\n\n' for name in names)
    started = time.monotonic()
    response = post(router, "/v1/responses", stream=True)
    _, exchange = await accept(decoder, vllm)
    await exchange.write(created)
    await asyncio.sleep(PAUSE_S)
    await exchange.write(delta)
    await asyncio.sleep(2 * PAUSE_S)
    await exchange.write(completed)
    exchange.ended.set()
    assert (await response).text.startswith(created + delta + completed.removesuffix("}\n\n"))
    await assert_ttft_is_between_the_pauses(router, started)


async def test_a_stream_moves_on_when_its_decoder_freezes(router, decoder, join, vllm):
    response = post(router, stream=True, max_tokens=2)
    job, exchange = await accept(decoder, vllm)
    await exchange.send_token(5)
    (second,) = await join("both-1", url=vllm.url)
    decoder.send(Failed(job.job, "it froze"))  # while its connection stays open

    _, resumed = await accept(second, vllm)
    assert (resumed.body["prompt"], resumed.body["max_tokens"]) == ("Once", 2)
    assert resumed.body["kv_transfer_params"]["kvfabric"]["answered"] == [5]
    await resumed.send_token(5)
    await resumed.send_token(6, "length")
    await resumed.end_stream()
    chunks = chunks_of(await response)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["<5>", "<6>"]
    assert USAGE.items() <= chunks[-1]["usage"].items()
    assert chunks[-1]["kvfabric"]["fallbacks"] == ["both-0 failed: it froze"]


async def test_a_stream_that_goes_on_differently_ends_in_an_error(router, decoder, join, vllm):
    response = post(router, stream=True, presence_penalty=1)
    _, exchange = await accept(decoder, vllm)
    (second,) = await join("both-1", url=vllm.url)
    await exchange.send_token(5)
    exchange.ended.set()
    _, exchange = await accept(second, vllm)
    await exchange.send_token(7)
    token, error = chunks_of(await response)
    assert token["choices"][0]["text"] == "<5>"
    assert error["error"]["message"] == (
        "The answer was cut off: both-0 failed: its stream ended early, and both-1 answered "
        "differently from its start."
    )


def event(name, **fields):
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n"


TOKEN = {"choices": [{"text": "a", "finish_reason": "stop"}]}
COMPLETION = f"data: {json.dumps(TOKEN)}\n\ndata: {json.dumps({'usage': USAGE})}\n\n"


@pytest.mark.parametrize("stage", ["no receipt", "no headers", "no token"])
@pytest.mark.parametrize(
    ("path", "is_streamed", "opening", "rest"),
    [
        ("/v1/completions", False, "{", '"usage": {}}'),
        ("/v1/completions", True, ": ping\n\n", COMPLETION),
        ("/v1/responses", True, event("response.created"), event("response.completed")),
        ("/v1/messages", True, ": ping\n\n", event("message_stop")),
    ],
    ids=["whole", "stream", "responses", "messages"],
)
async def test_a_request_that_has_sent_nothing_moves_when_its_decoder_leaves(
    router, decoder, join, vllm, stage, path, is_streamed, opening, rest
):
    response = post(router, path, stream=is_streamed, n=2)
    if stage == "no receipt":
        await decoder.next_job()
        exchange = await vllm.requests.get()
    else:
        _, exchange = await accept(decoder, vllm)
    if stage == "no token":
        await exchange.write(opening)
    (second,) = await join("both-1", url=vllm.url)
    decoder.send(Leaving())  # while its connection stays open

    _, exchange = await accept(second, vllm)
    await exchange.write(opening + rest)
    exchange.ended.set()
    answer = await response
    last = chunks_of(answer)[-1] if is_streamed else answer.json()
    assert last["kvfabric"]["fallbacks"] == ["both-0 failed: it left"]
    assert answer.text.count("event: response.created") <= 1


async def test_a_server_error_is_retried_and_a_refusal_passed_on(router, decoder, join, vllm):
    response = post(router)
    _, exchange = await accept(decoder, vllm)
    (second,) = await join("both-1", url=vllm.url)
    await exchange.answer({}, status=500)
    _, exchange = await accept(second, vllm)
    await exchange.answer({"error": {"message": "too long"}}, status=400)
    refusal = await response
    assert (refusal.status_code, refusal.json()) == (400, {"error": {"message": "too long"}})


async def test_a_failed_prefill_request_revokes_the_prefillers_job(router, join, vllm):
    prefiller, decoder = await join("prefill-0", "decode-0", url=vllm.url)
    response = post(router, max_tokens=9)
    job, first = await accept(decoder, vllm)
    second = await vllm.requests.get()
    prefill, decode = sorted([first, second], key=lambda exchange: exchange.body["max_tokens"])
    assert (prefill.body["max_tokens"], decode.body["max_tokens"]) == (1, 9)
    await prefill.answer({}, status=500)
    await until(lambda: job.job in prefiller.cancelled)
    await decode.answer({"usage": USAGE})
    assert (await response).json()["kvfabric"]["retries"] == 0


async def miss_of(router, decoder, vllm, receipt=None, **fields):
    response = post(router, **{"prompt": "Once upon a time. " * 4} | fields)
    job = await decoder.next_job()
    decoder.send(Loaded(job.job, receipt or Receipt()))
    await (await vllm.requests.get()).answer({"id": "cmpl-of-vllm", "usage": USAGE})
    return (await response).json()["kvfabric"]["miss"]


async def test_a_receipt_says_why_it_missed(router, decoder, vllm):
    for receipt, fields, miss in [
        (None, {}, "new"),
        (Receipt(hits={"pool": 64}), {}, None),
        (Receipt(miss="declined"), {}, "declined"),
        (None, {}, "evicted"),
        (None, {"cache_salt": "s"}, "new"),
        (None, {"model": "an adapter"}, "new"),
        (Receipt(recomputed_tokens=99), {"prompt": ["a batch", "is not read"]}, "new"),
    ]:
        assert await miss_of(router, decoder, vllm, receipt, **fields) == miss, fields


@pytest.mark.parametrize("model", ["m", "tuned"])
async def test_explain_tells_an_eviction_from_the_history(cluster, router, decoder, vllm, model):
    async def cause(*held, **narrowed):
        fields = {"prompt": "Once upon a time. " * 4, "model": model, **narrowed}
        response = asyncio.create_task(router.post("/cache/explain", json=fields))
        for tokens in held:
            row = {"tokens": tokens, "piece_tokens": 16, "shared_tokens": 0, "their_tokens": []}
            decoder.send(Managed((await decoder.next_job()).job, [row]))
        return (await response).json()["cause"]

    decoder.adapters["tuned"] = "its weights"
    await until(lambda: cluster.workers()[0].report.adapters)
    assert await cause(0) == "new"
    await miss_of(router, decoder, vllm, model=model)
    assert await cause(0) == await cause(0, 0, tier="pool") == "evicted"
    assert await cause(0, 64, tier="pool") == "new"  # Another tier has it still.


async def test_a_request_is_explained_by_the_id_that_vllm_gave_it(router, decoder, vllm):
    await miss_of(router, decoder, vllm)
    answer = await router.post("/cache/explain", json={"request_id": "cmpl-of-vllm"})
    assert (answer.json()["miss"], answer.json()["tokens"]) == ("new", 72)


async def test_tokens_that_go_straight_to_the_client_keep_their_order_and_are_resumed(
    router, join, vllm
):
    def event(token, finish_reason=None):
        choice = {"text": f"<{token}>", "finish_reason": finish_reason, "token_ids": [token]}
        return f"data: {json.dumps({'id': 'a', 'choices': [choice]}, separators=(',', ':'))}\n\n"

    first, second = await join("both-0", "both-1", url=vllm.url)
    response = post(router, stream=True)
    _, exchange = await accept(first, vllm)
    third = event(3)
    for piece in (
        event(0),
        event(1),
        event(2) + third[:20],
        third[20:],
        event(4) + event(5),
        event(6),
    ):
        await exchange.write(piece)
        await asyncio.sleep(0.01)
    first.leave()
    _, exchange = await accept(second, vllm)
    assert exchange.body["kv_transfer_params"]["kvfabric"]["answered"] == list(range(7))
    await exchange.write("".join(map(event, range(7))) + event(7, "stop"))
    await exchange.end_stream()
    chunks = chunks_of(await response)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == [f"<{n}>" for n in range(8)]
    assert "token_ids" not in str(chunks)


async def test_a_missing_prefiller_and_a_missing_receipt_each_have_their_cause(
    router, join, vllm, monkeypatch
):
    monkeypatch.setattr("kvfabric.router.engines.vllm.monitor.RECEIPT_WAIT_S", 0)
    await join("decode-0", url=vllm.url)
    response = post(router)
    await (await vllm.requests.get()).answer({"usage": USAGE})
    assert (await response).json()["kvfabric"]["fallback_causes"] == ["no_prefiller", "no_receipt"]
