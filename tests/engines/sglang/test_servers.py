"""Whole SGLang servers, with the backend and without."""

import contextlib
import json

import pytest

from tests.cache.entries import SECRET
from tests.e2e.processes import Up
from tests.engines.sglang.servers import MLA, Shared, flush, generate, sglang, store, update
from tests.engines.vllm.servers import metric
from tests.models import LLAMA, random_prompt, reference_tokens, save_tiny_model
from tests.redis_server import RedisServer
from tests.support import eventually, kvfabric

pytestmark = pytest.mark.timeout(900)
LENGTH, WHOLE_PAGES = 600, 592
PROMPTS = {
    "whole": random_prompt(LENGTH, 1),
    "branch": random_prompt(LENGTH, 1)[:400] + random_prompt(100, 2),
    "damaged": random_prompt(LENGTH, 3),
    "redis": random_prompt(LENGTH, 4),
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
def pair(tiny_model, folder, redis):
    """The first has only the disk, and the second has Redis as well."""
    settings = {"disk_cache": str(folder), "weights_revision": "run"}
    with contextlib.closing(Shared(tiny_model, settings, settings | {"redis": redis.url})) as pair:
        yield pair


@pytest.fixture(scope="module")
def plain_tokens(tiny_model, pair):
    """A server without a hierarchical cache answers these prompts, and then makes room."""
    pair.stop(1)
    pair.start(0)
    with sglang(tiny_model) as plain:
        plain.wait_until_healthy()
        return {name: generate(plain, prompt)[0] for name, prompt in PROMPTS.items()}


@pytest.fixture
def servers(pair, plain_tokens):
    return pair.healthy()


def test_a_second_server_loads_the_prefix_and_gives_a_plain_server_s_tokens(servers, plain_tokens):
    first, second = servers
    prompt, expected = PROMPTS["whole"], plain_tokens["whole"]
    assert store(first, prompt) == expected == reference_tokens(first.model, prompt, 8)
    assert generate(second, prompt) == (expected, WHOLE_PAGES)
    eventually(lambda: metric(second.url, "sglang:prefetched_tokens_total") >= WHOLE_PAGES)
    eventually(lambda: metric(second.url, "kvfabric_tier_events_total", tier="disk", event="hits"))
    eventually(lambda: metric(second.url, "kvfabric_tier_used_bytes", tier="disk"))

    flush(second)
    assert generate(second, PROMPTS["branch"]) == (plain_tokens["branch"], 400)


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_a_salt_keeps_a_request_apart(servers, field):
    first, second = servers
    prompt = random_prompt(LENGTH, 10 + len(field))
    expected = store(first, prompt, **{field: "a"})
    assert generate(second, prompt, **{field: "b"}) == (expected, 0)
    assert generate(second, prompt) == (expected, 0)
    assert generate(second, prompt, **{field: "a"}) == (expected, WHOLE_PAGES)


def test_damaged_files_change_no_answer(servers, plain_tokens, folder):
    first, _ = servers
    prompt, others = PROMPTS["damaged"], set(folder.rglob("kv-*"))
    store(first, prompt)
    flush(first)
    for number, path in enumerate(set(folder.rglob("kv-*")) - others):
        path.write_bytes(path.read_bytes()[:-5000] + bytes(5000 * (number % 2)))
    assert generate(first, prompt) == (plain_tokens["damaged"], 0)
    eventually(lambda: metric(first.url, "kvfabric_tier_events_total", event="damaged"))


def test_a_stopped_redis_changes_no_answer(servers, plain_tokens, folder, redis):
    _, second = servers
    prompt, expected = PROMPTS["redis"], plain_tokens["redis"]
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
    first, _ = servers
    expected = store(first, prompt := random_prompt(LENGTH, 5))
    assert first.http.post("/hicache/storage-backend/clear").status_code == 200
    flush(first)
    assert generate(first, prompt) == (expected, 0)


def test_the_controller_lists_and_clears_the_entries(servers, folder, tiny_model):
    def lengths(entries):
        return [entry["tokens"] for entry in entries if entry["tier"] == "disk"]

    first, _ = servers
    expected = store(first, prompt := random_prompt(900, 6))
    listed = kvfabric("cache", "list", "--disk-cache", folder, "--json")
    assert 896 in lengths(json.loads(listed.stdout)["entries"])
    with Up(tiny_model, "--disk-cache", folder) as cluster:
        eventually(lambda: 896 in lengths(cluster.cache.list()["entries"]))
        assert sum(row["tokens"] for row in cluster.cache.clear(all=True)["cleared"]) >= 896
    flush(first)
    assert generate(first, prompt) == (expected, 0)


def test_a_restart_keeps_the_prefix_and_a_weight_update_does_not(servers, pair, tmp_path):
    newer, prompt = save_tiny_model(tmp_path / "newer", seed=1), random_prompt(LENGTH, 7)
    old = store(servers[0], prompt)
    pair.stop(0)
    first, second = pair.healthy()
    try:
        assert generate(first, prompt) == (old, WHOLE_PAGES)
        update(first, newer, "1")
        new = store(first, prompt)
        assert old != new == reference_tokens(newer, prompt, 8)
        assert generate(second, prompt) == (old, WHOLE_PAGES)
        update(second, newer, "1")
        assert generate(second, prompt) == (new, WHOLE_PAGES)
        update(second, second.model, "1")  # A version that is used again names nothing.
        assert generate(second, prompt) == (old, 0)
    finally:
        pair.close()


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", LLAMA), ("deepseek_v2", MLA)], ids=["mha", "mla"]
)
def test_two_ranks_load_what_they_stored_also_in_a_private_scope(pair, tmp_path, kind, settings):
    model, prompt = save_tiny_model(tmp_path / "model", kind, **settings), random_prompt(LENGTH, 8)
    pair.close()
    with sglang(model, "--tp-size", 2, disk_cache=str(tmp_path / "tier")) as server:
        computed = store(server.wait_until_healthy(), prompt)
        flush(server)
        assert generate(server, prompt) == (computed, WHOLE_PAGES)
        update(server, model)
        assert store(server, prompt) == computed
        flush(server)
        assert generate(server, prompt) == (computed, WHOLE_PAGES)
