"""Whole SGLang servers, with the backend and without."""

import contextlib
import json

import pytest

from tests.cache.entries import SECRET
from tests.e2e.processes import Up
from tests.engines.sglang.servers import flush, generate, sglang, store
from tests.engines.vllm.servers import metric
from tests.models import LLAMA, random_prompt, reference_tokens, save_tiny_model
from tests.redis_server import RedisServer
from tests.support import eventually, kvfabric

pytestmark = pytest.mark.timeout(900)
LENGTH, WHOLE_PAGES = 600, 592
MLA = LLAMA | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 3,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


@pytest.fixture(scope="module", autouse=True)
def secret():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVFABRIC_SECRET", SECRET)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tier")


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def servers(tiny_model, folder, redis):
    """The first has only the disk, the second has Redis as well, and the third is plain."""
    settings = [{"disk_cache": str(folder)}, {"disk_cache": str(folder), "redis": redis.url}, {}]
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(sglang(tiny_model, **each)) for each in settings]
        yield [server.wait_until_healthy() for server in started]


def test_a_second_server_loads_the_prefix_and_gives_a_plain_server_s_tokens(servers):
    first, second, plain = servers
    prompt = random_prompt(LENGTH, 1)
    expected, _ = generate(plain, prompt)
    assert store(first, prompt) == expected == reference_tokens(plain.model, prompt, 8)
    assert generate(second, prompt) == (expected, WHOLE_PAGES)
    eventually(lambda: metric(second.url, "sglang:prefetched_tokens_total") >= WHOLE_PAGES)
    eventually(lambda: metric(second.url, "kvfabric_tier_events_total", tier="disk", event="hits"))
    assert metric(second.url, "kvfabric_tier_used_bytes", tier="disk") > 0

    flush(second)
    branch = prompt[:400] + random_prompt(100, 2)
    assert generate(second, branch) == (generate(plain, branch)[0], 400)


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_a_salt_keeps_a_request_apart(servers, field):
    first, second, _ = servers
    prompt = random_prompt(LENGTH, 10 + len(field))
    expected = store(first, prompt, **{field: "a"})
    assert generate(second, prompt, **{field: "b"}) == (expected, 0)
    assert generate(second, prompt) == (expected, 0)
    assert generate(second, prompt, **{field: "a"}) == (expected, WHOLE_PAGES)


def test_damaged_files_change_no_answer(servers, folder):
    first, _, plain = servers
    prompt, others = random_prompt(LENGTH, 3), set(folder.rglob("kv-*"))
    store(first, prompt)
    flush(first)
    for number, path in enumerate(set(folder.rglob("kv-*")) - others):
        path.write_bytes(path.read_bytes()[:-5000] + bytes(5000 * (number % 2)))
    assert generate(first, prompt) == (generate(plain, prompt)[0], 0)
    eventually(lambda: metric(first.url, "kvfabric_tier_events_total", event="damaged"))


def test_a_stopped_redis_changes_no_answer(servers, folder, redis):
    _, second, plain = servers
    prompt = random_prompt(LENGTH, 4)
    expected, _ = generate(plain, prompt)
    store(second, prompt)
    flush(second)
    assert kvfabric("cache", "clear", "--disk-cache", folder, "--all").returncode == 0
    assert generate(second, prompt) == (expected, WHOLE_PAGES)
    flush(second)
    assert kvfabric("cache", "clear", "--disk-cache", folder, "--all").returncode == 0
    redis.kill()
    try:
        assert generate(second, prompt) == (expected, 0)
    finally:
        redis.start()


def test_sglang_s_own_clear_empties_the_tier(servers):
    first, _, _ = servers
    expected = store(first, prompt := random_prompt(LENGTH, 5))
    assert first.http.post("/hicache/storage-backend/clear").status_code == 200
    flush(first)
    assert generate(first, prompt) == (expected, 0)


def test_the_controller_lists_and_clears_the_entries(servers, folder, tiny_model):
    def lengths(entries):
        return [entry["tokens"] for entry in entries if entry["tier"] == "disk"]

    first, _, _ = servers
    expected = store(first, prompt := random_prompt(900, 6))
    listed = kvfabric("cache", "list", "--disk-cache", folder, "--json")
    assert 896 in lengths(json.loads(listed.stdout)["entries"])
    with Up(tiny_model, "--disk-cache", folder) as cluster:
        eventually(lambda: 896 in lengths(cluster.cache.list()["entries"]))
        assert sum(row["tokens"] for row in cluster.cache.clear(all=True)["cleared"]) >= 896
    flush(first)
    assert generate(first, prompt) == (expected, 0)


def test_a_restart_keeps_the_prefix_and_a_weight_update_does_not(tiny_model, tmp_path):
    def update(server, model, version):
        request = {"model_path": model, "weight_version": version}
        assert server.http.post("/update_weights_from_disk", json=request).json()["success"]

    newer, prompt = save_tiny_model(tmp_path / "newer", seed=1), random_prompt(LENGTH, 7)
    settings = {"disk_cache": str(tmp_path / "tier"), "weights_revision": "run"}
    with sglang(tiny_model, **settings) as server:
        old = store(server.wait_until_healthy(), prompt)
        update(server, newer, "1")
        new = store(server, prompt)
        assert old != new == reference_tokens(newer, prompt, 8)
    with sglang(tiny_model, **settings) as server:
        assert generate(server.wait_until_healthy(), prompt) == (old, WHOLE_PAGES)
        update(server, newer, "1")
        assert generate(server, prompt) == (new, WHOLE_PAGES)
        update(server, tiny_model, "1")  # A version that is used again names nothing.
        assert generate(server, prompt) == (old, 0)


@pytest.mark.parametrize(
    ("kind", "settings", "flags"),
    [
        ("llama", LLAMA, ["--tp-size", 2]),
        ("deepseek_v2", MLA, []),
    ],
    ids=["two ranks", "mla"],
)
def test_other_shapes_load_what_they_stored(tmp_path, kind, settings, flags):
    model, prompt = save_tiny_model(tmp_path / "model", kind, **settings), random_prompt(LENGTH, 8)
    with sglang(model, *flags, disk_cache=str(tmp_path / "tier")) as server:
        computed = store(server.wait_until_healthy(), prompt)
        flush(server)
        assert generate(server, prompt) == (computed, WHOLE_PAGES)
