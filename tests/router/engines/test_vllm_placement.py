"""Which of vLLM's workers get a request, when some lack its adapter or have hung."""

import asyncio

import pytest

from tests.router.engines.test_vllm import accept, post, vllm  # noqa: F401
from tests.support import until

ANSWER = {"choices": [{"text": "a"}], "usage": {"prompt_tokens": 4, "completion_tokens": 1}}


@pytest.fixture
def server(vllm):  # noqa: F811
    return vllm


async def receipt_from(worker, server, response):
    _, exchange = await accept(worker, server)
    await exchange.answer(ANSWER)
    return (await asyncio.wait_for(response, 30)).raise_for_status().json()["kvfabric"]


async def test_a_request_goes_to_the_workers_that_have_its_adapter(router, cluster, join, server):
    *_, owner = await join("prefill-0", "decode-0", "decode-1", url=server.url)
    owner.adapters = {"tuned": "its content"}
    await until(lambda: cluster.adapter_named("tuned").content)
    for _ in range(3):
        receipt = await receipt_from(owner, server, post(router, model="tuned"))
        assert (receipt["prefill"], receipt["decode"]) == (None, "decode-1")


async def test_prefillers_answer_only_while_the_last_decoder_hangs(router, cluster, join, server):
    prefiller, decoder = await join("prefill-0", "decode-0", url=server.url)
    decoder.leave("its rank 0 does not answer")
    await until(lambda: len(cluster.workers()) == 1)
    receipt = await receipt_from(prefiller, server, post(router))
    assert receipt["fallbacks"] == ["a prefill worker answered, because no decoder is well"]
    assert receipt["fallback_causes"] == ["no_decoder"]
    assert (await router.get("/health")).status_code == 503

    (decoder,) = await join("decode-1", url=server.url)
    assert (await router.get("/health")).status_code == 200
    decoder.leave()
    await until(lambda: len(cluster.workers()) == 1)
    assert (await post(router)).status_code == 503
