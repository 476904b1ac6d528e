"""Handoffs, tiers and peers' prefixes with sliding windows, recurrent state and a drafter."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines.vllm.conftest import SHAPE
from tests.engines.vllm.servers import counting, greedy, vllm
from tests.engines.vllm.shapes.fleet import Fleet
from tests.engines.vllm.test_drop_in import HYBRID, WINDOWS
from tests.models import random_prompt, save_tiny_model
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)

MODELS = {
    "sliding window": ("gemma2", WINDOWS),
    "recurrent state": ("lfm2", HYBRID),
    "drafter": ("llama", {}),
}


def eagle_flags(folder):
    """An EAGLE drafter is one layer, behind a projection of an embedding and a hidden state."""
    drafter = save_tiny_model(folder, seed=1, **SHAPE | {"num_hidden_layers": 1})
    file, size = Path(drafter, "model.safetensors"), SHAPE["hidden_size"]
    weights = {
        name.removeprefix("model."): tensor
        for name, tensor in load_file(file).items()
        if ".layers." in name and "input_layernorm" not in name
    }
    save_file(weights | {"fc.weight": torch.randn(size, 2 * size) / size**0.5}, file)
    config = {"method": "eagle", "model": drafter, "num_speculative_tokens": 2}
    return ["--speculative-config", json.dumps(config)]


@pytest.fixture(scope="module", params=MODELS)
def servers(request, tmp_path_factory):
    kind, settings = MODELS[request.param]
    folder = tmp_path_factory.mktemp(kind)
    model = save_tiny_model(folder / "model", kind, **SHAPE | settings)
    flags = ["--enable-prefix-caching"]
    if request.param == "drafter":
        flags += eagle_flags(folder / "drafter")
    with vllm(model) as plain, Fleet(model) as fleet:
        tier = {"disk_cache": str(folder / "kv"), "env": {"VLLM_SERVER_DEV_MODE": "1"}}
        fleet.add("p", "kv_producer", *flags, **tier)
        fleet.add("d", "kv_consumer", *flags)
        fleet.wait_for("p", "d")
        yield fleet, plain.wait_until_healthy()


def cached_tokens(fleet, prompt, **place):
    return fleet.cache.lookup(tokens=prompt, **place)["cached_tokens"]


def test_the_kv_is_handed_over(servers):
    fleet, plain = servers
    prompt = random_prompt(700, 0)
    tokens, receipt, _ = fleet.complete(prompt)
    assert tokens == greedy(plain, prompt)
    assert receipt["transferred_tokens"] >= 699 and not receipt["fallbacks"]


def test_a_tier_serves_a_longer_prompt(servers):
    fleet, plain = servers
    prefiller, prompt = fleet.servers["p"], random_prompt(800, 1)
    greedy(prefiller, prompt)
    eventually(lambda: cached_tokens(fleet, prompt, tier="disk") == 768, 30)
    eventually(lambda: prefiller.http.post("/reset_prefix_cache").json()["success"], 30)
    longer = prompt + random_prompt(50, 2)
    with counting(prefiller.url, transferred=768, computed=850 - 768):
        assert greedy(prefiller, longer) == greedy(plain, longer)


def test_a_peer_lends_its_prefix(servers):
    fleet, plain = servers
    prompt = random_prompt(1300, 3)
    greedy(fleet.servers["d"], prompt)
    eventually(lambda: cached_tokens(fleet, prompt, worker="d") == 1280, 30)
    longer = prompt + random_prompt(300, 4)
    with counting(fleet.servers["p"].url, transferred=1280, computed=1600 - 1280):
        tokens, receipt, _ = fleet.complete(longer)
    assert tokens == greedy(plain, longer)
    assert not receipt["fallbacks"]
