"""Real vLLM servers behind a stand-in for llm-d's sidecar."""

import contextlib
import json

import pytest

from tests.engines.dynamo import sidecar
from tests.engines.vllm.servers import counting, greedy, metric, vllm
from tests.models import random_prompt
from tests.support import eventually, free_port

pytestmark = pytest.mark.timeout(900)
in_both_protocols = pytest.mark.parametrize("protocol", [sidecar.nixlv2, sidecar.offloading])

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def pair(model, plain):
    """A whole prompt is one step, so only layers can stream. As in llm-d, both have any role."""
    with contextlib.ExitStack() as stack:
        servers = []
        for port in free_port(), free_port():
            settings = {"peer_port": port, "host_cache": "64MiB", "cache_service": "off"}
            server = vllm(model, "kv_both", "--max-num-batched-tokens", 2048, **settings)
            server.peer_port = port
            servers.append(stack.enter_context(server))
        plain.wait_until_healthy()
        yield [server.wait_until_healthy() for server in servers]


def body_of(server, **fields):
    common = {"model": server.model, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    return common | fields


def tokens_in(response):
    return [choice["token_ids"] for choice in response.json()["choices"]]


@in_both_protocols
@pytest.mark.parametrize("length", [1, 100, 1900])
def test_the_tokens_are_plain_vllms_and_the_kv_has_moved(pair, plain, protocol, length):
    prompt, decoder = random_prompt(length, len(protocol.__name__)), pair[1]
    with counting(decoder.url, transferred=length * (length > 1), computed=length == 1):
        response = protocol(*pair, COMPLETIONS, body_of(decoder, prompt=prompt))
    assert tokens_in(response) == [greedy(plain, prompt)]


@in_both_protocols
def test_layers_stream_only_if_both_sides_get_the_request_at_once(pair, protocol):
    decoder = pair[1]
    before = metric(decoder.url, "vllm:kvfabric_streamed_loads_total")
    for seed in range(5):  # On a busy machine, a decoder may be too late for one.
        prompt = random_prompt(2000, 100 * len(protocol.__name__) + seed)
        with counting(decoder.url, transferred=2000, computed=0):
            protocol(*pair, COMPLETIONS, body_of(decoder, prompt=prompt))
    streamed = metric(decoder.url, "vllm:kvfabric_streamed_loads_total") - before
    print(f"{streamed:.0f} of 5 loads have streamed")
    assert bool(streamed) is (protocol is sidecar.offloading)


@pytest.mark.parametrize("protocol", [sidecar.offloading, sidecar.nixlv2])
def test_a_streamed_chat_with_two_choices(pair, plain, protocol):
    messages = [{"role": "user", "content": protocol.__name__ * 40}]
    body = body_of(plain, messages=messages, n=2, temperature=1, seed=1, stream=True)

    def tokens_by_choice(response):
        lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
        choices = [choice for line in lines for choice in json.loads(line)["choices"]]
        return [
            [token for c in choices if c["index"] == index for token in c.get("token_ids") or ()]
            for index in range(2)
        ]

    before = metric(pair[1].url, "vllm:kvfabric_transfer_bytes_total")
    ours = tokens_by_choice(protocol(*pair, "/v1/chat/completions", body))
    assert all(ours) and ours == tokens_by_choice(
        plain.http.post("/v1/chat/completions", json=body)
    )
    assert metric(pair[1].url, "vllm:kvfabric_transfer_bytes_total") > before
    if protocol is sidecar.offloading:  # In nixlv2, the offer that the reply leaves out lapses.
        eventually(lambda: not metric(pair[0].url, "vllm:kv_cache_usage_perc"), 10)


@in_both_protocols
def test_a_prefiller_pulls_what_a_decoder_has_generated(pair, plain, protocol):
    prefiller, decoder = pair
    prompt = random_prompt(500, 1000 + len(protocol.__name__))
    history = prompt + greedy(decoder, prompt, 40, ignore_eos=True)
    body = body_of(decoder, prompt=history + random_prompt(60, 0))
    with counting(prefiller.url, transferred=512, computed=88):
        response = protocol(*pair, COMPLETIONS, body, source=decoder)
    assert tokens_in(response) == [greedy(plain, body["prompt"])]


def test_a_server_that_does_both_jobs_pulls_only_its_own_salts_prefix(pair, plain):
    source, server = pair
    prompt = random_prompt(600, 2000)
    greedy(source, prompt, cache_salt="theirs")
    for salt, pulled in ("ours", 0), ("theirs", 512):
        body = body_of(server, prompt=prompt, cache_salt=salt)
        with counting(server.url, transferred=pulled, computed=600 - pulled):
            response = sidecar.decode_only(server, COMPLETIONS, body, source)
        assert tokens_in(response) == [greedy(plain, prompt)]
