"""Handoffs, tiers and peers' prefixes with sliding windows and with recurrent state."""

import pytest

from tests.engines.vllm.conftest import SHAPE
from tests.engines.vllm.servers import counting, greedy, vllm
from tests.engines.vllm.shapes.fleet import Fleet
from tests.engines.vllm.test_drop_in import HYBRID, WINDOWS
from tests.models import random_prompt, save_tiny_model
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)

GEMMA_4 = {
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
}
MODELS = {
    "sliding window": ("gemma2", WINDOWS),
    "recurrent state": ("lfm2", HYBRID),
    "heads that differ by layer": ("gemma4_text", GEMMA_4),
}


@pytest.fixture(scope="module", params=MODELS)
def servers(request, tmp_path_factory):
    kind, settings = MODELS[request.param]
    folder = tmp_path_factory.mktemp(kind)
    model = save_tiny_model(folder / "model", kind, **SHAPE | settings)
    flags = ["--enable-prefix-caching"]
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
    # The prompt's last token is left to the decoder.
    with counting(fleet.servers["p"].url, transferred=1280, computed=1599 - 1280):
        tokens, receipt, _ = fleet.complete(longer)
    assert tokens == greedy(plain, longer)
    assert not receipt["fallbacks"]
