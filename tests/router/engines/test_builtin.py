"""The built-in engine's client, against workers that the test plays."""

import asyncio
import time

import pytest

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Failed, Output
from tests.router.engines.answers import chunks_of, metric
from tests.support import until

PAUSE_S = 0.2


def post(router, **fields):
    return asyncio.create_task(router.post("/v1/completions", json={"prompt": "Once", **fields}))


@pytest.mark.parametrize("fault", ["the decoder fails", "a token is lost"])
async def test_a_stream_resumes_in_the_middle_of_a_character(router, join, tokenizer, fault):
    tokens = await tokenizer.encode("a€b", 100)
    (first,) = await join("both-0")
    response = post(router, stream=True)
    job = await first.next_job()
    (second,) = await join("both-1")
    first.send(Output(job.job, 0, tokens[0], None, Receipt(decode="both-0")))
    first.send(Output(job.job, 1, tokens[1], None, None))
    if fault == "the decoder fails":
        first.send(Failed(job.job, "it crashed"))
    else:
        first.send(Output(job.job, 3, tokens[3], None, None))

    resumed = await second.next_job()
    assert (resumed.generated, resumed.sampling) == (tokens[:2], job.sampling)
    second.send(Output(resumed.job, 2, tokens[2], None, Receipt(decode="both-1")))
    second.send(Output(resumed.job, 3, tokens[3], None, None))
    second.send(Output(resumed.job, 4, tokens[4], "length", None))
    chunks = chunks_of(await response)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["a", "", "", "€", "b"]
    assert (chunks[-1]["kvfabric"]["decode"], chunks[-1]["kvfabric"]["retries"]) == ("both-1", 1)
    assert chunks[-1]["usage"]["completion_tokens"] == 5


async def test_a_failed_attempt_frees_its_prefiller_at_once(cluster, router, join):
    prefiller, decoder = await join("prefill-0", "decode-0")
    response = post(router)
    job = await decoder.next_job()
    decoder.send(Failed(job.job, "it crashed"))
    assert (await response).status_code == 503
    assert cluster.worker("prefill-0").grace_ticks == {}
    await until(lambda: job.job in prefiller.cancelled)


@pytest.mark.parametrize("stream", [False, True])
async def test_ttft_ends_at_the_first_token(router, join, stream):
    (decoder,) = await join("both-0")
    started = time.monotonic()
    response = post(router, stream=stream)
    job = await decoder.next_job()
    await asyncio.sleep(PAUSE_S)
    decoder.send(Output(job.job, 0, 1, None, Receipt()))
    await asyncio.sleep(2 * PAUSE_S)
    decoder.send(Output(job.job, 1, 1, "length", None))
    await response
    latency = time.monotonic() - started
    assert PAUSE_S <= await metric(router, "ttft_seconds_sum") <= latency - PAUSE_S


async def test_a_developer_speaks_as_the_system_in_its_place(router, join):
    (decoder,) = await join("both-0")
    prompts = []
    for late in ("developer", "system"):
        messages = [{"role": role, "content": "x"} for role in ("system", "user", late, "user")]
        body = {"messages": messages, "max_tokens": 1}
        response = asyncio.create_task(router.post("/v1/chat/completions", json=body))
        job = await decoder.next_job()
        prompts.append(job.prompt.tokens)
        decoder.send(Output(job.job, 0, 65, "length", Receipt(decode="both-0")))
        assert (await response).status_code == 200
    assert prompts[0] == prompts[1]
