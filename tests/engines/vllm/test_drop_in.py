"""Behind the stock vllm-router, with no router of ours."""

import contextlib

import pytest

from tests.engines.vllm.conftest import SHAPE
from tests.engines.vllm.servers import SPAWNING, counting, greedy, metric, stock_router, vllm
from tests.models import SMOLLM, random_prompt, save_tiny_model
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)


@contextlib.contextmanager
def deployed(model, prefill=(), decode=(), **options):
    with (
        vllm(model, "kv_producer", *prefill, **options) as prefiller,
        vllm(model, "kv_consumer", *decode, **options) as decoder,
        stock_router(prefiller.wait_until_healthy(), decoder.wait_until_healthy()) as router,
    ):
        yield prefiller, decoder, router.wait_until_healthy()


@pytest.fixture(scope="module")
def smol():
    options = {"memory": 110 << 20, "kv_lease_duration": 3, "env": SPAWNING}
    with vllm(SMOLLM, memory=110 << 20) as plain, deployed(SMOLLM, **options) as servers:
        yield plain.wait_until_healthy(), *servers


@pytest.mark.parametrize("length", [5, 128, 129, 300])
def test_the_tokens_are_those_of_one_plain_vllm(smol, length):
    plain, _, decoder, router = smol
    prompt = random_prompt(length, length)
    with counting(decoder.url, transferred=length, computed=0):
        assert greedy(router, prompt) == greedy(plain, prompt)


def test_the_figures_are_in_the_log_and_the_metrics(smol):
    _, _, decoder, router = smol
    before = metric(decoder.url, "vllm:kvfabric_transfer_bytes_total", lane="shm:cma")
    greedy(router, random_prompt(128, 1))
    after = metric(decoder.url, "vllm:kvfabric_transfer_bytes_total", lane="shm:cma")
    assert after - before == 128 * 46_080
    eventually(lambda: "KV Transfer metrics: Loads=" in decoder.output())
    assert "a failed load is recomputed" in decoder.output()


def test_a_pull_after_the_lease_lapsed_and_its_blocks_were_reused_is_recomputed(smol):
    plain, prefiller, decoder, _ = smol
    prompt = random_prompt(130, 7)
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    params = prefiller.http.post("/v1/completions", json=body).json()["kv_transfer_params"]
    eventually(lambda: "the lease lapsed" in prefiller.output())
    for seed in range(20):  # each takes one of the pool's 19 blocks
        greedy(prefiller, random_prompt(2, seed), 1)
    with counting(decoder.url, transferred=0, computed=130):
        assert greedy(decoder, prompt, kv_transfer_params=params) == greedy(plain, prompt)
    assert metric(decoder.url, "vllm:kvfabric_failed_loads_total") == 1


WINDOWS = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LFM2_SIZES = ("block_dim", "block_ff_dim", "conv_dim")
HYBRID = {"layer_types": ["conv", "full_attention"] * 2, **dict.fromkeys(_LFM2_SIZES, 256)}
TWO_RANKS = ["--tensor-parallel-size", 2]


@pytest.mark.parametrize(
    ("kind", "settings", "prefill", "decode", "held_back"),
    [
        pytest.param("llama", {}, TWO_RANKS, [], 0, id="two ranks to one"),
        pytest.param("llama", {"num_key_value_heads": 1}, [], TWO_RANKS, 0, id="one to replicas"),
        pytest.param("gemma2", WINDOWS, [], [], 1, id="sliding window"),
        pytest.param("lfm2", HYBRID, [], [], 1, id="recurrent state"),
    ],
)
def test_other_shapes(tmp_path, kind, settings, prefill, decode, held_back):
    model, prompt = save_tiny_model(tmp_path, kind, **SHAPE | settings), random_prompt(400, 0)
    with deployed(model, prefill, decode) as (prefiller, decoder, router):
        with counting(decoder.url, transferred=400 - held_back, computed=held_back):
            tokens = greedy(router, prompt, 16)
        assert tokens == greedy(prefiller, prompt, 16, cache_salt="computed afresh")
