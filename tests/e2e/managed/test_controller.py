import json
import os
import signal
import time

import psutil
import pytest

from kvfabric import KVFabricError
from kvfabric.cache.store.runner import BACKOFF_S
from tests.models import random_prompt, reference_tokens
from tests.support import eventually, kvfabric

PREFIX = random_prompt(256, 0)
PROMPT = [*PREFIX, 1, 2, 3]


def places(client, tokens=PREFIX):
    found = client.cache.lookup(tokens=tokens)["locations"]
    return {(place["worker"], place["tier"]): place["tokens"] for place in found}


def hits(cluster, prompt=PROMPT, **more):
    tokens, receipt, _ = cluster.complete(prompt, **more)
    assert more or tokens == reference_tokens(cluster.model, prompt, 8)
    assert (receipt["recomputed_tokens"], receipt["fallbacks"]) == (1, [])
    cluster.wait_until_idle()
    return receipt["hits"]


def keep_only(cluster, tier, worker=None):
    """Leaves the prefix in one place."""
    cluster.cache.pin(tokens=PREFIX, tier=tier, worker=worker)
    cluster.cache.clear(all=True)
    cluster.cache.unpin(all=True)
    if worker:
        cluster.cache.clear(tokens=PREFIX, tier="disk")  # the pin's copy for a restart
    sharing = cluster.workers() if tier == "host" else [worker]
    assert places(cluster) == {(each, tier): 256 for each in sharing}


def test_a_served_prompt_is_found_in_every_tier_by_text_tokens_or_key(cluster):
    text = "A document that is long enough to fill a chunk of the cache. " * 3
    assert cluster.cache.lookup(text)["cached_tokens"] == 0
    cluster.complete(text)
    eventually(lambda: len({p["tier"] for p in cluster.cache.lookup(text)["locations"]}) == 4)
    entry = next(each for each in cluster.cache.list()["entries"] if each["tier"] == "disk")
    assert (entry["tokens"], entry["tenant"], entry["bytes"] > 128 * 768) == (128, "admin", True)
    assert cluster.cache.lookup(key=entry["key"][:8])["cached_tokens"] == 128
    assert cluster.cache.lookup(text, cache_salt="other")["cached_tokens"] == 0


def test_a_chat_is_addressed_by_its_messages(cluster):
    messages = [{"role": "system", "content": "You answer in few words. " * 8}]
    cluster.cache.pin(messages=messages)
    answer = cluster.openai.chat.completions.create(
        model=cluster.model, messages=[*messages, {"role": "user", "content": "Hi"}], max_tokens=1
    )
    assert answer.usage.prompt_tokens_details.cached_tokens == 208


@pytest.mark.parametrize("tier", ["pool", "host", "disk", "redis"])
def test_a_pin_prefills_and_its_tier_serves_the_request(cluster, tier):
    keep_only(cluster, tier, "prefill-1" if tier in ("pool", "host") else None)
    assert hits(cluster) == {tier: 256}


def test_a_pin_outlasts_a_flood_and_a_restart(cluster):
    cluster.cache.pin(tokens=PREFIX, name="system", worker="prefill-0")
    for seed in range(12):
        cluster.complete(random_prompt(1000, 100 + seed), 1)
    assert places(cluster)["prefill-0", "pool"] == 256

    pid = cluster.workers()["prefill-0"]["pid"]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: cluster.workers().get("prefill-0", {}).get("pid", pid) != pid, 90)
    eventually(lambda: places(cluster).get(("prefill-0", "pool")) == 256)
    assert [pin["name"] for pin in cluster.cache.unpin(name="system")["pins"]] == ["system"]
    with pytest.raises(KVFabricError, match="no such pin"):
        cluster.cache.unpin(name="system")


def test_the_workers_share_their_hosts_memory_so_it_is_listed_once_and_no_move_empties_it(cluster):
    keep_only(cluster, "host", "prefill-1")
    assert [entry["tier"] for entry in cluster.cache.list()["entries"]] == ["host"]
    cluster.cache.move(tokens=PREFIX, worker="prefill-1", to_worker="prefill-0", tier="host")
    cluster.cache.move(tokens=PREFIX, to_worker="prefill-0")
    assert places(cluster)["prefill-0", "pool"] == places(cluster)["prefill-1", "host"] == 256
    assert cluster.workers()["decode-0"]["tiers"]["host"]["budget"] == 3 << 30


def test_up_starts_a_killed_cache_again_and_its_pins_come_back(cluster):
    for tier in ("pool", "host"):
        cluster.cache.pin(tokens=PREFIX, name=tier, tier=tier, worker="prefill-0")
    children = psutil.Process(cluster.process.pid).children()
    (cache,) = (each for each in children if "serve" in each.cmdline())
    cache.kill()
    prompt = random_prompt(200, 50)
    assert cluster.complete(prompt)[0] == reference_tokens(cluster.model, prompt, 8)

    def held():
        pins = cluster.cache.list()["pins"]
        return {pin["name"]: pin["held_tokens"] for pin in pins} == {"pool": 256, "host": 256}

    eventually(lambda: all(each["tiers"] for each in cluster.workers().values()) and held(), 90)


def test_a_pin_ends_with_its_ttl(cluster):
    cluster.cache.pin(tokens=PREFIX, ttl=1)
    eventually(lambda: not cluster.cache.list()["pins"])
    cluster.wait_until_idle()


def test_pins_that_would_starve_the_pool_are_refused(cluster):
    for seed in range(2):
        cluster.cache.pin(tokens=random_prompt(1008, seed), worker="prefill-0")
    with pytest.raises(KVFabricError, match="would starve the pool"):
        cluster.cache.pin(tokens=random_prompt(1008, 2), worker="prefill-0")
    assert len(cluster.cache.list()["pins"]) == 2


def test_a_lossless_entry_is_smaller_and_served_to_all(cluster):
    keep_only(cluster, "disk")
    (place,) = cluster.cache.compress(tokens=PREFIX)["locations"]
    assert place["codec"] == "lossless" and place["bytes"] < place["bytes_before"]
    assert hits(cluster) == {"disk": 256}


def test_a_lossy_entry_is_served_only_to_those_who_opt_in(cluster):
    keep_only(cluster, "disk")
    (place,) = cluster.cache.compress(tokens=PREFIX, codec="int8")["locations"]
    assert place["bytes"] < place["bytes_before"] / 3
    assert cluster.cache.compress(tokens=PREFIX, codec="none")["locations"][0]["codec"] == "int8"
    assert hits(cluster, allow_lossy_cache=True) == {"disk": 256}
    assert hits(cluster) == {}


def test_a_prefix_moves_between_workers_and_tiers(cluster):
    keep_only(cluster, "pool", "prefill-0")
    before = cluster.workers()["prefill-1"]["prefill_rate"]
    cluster.cache.move(tokens=PREFIX, worker="prefill-0", to_worker="prefill-1")
    assert places(cluster)["prefill-1", "pool"] == 256
    assert ("prefill-0", "pool") not in places(cluster)
    assert cluster.workers()["prefill-1"]["prefill_rate"] == before  # so it computed nothing

    cluster.cache.clear(all=True)
    keep_only(cluster, "disk")
    moved = cluster.cache.move(tokens=PREFIX, tier="disk", to_tier="redis", codec="lossless")
    assert (moved["to"]["codec"], places(cluster)) == ("lossless", {(None, "redis"): 256})
    assert hits(cluster) == {"redis": 256}


def test_a_move_that_fails_leaves_the_source(cluster):
    keep_only(cluster, "redis")
    folder = cluster.folder / "cache"
    away = folder.rename(cluster.folder / "away")
    try:
        folder.touch()
        with pytest.raises(KVFabricError, match="the disk tier failed"):
            cluster.cache.move(tokens=PREFIX, tier="redis", to_tier="disk")
    finally:
        folder.unlink()
        away.rename(folder)
    assert places(cluster)[None, "redis"] == 256
    time.sleep(BACKOFF_S)  # the next test needs the tier


def test_clear_goes_by_prefix_model_and_age(cluster):
    other = random_prompt(128, 1)
    for tokens in (PREFIX, other):
        cluster.cache.pin(tokens=tokens)
    cluster.cache.unpin(all=True)
    cluster.cache.clear(older_than=3600)
    cluster.cache.clear(model="another")
    assert places(cluster) and places(cluster, other)
    cluster.cache.clear(tokens=PREFIX[:10])
    assert not places(cluster) and places(cluster, other)
    cluster.cache.clear(model=cluster.model)
    assert cluster.cache.list()["entries"] == []
    assert hits(cluster) == {}


@pytest.mark.parametrize(
    ("action", "fields", "cause"),
    [
        ("clear", {}, "or else all"),
        ("lookup", {}, "give a prompt"),
        ("lookup", {"prompt": "a", "tokens": [1]}, "only one of"),
        ("lookup", {"key": "0123456789"}, "No whole prefix"),
        ("pin", {"prompt": "short"}, "whole blocks of 16"),
        ("pin", {"tokens": [999] * 16}, "tokens that the model lacks"),
        ("pin", {"tokens": PREFIX, "tier": "tape"}, "pool, host, disk, redis"),
        ("pin", {"tokens": PREFIX, "worker": "nobody"}, "no worker 'nobody'"),
        ("pin", {"tokens": PREFIX, "colour": "red"}, "unknown field `colour`"),
        ("move", {"tokens": PREFIX, "to_tier": "disk"}, "holds less"),
    ],
)
def test_a_wrong_order_is_refused_with_the_cause(cluster, action, fields, cause):
    with pytest.raises(KVFabricError, match=cause):
        getattr(cluster.cache, action)(**fields)
    assert cluster.cache.list()["pins"] == []


def test_the_command_does_the_same(cluster, tmp_path):
    def run(*arguments):
        done = kvfabric(
            "cache", *arguments, "--url", cluster.url, env={"KVFABRIC_API_KEY": cluster.key}
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    (path := tmp_path / "prompt.txt").write_text(text := "Sixteen letters." * 9, "utf-8-sig")
    assert "[bold]x" in run(
        "pin", "--prompt-file", path, "--tier=disk", "--name=[bold]x", "--ttl=1h", "--tenant=admin"
    )
    assert "128 of 144 tokens are cached" in run("lookup", "--prompt", text)
    assert "lossless" in run("compress", "--prompt", text)
    assert json.loads(run("list", "--json"))["pins"][0]["tokens"] == 128
    run("unpin", "--name=[bold]x")
    assert "redis" in run("move", "--prompt", text, "--tier=disk", "--to-tier=redis")
    run("clear", "--older-than=0s")
    assert "were cleared" in run("explain", "--prompt", text)
