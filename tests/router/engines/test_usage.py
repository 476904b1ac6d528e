"""The usage and the receipt on each route, when the decoder says that all was cached."""

import asyncio
import json

import pytest

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Failed, Loaded
from kvfabric.router.api.usage import CacheUse, correct_usage
from tests.router.engines.answers import chunks_of
from tests.router.engines.test_vllm import decoder, vllm  # noqa: F401

# ruff: noqa: F811

# Of the prompt's 100 tokens, 32 were cached, and 96 are in whole blocks.
CHAT = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 100}}
MESSAGE = {"input_tokens": 0, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 0}
TRUE_MESSAGE = {"input_tokens": 4, "cache_read_input_tokens": 32, "cache_creation_input_tokens": 64}
HI = [{"role": "user", "content": "Hi"}]


def response_usage(prompts, cached, written):
    details = {"cached_tokens": sum(cached), "cache_write_tokens": written}
    details |= {"input_tokens_per_turn": prompts, "cached_tokens_per_turn": cached}
    return {"input_tokens": sum(prompts), "input_tokens_details": details}


@pytest.mark.parametrize(
    ("engines", "true"),
    [
        (
            {"prompt_tokens": 100, "prompt_tokens_details": None},
            {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 32}},
        ),
        (
            {"prompt_tokens": 100, "prompt_tokens_details": {"created_cache_tokens": 0}},
            {
                "prompt_tokens": 100,
                "prompt_tokens_details": {"cached_tokens": 32, "created_cache_tokens": 64},
            },
        ),
        (MESSAGE, TRUE_MESSAGE),
        (TRUE_MESSAGE, TRUE_MESSAGE),
        ({"input_tokens": 100}, {"input_tokens": 68, "cache_read_input_tokens": 32}),
        (response_usage([100], [100], 0), response_usage([100], [32], 64)),
        (response_usage([100, 150], [100, 112], 32), response_usage([100, 150], [32, 112], 96)),
    ],
)
def test_each_apis_usage_is_corrected(engines, true):
    usage = json.loads(json.dumps(engines))
    correct_usage(usage, CacheUse(cached_tokens=32, block_tokens=16))
    assert usage == true


def stream(router, path, **fields):
    return asyncio.create_task(router.post(path, json={"stream": True, **fields}))


def receipt(worker, job, cached=32):
    worker.send(Loaded(job.job, Receipt(decode=worker.info.id, hits={"pool": cached})))


async def send_events(exchange, *events):
    for event in events:
        await exchange.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n")


def names_in(response):
    lines = response.text.splitlines()
    return [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]


async def test_a_stream_of_messages_waits_for_a_late_receipt(router, decoder, vllm):
    response = stream(router, "/v1/messages", messages=HI, max_tokens=1)
    job, exchange = await decoder.next_job(), await vllm.requests.get()
    events = [
        {"type": "message_start", "message": {"id": "m", "usage": MESSAGE}},
        {"type": "content_block_delta", "delta": {"text": "a"}},
        {"type": "message_delta", "usage": MESSAGE},
        {"type": "message_stop"},
    ]
    await send_events(exchange, *events)
    exchange.ended.set()
    await asyncio.sleep(0.05)
    receipt(decoder, job)
    start, text, end, stop = chunks_of(await response)
    assert (start["message"]["usage"], text, end["usage"]) == (
        TRUE_MESSAGE,
        events[1],
        TRUE_MESSAGE,
    )
    assert stop["kvfabric"]["hits"] == {"pool": 32}
    assert names_in(await response) == [event["type"] for event in events]


async def test_a_response_starts_over_until_it_has_a_token(router, decoder, join, vllm):
    response = stream(router, "/v1/responses", input="Hi")
    job, exchange = await decoder.next_job(), await vllm.requests.get()
    receipt(decoder, job)
    await send_events(exchange, {"type": "response.created", "response": {"id": "first"}})
    (second,) = await join("both-1", url=vllm.url)
    decoder.send(Failed(job.job, "it froze"))

    job, exchange = await second.next_job(), await vllm.requests.get()
    receipt(second, job, cached=96)  # which the first attempt has left behind
    await send_events(
        exchange,
        {"type": "response.created", "response": {"id": "second"}},
        {"type": "response.incomplete", "response": {"usage": response_usage([100], [100], 0)}},
    )
    exchange.ended.set()
    created, last = chunks_of(await response)
    assert created["response"]["id"] == "second"
    assert last["response"]["usage"] == response_usage([100], [32], 64)
    assert (last["kvfabric"]["retries"], last["kvfabric"]["hits"]) == (1, {"pool": 32})


@pytest.mark.parametrize("ending", [[], [{"type": "error", "error": {"message": "no memory"}}]])
async def test_a_message_that_is_cut_off_ends_in_an_error_event(router, decoder, vllm, ending):
    response = stream(router, "/v1/messages", messages=HI, max_tokens=9)
    job, exchange = await decoder.next_job(), await vllm.requests.get()
    receipt(decoder, job)
    await send_events(exchange, {"type": "message_start", "message": {"id": "m"}}, *ending)
    exchange.ended.set()
    assert names_in(await response) == ["message_start", "error"]
    assert "cut off" in chunks_of(await response)[-1]["error"]["message"]


@pytest.mark.parametrize("include_usage", [True, False])
async def test_continuous_usage_is_true_and_needs_include_usage(
    router, decoder, vllm, include_usage
):
    options = {"include_usage": include_usage, "continuous_usage_stats": True}
    response = stream(router, "/v1/chat/completions", messages=HI, stream_options=options)
    job, exchange = await decoder.next_job(), await vllm.requests.get()
    receipt(decoder, job)
    assert exchange.body["stream_options"].get("continuous_usage_stats", False) == include_usage
    await exchange.send_chunk(choices=[{"delta": {"role": "assistant"}}], usage=CHAT)
    await exchange.send_chunk(choices=[{"delta": {}, "finish_reason": "stop"}], usage=CHAT)
    await exchange.end_stream(CHAT)
    details = [chunk["usage"]["prompt_tokens_details"] for chunk in chunks_of(await response)]
    assert details == [{"cached_tokens": 32}] * (3 if include_usage else 2)
