"""Streams that go on at another decoder, each compared with the same stream unbroken."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvfabric.router.errors import AnswerDiverged
from tests.e2e.processes import Up
from tests.engines.vllm.scripted import PARSERS, TOOLS, save_scripted_model
from tests.engines.vllm.servers import SIZES, SMALL, START_S, counting, metric
from tests.engines.vllm.streams import assembled, assert_same_answer, broken_stream, path_of, stream
from tests.models import random_prompt
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)

TEXT = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 24}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 24}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
LETTERS = list(range(64, 90))
CONTINUED = {
    "half characters": TEXT,
    "token ids": TEXT | {"return_token_ids": True},
    "allowed tokens": TEXT | {"allowed_token_ids": LETTERS, "repetition_penalty": 1.3},
    "logprobs 0": TEXT | {"logprobs": 0},
    "logprobs 3": TEXT | {"logprobs": 3},
    "chat logprobs": CHAT | {"logprobs": True, "top_logprobs": 2},
    "min_tokens": TEXT | {"min_tokens": 12, "logit_bias": {"256": 50}},
    "batched chunks": TEXT | {"stream_interval": 3},
    "reasoning and tools": CHAT | {"tools": TOOLS},
    "strict tools": CHAT | {"tools": TOOLS, "parallel_tool_calls": False},
    "a grammar": TEXT | {"structured_outputs": {"regex": "[a-f]{6}-[0-9]{6}-[x-z]{4}"}},
    "a grammar after reasoning": TEXT
    | {"prompt": "<think>", "structured_outputs": {"regex": "[a-f]{6}-[0-9]{6}"}},
    "json": CHAT | NO_THINKING | {"response_format": {"type": "json_object"}},
    "seed": TEXT | {"temperature": 1, "seed": 7},
}
GENERATED_AGAIN = {
    "penalties": TEXT | {"presence_penalty": 1, "frequency_penalty": 1},
    "bad words": TEXT | {"bad_words": ["ab"]},
    "choices": TEXT | {"n": 2, "temperature": 1, "seed": 7},
    "batch": TEXT | {"prompt": ["One", "Two"]},
    "echo": TEXT | {"echo": True},
    "hidden reasoning": CHAT | {"tools": TOOLS, "include_reasoning": False},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = save_scripted_model(tmp_path_factory.mktemp("scripted"))
    pools = ["--engine=vllm", "--prefill=0", "--decode=2", *SIZES, "--kv-memory=64MiB"]
    pools += ["--policy=round-robin"]  # By cost, a decoder that was slow once may get no stream.
    with Up(model, *pools, "--", *SMALL, *PARSERS, "--max-num-seqs=16", timeout=START_S) as cluster:
        yield cluster


def client_of(cluster, name):
    url = eventually(lambda: cluster.workers().get(name), START_S)["url"]
    return httpx.Client(base_url=url, timeout=120, trust_env=False)


@pytest.fixture
def decoder(cluster):
    with client_of(cluster, "decode-0") as http:
        yield http


@pytest.mark.parametrize("case", CONTINUED | GENERATED_AGAIN)
def test_a_stream_broken_again_and_again_is_the_unbroken_one(decoder, case):
    fields = (CONTINUED | GENERATED_AGAIN)[case]
    unbroken = stream(decoder, fields)
    stride = 1 if case in CONTINUED else len(unbroken) // 3
    cuts = range(1, len(unbroken) - 2, stride)
    assert_same_answer(broken_stream(decoder, fields, cuts), unbroken)


def test_the_scripted_model_reasons_and_calls_tools(decoder):
    answer = assembled(stream(decoder, CONTINUED["reasoning and tools"]))
    assert "".join(answer[0, "reasoning"]) == "~Rain~ or~ sun?"
    assert json.loads("".join(answer[0, "arguments of call 0"])) == {"city": "Oslo", "days": 2}
    assert json.loads("".join(answer[0, "arguments of call 1"])) == {"city": "Riga"}


@pytest.mark.parametrize("is_included", [False, True])
def test_a_stop_string_is_found_across_the_break(decoder, is_included):
    fields = TEXT | {"allowed_token_ids": LETTERS}
    stop = "".join(assembled(stream(decoder, fields))[0, "text"])[12:18]
    fields |= {"stop": [stop], "include_stop_str_in_output": is_included}
    unbroken = stream(decoder, fields)
    assert assembled(unbroken)[0, "stop_reason"] == [stop]
    assert_same_answer(broken_stream(decoder, fields, range(1, len(unbroken) - 2)), unbroken)


@pytest.mark.parametrize("case", ["logprobs 3", "a grammar", "chat logprobs"])
def test_a_sampled_stream_goes_on_from_its_tokens(decoder, case):
    fields = CONTINUED[case] | {"temperature": 2, "return_token_ids": True}
    answer = assembled(broken_stream(decoder, fields, [3, 9]))
    assert len(answer[0, "token_ids"]) == answer["usage"]["completion_tokens"]


def test_a_sampled_stream_that_cannot_go_on_exactly_is_not_spliced(decoder):
    fields = GENERATED_AGAIN["penalties"] | {"temperature": 2, "ignore_eos": True}
    with pytest.raises(AnswerDiverged):
        broken_stream(decoder, fields, [10])


@pytest.mark.parametrize("answered", [[10**6], [-1], "text", [1] * 2048])
def test_tokens_that_cannot_have_been_answered_are_ignored(decoder, answered):
    params = {"kv_transfer_params": {"kvfabric": {"answered": answered}}}
    assert_same_answer(stream(decoder, TEXT | params), stream(decoder, TEXT))


def test_the_answered_tokens_are_handed_over_with_the_prompt(cluster, decoder):
    fields = TEXT | {"prompt": random_prompt(200, 0), "ignore_eos": True, "return_token_ids": True}
    answered = assembled(stream(decoder, fields))[0, "token_ids"][:20]
    fields |= {"cache_salt": "new to both"}
    asking = {"do_remote_decode": True, "kvfabric": {"answered": answered}}
    with client_of(cluster, "decode-1") as prefiller:
        body = fields | {"max_tokens": 1, "kv_transfer_params": asking}
        offer = prefiller.post("/v1/completions", json=body).json()["kv_transfer_params"]
    offer["kvfabric"]["answered"] = answered
    url = str(decoder.base_url)
    generated = metric(url, "vllm:generation_tokens_total")
    with counting(url, transferred=220, computed=0):
        resumed = stream(decoder, fields | {"kv_transfer_params": offer})
    assert eventually(lambda: metric(url, "vllm:generation_tokens_total") - generated == 4)
    assert_same_answer(resumed, stream(decoder, fields | {"cache_salt": "another"}))


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_streams_through_the_router_outlive_their_decoder(cluster, decoder, fault):
    long = {"max_tokens": 120, "ignore_eos": True, "stop": ["never said"]}
    cases = ["allowed tokens", "logprobs 0", "chat logprobs", "reasoning and tools", "penalties"]
    requests = [(CONTINUED | GENERATED_AGAIN)[case] | long for case in cases for _ in range(2)]
    with ThreadPoolExecutor(len(requests)) as threads:
        unbroken = list(threads.map(lambda fields: stream(decoder, fields), requests))
        cluster.wait_for("decode-0", "decode-1")
        group = os.getpgid(cluster.workers()["decode-1"]["pid"])
        all_have_begun = threading.Barrier(len(requests), lambda: os.killpg(group, fault), 60)

        def through_router(fields):
            body = fields | {"stream": True, "stream_options": {"include_usage": True}}
            chunks = []
            with cluster.http.stream("POST", path_of(fields), json=body) as response:
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        chunks.append(json.loads(line.removeprefix("data: ")))
                        if len(chunks) == 5:
                            all_have_begun.wait()
            return chunks

        try:
            answers = list(threads.map(through_router, requests))
        finally:
            if fault == signal.SIGSTOP:
                os.killpg(group, signal.SIGCONT)
    for answer, expected in zip(answers, unbroken, strict=True):
        # A busy vLLM puts several tokens in a chunk, and that changes its count of reasoning.
        for chunks in (answer, expected):
            chunks[-1]["usage"].pop("completion_tokens_details", None)
        assert_same_answer(answer, expected)
    assert sum(answer[-1]["kvfabric"]["retries"] for answer in answers) >= 2
    cluster.wait_for("decode-0", "decode-1", timeout=START_S)
