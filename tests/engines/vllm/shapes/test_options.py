"""Adapters, an API key, MultiConnector and sleep, all on one pair of servers."""

import pytest

from tests.engines.vllm.adapters import train
from tests.engines.vllm.servers import counting, greedy, metric, vllm
from tests.engines.vllm.shapes.fleet import Fleet
from tests.models import random_prompt
from tests.support import eventually

pytestmark = pytest.mark.timeout(1200)

KEY = "the server's key"


@pytest.fixture(scope="module")
def lora_flags(tmp_path_factory):
    folder = train(tmp_path_factory.mktemp("lora"), 1)
    return ["--enable-lora", "--max-lora-rank", 8, "--lora-modules", f"tuned={folder}"]


@pytest.fixture(scope="module")
def plain(model, lora_flags):
    with vllm(model, None, *lora_flags) as server:
        yield server


@pytest.fixture(scope="module")
def fleet(model, plain, lora_flags):
    with Fleet(model, KEY) as fleet:
        env = {"VLLM_SERVER_DEV_MODE": "1"}
        for name, role in (("p", "kv_producer"), ("d", "kv_consumer")):
            settings = {"router": fleet.control, "id": name, "engine_ttl": 60}
            ours = {"kv_connector": "KVFabricConnector", "kv_connector_extra_config": settings}
            connectors = [ours | {"kv_role": role}]
            flags = [*lora_flags, "--api-key", KEY]
            server = vllm(
                model, role, *flags, connector="MultiConnector", env=env, connectors=connectors
            )
            fleet.servers[name] = fleet.enter_context(server)
            server.http.headers["authorization"] = f"Bearer {KEY}"
        fleet.wait_for("p", "d")
        plain.wait_until_healthy()
        yield fleet


def control(fleet, action, **fields):
    response = fleet.http.post(f"/cache/{action}", json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_the_router_expects_what_an_adapter_hits(fleet, plain):
    prompt = random_prompt(600, 0)
    assert greedy(plain, prompt, model="tuned") != greedy(plain, prompt)
    fleet.check_handoff(plain, prompt, model="tuned")
    eventually(lambda: control(fleet, "lookup", tokens=prompt, model="tuned")["cached_tokens"], 10)
    assert control(fleet, "lookup", tokens=prompt)["cached_tokens"] == 0
    for model, hit in (("tuned", 512), (fleet.model, 0)):
        fleet.wait_for_reports()
        tokens, _, cached = fleet.complete(prompt, model=model)
        assert tokens == greedy(plain, prompt, model=model)
        assert fleet.last_decision()["cached_tokens"] == cached == hit


def test_a_pin_is_made_with_the_servers_key_and_under_its_adapter(fleet, plain):
    prompt = random_prompt(300, 1)
    (pin,) = control(fleet, "pin", tokens=prompt, model="tuned", name="a")["pins"]
    assert pin["held_tokens"] == 256
    assert fleet.http.post("/cache/unpin", json={"tokens": prompt}).status_code == 404
    tokens, _, cached = fleet.complete(prompt, model="tuned")
    assert (tokens, cached) == (greedy(plain, prompt, model="tuned"), 256)
    assert control(fleet, "unpin", tokens=prompt, model="tuned")["pins"]
    assert fleet.http.post("/cache/pin", json={"tokens": prompt, "model": "x"}).status_code == 400


def test_a_failed_load_is_recomputed_under_multi_connector(fleet, plain):
    prompt, decoder = random_prompt(300, 2), fleet.servers["d"]
    with counting(decoder.url, transferred=0, computed=300):
        tokens = greedy(decoder, prompt, kv_transfer_params={"do_remote_prefill": True})
    assert tokens == greedy(plain, prompt)
    # Here vLLM has been promised the KV, and only then do the ranks find that there is none.
    params = {"do_remote_decode": True}
    body = {"prompt": (prompt := random_prompt(300, 3)), "kv_transfer_params": params}
    reply = fleet.servers["p"].http.post("/v1/completions", json=body | {"max_tokens": 1}).json()
    other = random_prompt(300, 4)
    tokens = greedy(decoder, other, kv_transfer_params=reply["kv_transfer_params"])
    assert tokens == greedy(plain, other)
    eventually(lambda: metric(decoder.url, "vllm:kvfabric_fallbacks_total"), 10)


def test_a_sleeping_worker_leaves_and_wakes_with_its_pins(fleet, plain):
    prefiller, pinned = fleet.servers["p"], random_prompt(300, 5)
    control(fleet, "pin", tokens=pinned, worker="p", name="b")
    prefiller.http.post("/sleep?level=1&reset_connector=false").raise_for_status()
    fleet.wait_for("d", timeout=30)
    prompt = random_prompt(300, 6)
    tokens, receipt, _ = fleet.complete(prompt)
    assert (tokens, receipt["prefill"]) == (greedy(plain, prompt), None)

    prefiller.http.post("/wake_up").raise_for_status()
    fleet.wait_for("p", "d", timeout=30)
    fleet.check_handoff(plain, random_prompt(300, 7))
    eventually(lambda: "restored the pin 'b'" in prefiller.output(), 30)
    assert control(fleet, "lookup", tokens=pinned, worker="p")["cached_tokens"] == 256
