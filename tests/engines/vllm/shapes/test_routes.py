"""The routes that need servers of their own: a pooling model's, and a chat template's flags."""

import os
import signal

import pytest

from tests.e2e.processes import Up
from tests.engines.vllm.differential import Requests, ask, check
from tests.engines.vllm.servers import SIZES, SMALL, START_S, metric, vllm
from tests.support import eventually

pytestmark = pytest.mark.timeout(1800)

# It shows all that the router must get right of a message.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ reasoning_effort }}{% for m in messages %}"
    "{{ m.role }}:{{ m.content }}|{{ m.reasoning }}|{{ m.tool_call_id }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
POOLING = ["--runner", "pooling", "--convert", "embed"]
KEYS = {
    "one": "the key of tenant one",
    "two": "the key of tenant two",
    "admin": "the admin's own key",
}


def plain_outcomes(model, cases, *arguments):
    with vllm(model, None, *arguments) as plain:
        plain.wait_until_healthy()
        return [ask(plain, case) for case in cases]


def up(model, *arguments, **options):
    sizes = [*SIZES, "--kv-memory", "64MiB"]
    return Up(model, "--engine", "vllm", *sizes, *arguments, *SMALL, timeout=START_S, **options)


def test_up_gives_one_chat_template_to_the_router_and_the_workers(model):
    cases = Requests(model, seed=1).generating(120)
    outcomes = plain_outcomes(model, cases, "--chat-template", TEMPLATE)
    with up(model, "--chat-template", TEMPLATE, "--") as cluster:
        for case, expected in zip(cases, outcomes, strict=True):
            check(cluster, case, expected)


def test_a_pooling_model_is_spread_salted_and_survives_a_frozen_worker(model, tmp_path):
    cases = Requests(model, seed=2).pooling(32)
    outcomes = plain_outcomes(model, cases, *POOLING)
    served = {case.path for case, each in zip(cases, outcomes, strict=True) if each.status == 200}
    assert served >= {"/v1/embeddings", "/score", "/v1/score", "/rerank", "/v2/rerank"}
    keys = tmp_path / "keys.toml"
    keys.write_text('admin = "{admin}"\n[tenants]\none = "{one}"\ntwo = "{two}"'.format(**KEYS))

    with up(model, "--api-keys", keys, "--", *POOLING, key=KEYS["admin"]) as cluster:
        for case, expected in zip(cases, outcomes, strict=True):
            check(cluster, case, expected)
        workers = list(cluster.workers().values())
        assert all(metric(worker["url"], "vllm:request_success_total") for worker in workers)

        def hits():
            return sum(metric(each["url"], "vllm:prefix_cache_hits_total") for each in workers)

        def embed_at_each_worker(tenant):
            headers = {"content-type": "application/json; multipart"}
            client = cluster.with_key(KEYS[tenant]).http
            for _ in workers:
                response = client.post("/v1/embeddings", json={"input": "x" * 300}, headers=headers)
                assert response.status_code == 200, response.text

        before = hits()
        for tenant in ("one", "two", "one"):
            embed_at_each_worker(tenant)
        eventually(lambda: hits() - before >= 2 * 256)
        assert hits() - before == 2 * 256  # only the second turn of tenant one has hit

        os.killpg(workers[0]["pid"], signal.SIGSTOP)
        try:
            embed_at_each_worker("one")
        finally:
            os.killpg(workers[0]["pid"], signal.SIGCONT)


def test_a_stored_response_goes_on_only_for_its_tenant_and_salt(model, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text('[tenants]\none = "{one}"\ntwo = "{two}"'.format(**KEYS))
    store = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with up(model, "--api-keys", keys, "--prefill", 0, "--", env=store) as cluster:

        def respond(tenant, text, **fields):
            body = {"input": text, "max_output_tokens": 2, **fields}
            return cluster.with_key(KEYS[tenant]).http.post("/v1/responses", json=body)

        stored = respond("one", "x" * 300, cache_salt="s").json()["id"]
        for tenant, salt in (("two", "s"), ("one", "t"), ("one", None)):
            refusal = respond(tenant, "And?", cache_salt=salt, previous_response_id=stored)
            assert refusal.status_code == 404
            assert respond(tenant, "y", cache_salt=salt, request_id=stored).json()["id"] != stored
        answer = respond("one", "And?", cache_salt="s", previous_response_id=stored).json()
        assert answer["previous_response_id"] == stored and answer["usage"]["input_tokens"] > 300
