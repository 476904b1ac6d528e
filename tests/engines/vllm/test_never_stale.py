"""One real vLLM with a disk tier, whose adapters and weights change while it runs."""

import pytest

from tests.engines.vllm.adapters import train
from tests.engines.vllm.conftest import SHAPE
from tests.engines.vllm.servers import counting, greedy, vllm
from tests.models import random_prompt, reference_tokens, save_tiny_model
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    disk = tmp_path_factory.mktemp("kv")
    flags = "--enable-lora", "--max-lora-rank", 8, "--max-cpu-loras", 4
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with vllm(model, "kv_both", *flags, env=env, disk_cache=str(disk)) as server:
        server.entries = lambda: len(list(disk.rglob("kv-*")))
        yield server.wait_until_healthy()


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response


def reset(server, query=""):
    eventually(lambda: post(server, f"/reset_prefix_cache{query}").json()["success"])


def computed(server, prompt, **more):
    """Return the answer to a prompt that hits nothing, once its KV is on the disk."""
    before = server.entries()
    with counting(server.url, transferred=0, computed=300):
        tokens = greedy(server, prompt, **more)
    eventually(lambda: server.entries() == before + 1)
    return tokens


def from_disk(server, prompt, **more):
    reset(server)
    with counting(server.url, transferred=256, computed=44):
        return greedy(server, prompt, **more)


def test_an_adapter_hits_only_the_kv_of_its_own_weights(server, tmp_path):
    def load(name, path, **more):
        post(server, "/v1/load_lora_adapter", lora_name=name, lora_path=path, **more)

    prompt = random_prompt(300, 0)
    load("tuned", train(tmp_path / "tuned", 1))
    old = computed(server, prompt, model="tuned")

    path = train(tmp_path / "tuned", 2)
    assert from_disk(server, prompt, model="tuned") == old  # vLLM has not read the new files.
    load("tuned", path, load_inplace=True)
    new = computed(server, prompt, model="tuned")
    assert old != new == computed(server, prompt, model="tuned", cache_salt="afresh")
    assert from_disk(server, prompt, model="tuned") == new

    load("copy", train(tmp_path / "copy", 1))
    assert from_disk(server, prompt, model="copy") == old


def test_a_reset_of_the_external_cache_leaves_the_tiers_behind(server):
    expected = computed(server, prompt := random_prompt(300, 1))
    assert from_disk(server, prompt) == expected
    reset(server, "?reset_external=true")
    assert computed(server, prompt) == expected
    assert from_disk(server, prompt) == expected


def test_new_weights_hit_nothing_of_the_old_even_without_a_reset(server, tmp_path):
    old = computed(server, prompt := random_prompt(300, 2))
    tuned = save_tiny_model(tmp_path, seed=1, **SHAPE)
    post(server, "/collective_rpc", method="reload_weights", kwargs={"weights_path": tuned})
    new = computed(server, prompt)
    assert old != new == reference_tokens(tuned, prompt, 8)
    assert from_disk(server, prompt) == new
    assert "may have changed, because of reload_weights" in server.output()
