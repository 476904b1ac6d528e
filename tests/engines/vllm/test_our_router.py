"""Behind our router."""

import contextlib
import json
import os
import signal
import subprocess
import time

import httpx
import openai
import psutil
import pytest

from tests.e2e.processes import Client, Command, Up, is_gone
from tests.engines.vllm.differential import Requests, ask, check
from tests.engines.vllm.servers import BIN, SIZES, SMALL, START_S, counting, greedy, metric, vllm
from tests.models import random_prompt
from tests.support import eventually, free_port, kvfabric

pytestmark = pytest.mark.timeout(900)

DECODERS = ("decode-0", "decode-1")
HELLO = [{"role": "user", "content": "Tell me about lighthouses. " * 8}]


@pytest.fixture(scope="module")
def plain(model):
    with vllm(model) as server:
        yield server


@pytest.fixture(scope="module")
def running(model, plain):
    options = ["--engine", "vllm", "--decode", 2, *SIZES, "--kv-memory", "64MiB", "--", *SMALL]
    with Up(model, *options, timeout=START_S) as cluster:
        plain.wait_until_healthy()
        yield cluster
        family = psutil.Process(cluster.process.pid).children(recursive=True)
        cluster.process.kill()
        eventually(lambda: all(map(is_gone, family)), 60)


def wait_until_recovered(cluster, *needed):
    """Some tests kill workers. The router drops those, and the launcher starts them again."""

    def is_alive(worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not is_gone(psutil.Process(worker["pid"]))

    def has_recovered():
        workers = cluster.workers()
        return workers.keys() >= set(needed) and all(map(is_alive, workers.values()))

    eventually(has_recovered, START_S)


@pytest.fixture
def cluster(running):
    wait_until_recovered(running, "prefill-0", *DECODERS)
    return running


def fallbacks(cluster):
    return metric(cluster.url, "kvfabric_fallbacks_total")


def requests_at_decoders(cluster):
    urls = [cluster.workers()[name]["url"] for name in DECODERS]
    return sum(metric(url, "vllm:request_success_total") for url in urls)


def test_the_tokens_are_those_of_one_plain_vllm_and_the_kv_streams(cluster, plain):
    prompt = random_prompt(2000, 0)
    decoders = [cluster.workers()[name]["url"] for name in DECODERS]
    with counting(*decoders, transferred=2000, computed=0):
        tokens, receipt, cached = cluster.complete(prompt)
    assert tokens == greedy(plain, prompt)
    assert (receipt["prefill"], receipt["lane"], receipt["fallbacks"]) == ("prefill-0", "cma", [])
    assert (receipt["transferred_tokens"], receipt["recomputed_tokens"], cached) == (2000, 1, 0)
    assert receipt["timeline_ms"]["first_read"] < receipt["timeline_ms"]["prefilled"]


def test_a_launched_server_answers_only_below_the_url_that_an_admin_sees(cluster):
    url = httpx.URL(cluster.workers()["decode-0"]["url"])
    body = {"prompt": "Hi", "max_tokens": 1}
    with httpx.Client(base_url=url.copy_with(path="/"), timeout=120, trust_env=False) as stranger:
        routes = stranger.get(f"{url}/openapi.json").json()["paths"]
        assert {"/invocations", "/v1/completions"} <= set(routes)
        for path in {*routes, "/openapi.json", f"{url.path[:-1]}/version"} - {
            "/health",
            "/metrics",
        }:
            for method in ("GET", "POST", "OPTIONS"):
                assert stranger.request(method, path, json=body).status_code == 403, path
        assert stranger.get("/health").is_success and stranger.get("/metrics").is_success
        assert stranger.post(f"{url}/v1/completions", json=body).is_success
        assert url.path[1:] not in stranger.get("/metrics").text + cluster.output()


def test_cached_prefixes_are_reported_and_draw_their_requests(cluster):
    prefix = random_prompt(640, 1)
    first = cluster.complete([*prefix, 1])[1]
    cluster.wait_until_idle()
    cluster.wait_for_reports()
    _, receipt, cached = cluster.complete([*prefix, 2, 3])
    assert (cached, receipt["transferred_tokens"], receipt["decode"]) == (640, 2, first["decode"])
    assert cluster.last_decision()["cached_tokens"] == 640


def test_what_a_decoder_generated_is_in_the_hosts_cache_for_the_next_turn(cluster, plain):
    answer = cluster.complete(prompt := random_prompt(100, 5), 700, ignore_eos=True)[0]
    cluster.wait_until_idle()
    turn = [*prompt, *answer, *random_prompt(300, 6)]
    assert cluster.cache.lookup(tokens=turn)["cached_tokens"] == 768
    before = requests_at_decoders(cluster)
    with counting(cluster.workers()["prefill-0"]["url"], transferred=768, computed=1100 - 768):
        tokens, receipt, cached = cluster.complete(turn)
    cluster.wait_until_idle()
    assert eventually(lambda: requests_at_decoders(cluster) - before) == 1
    assert (cached, receipt["hits"]["host"], receipt["fallbacks"]) == (768, 768, [])
    assert tokens == greedy(plain, turn)


def test_the_openai_surface_passes_through(cluster, plain):
    before = fallbacks(cluster)
    options = {"model": cluster.model, "temperature": 0, "max_tokens": 6, "messages": HELLO}
    expected = plain.openai.chat.completions.create(**options).choices[0].message.content
    chunks = list(cluster.openai.chat.completions.create(**options, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[-1].kvfabric["transferred_tokens"] > 0 and chunks[-1].usage.completion_tokens == 6
    answer = cluster.openai.chat.completions.create(
        **options | {"temperature": 1}, n=3, logprobs=True, presence_penalty=0.5
    )
    assert len(answer.choices) == 3 and answer.choices[2].logprobs.content
    response = cluster.openai.responses.create(model=cluster.model, input="Hi", max_output_tokens=4)
    assert response.kvfabric["transferred_tokens"] > 0
    batch = cluster.openai.completions.create(
        model=cluster.model, prompt=["a b", "c d"], max_tokens=2
    )
    assert len(batch.choices) == 2
    assert [card.id for card in cluster.openai.models.list()] == [cluster.model]
    assert cluster.http.post("/tokenize", json={"prompt": "abc"}).json()["count"] == 3
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        cluster.openai.completions.create(model=cluster.model, prompt="x" * 5000)
    with pytest.raises(openai.NotFoundError):
        cluster.openai.completions.create(model="another", prompt="x y")
    cluster.wait_until_idle()
    assert fallbacks(cluster) == before + 1  # the batch's


def test_varied_requests_on_every_route_get_the_answers_of_one_plain_vllm(cluster, plain):
    for case in Requests(cluster.model, seed=0).generating(60):
        check(cluster, case, ask(plain, case))


def test_a_streamed_response_with_a_wrong_grammar_is_told_so(cluster):
    body = {"input": "Hi", "stream": True, "structured_outputs": {"regex": "("}}
    response = cluster.http.post("/v1/responses", json=body)
    assert response.status_code == 400 and "regex" in response.text.lower(), response.text


@pytest.mark.parametrize("wrap", [lambda params: params, lambda params: {"vllm_xargs": params}])
def test_a_clients_own_transfer_params_are_refused(cluster, wrap):
    body = {"prompt": "hi", **wrap({"kv_transfer_params": {"do_remote_prefill": True}})}
    response = cluster.http.post("/v1/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "kv_transfer_params")


def test_an_unstreamed_answers_ttft_ends_at_its_first_token(cluster):
    before = metric(cluster.url, "kvfabric_ttft_seconds_sum")
    started = time.monotonic()
    cluster.complete(random_prompt(50, 7), 400, ignore_eos=True)
    latency = time.monotonic() - started
    ttft = eventually(lambda: metric(cluster.url, "kvfabric_ttft_seconds_sum") - before)
    assert ttft < latency / 2


def test_a_client_that_leaves_frees_its_blocks(cluster):
    with cluster.unread_request(prompt=random_prompt(1000, 2), max_tokens=1000, ignore_eos=True):
        eventually(lambda: any(w["blocks"]["in_use"] for w in cluster.workers().values()))
    cluster.wait_until_idle()


def test_vllm_bench_serve_has_no_failed_request(cluster, tmp_path):
    load = "--dataset-name random --num-prompts 40 --random-input-len 300 --random-output-len 16"
    target = ["--base-url", cluster.url, "--model", cluster.model, "--ignore-eos"]
    saving = ["--save-result", "--result-dir", tmp_path, "--result-filename", "result.json"]
    before = fallbacks(cluster)
    subprocess.run([BIN / "vllm", "bench", "serve", *load.split(), *target, *saving], check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["failed"]) == (40, 0)
    assert fallbacks(cluster) == before


def test_doctor_probes_each_link(cluster):
    links = json.loads(kvfabric("doctor", "--url", cluster.url, "--json").stdout)["links"]
    assert [(link["decode"], link["works"]) for link in links] == [
        ("decode-0", True),
        ("decode-1", True),
    ]


def test_a_dead_prefiller_costs_no_error(cluster, plain):
    os.killpg(cluster.workers()["prefill-0"]["pid"], signal.SIGKILL)
    prompt = random_prompt(300, 3)
    tokens, receipt, _ = cluster.complete(prompt)
    assert tokens == greedy(plain, prompt)
    assert (receipt["recomputed_tokens"], len(receipt["fallbacks"])) == (300, 1)


def test_a_stream_whose_decoder_dies_goes_on_at_another(running, plain):
    cluster = running
    wait_until_recovered(cluster, *DECODERS)  # it need not wait for a prefiller to start again
    options = {"model": cluster.model, "temperature": 0, "max_tokens": 300, "messages": HELLO}
    options["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    tokens, workers, killed = [], cluster.workers(), None
    for chunk in cluster.openai.chat.completions.create(**options, stream=True):
        if len(tokens) >= 20 and not killed:  # vLLM may put several tokens in one chunk
            killed = cluster.last_decision()["decode"]
            os.killpg(workers[killed]["pid"], signal.SIGKILL)
        tokens += getattr(chunk.choices[0], "token_ids", None) or []
    assert tokens == plain.openai.chat.completions.create(**options).choices[0].token_ids
    assert (chunk.kvfabric["retries"], chunk.usage.completion_tokens) == (1, 300)


def test_running_servers_join_by_naming_the_router_and_finish_their_streams_on_sigterm(
    model, plain
):
    port, control = free_port(), free_port()
    joining = {
        "router": f"127.0.0.1:{control}",
        "env": {"KVFABRIC_SECRET": "sixteen letters or more"},
    }
    ports = ["--port", port, "--control-port", control]
    with (
        vllm(model, "kv_producer", id="p", **joining) as prefiller,
        vllm(model, "kv_consumer", "--shutdown-timeout=120", id="d", **joining) as decoder,
        Command("router", "--model", model, *ports, env=joining["env"]),
    ):
        client, prompt = Client(port, model), random_prompt(200, 4)
        client.wait_for("p", "d", timeout=START_S)
        tokens, receipt, _ = client.complete(prompt)

        extras = {"ignore_eos": True}
        chunks = client.openai.completions.create(
            model=model, prompt="go", max_tokens=1000, stream=True, extra_body=extras
        )
        next(chunks)
        decoder.process.terminate()
        eventually(lambda: client.workers()["d"]["draining"])
        *_, last = chunks
        assert (last.usage.completion_tokens, last.kvfabric["retries"]) == (1000, 0)
        assert kvfabric("drain", "p", "--url", client.url).returncode == 0
        assert (decoder.process.wait(60), prefiller.process.wait(60)) == (0, 0)
    assert (tokens, receipt["transferred_tokens"]) == (
        greedy(plain.wait_until_healthy(), prompt),
        200,
    )
