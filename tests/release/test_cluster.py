"""A cluster of today, started on what a cluster of the release left on its disk.

`facts/cache` was written by the release's built-in engine for the model in `facts/model`. It holds
the two prompts of `facts/stored.json`, one pinned on the disk and one in a worker's pool. A model's
files are part of every key, which is why they are kept and not made anew.
"""

import shutil

import pytest

from tests.cache.entries import SECRET, disk, layouts_in
from tests.e2e.processes import Up
from tests.models import random_prompt, reference_tokens, save_tiny_model
from tests.release.surface import FACTS, fields_of, recorded
from tests.support import eventually

STORED = recorded("stored")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, with_plugins):
    folder = tmp_path_factory.mktemp("release")
    model = save_tiny_model(folder / "model")  # for its tokenizer
    shutil.copytree(FACTS / "model", model, dirs_exist_ok=True)
    shutil.copytree(FACTS / "cache", folder / "cache")
    flags = {
        "chunk-tokens": STORED["chunk_tokens"],
        "kv-memory": "1MiB",
        "host-cache": 0,
        "disk-cache": folder / "cache",
        "plugin-cache": f"sqlite:{folder / 'cache.db'}",
        "policy": "longest-prefix",
    }
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    with Up(model, *arguments, env=with_plugins | {"KVFABRIC_SECRET": SECRET}) as cluster:
        cluster.folder = folder
        yield cluster


def places(cluster, tokens):
    found = cluster.cache.lookup(tokens=tokens)["locations"]
    return {(place["worker"], place["tier"]): place["tokens"] for place in found}


def wait_until_only_the_pin_holds_blocks(cluster):
    def blocks_in_use():
        return sum(worker["blocks"]["in_use"] for worker in cluster.workers().values())

    eventually(lambda: blocks_in_use() == len(STORED["pinned_in_pool"]) // 16)


def test_stored_kv_is_loaded_and_gives_the_right_tokens(cluster):
    prompt = [*STORED["pinned_on_disk"], 1, 2]
    tokens, receipt, _ = cluster.complete(prompt, 16)
    assert (receipt["hits"], receipt["fallbacks"]) == ({"disk": 64}, [])
    assert tokens == reference_tokens(cluster.model, prompt, 16)


def test_stored_pins_are_in_force(cluster):
    pins = {(pin["name"], pin["worker"], pin["tier"]) for pin in cluster.cache.list()["pins"]}
    assert pins == {("on disk", None, "disk"), ("in pool", "prefill-0", "pool")}
    eventually(lambda: places(cluster, STORED["pinned_in_pool"]).get(("prefill-0", "pool")) == 32)


def test_new_entries_name_their_form_as_the_release_did(cluster, monkeypatch):
    """That text is hashed into each key, so another wording would orphan every stored entry."""
    prompt = random_prompt(40, 0)
    cluster.complete(prompt)
    eventually(lambda: (None, "disk") in places(cluster, prompt))
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    store = disk(cluster.folder / "cache")
    assert layouts_in(store) == {STORED["form"]}


def test_a_tier_plug_in_of_the_release_serves_a_request(cluster):
    prefix = random_prompt(32, 1)
    cluster.cache.pin(tokens=prefix, tier="sqlite")
    wait_until_only_the_pin_holds_blocks(cluster)
    cluster.cache.clear(tokens=prefix)
    cluster.cache.unpin(tokens=prefix)
    assert cluster.complete([*prefix, 1, 2])[1]["hits"] == {"sqlite": 32}


def test_each_route_answers_with_the_status_and_fields_that_it_had(cluster):
    """The requests build on one another, and leave no pin behind."""
    for route in recorded("routes"):
        method, path = route["request"].format(model=cluster.model).split()
        response = cluster.http.request(method, path, json=route.get("body"))
        assert response.status_code == route["status"], f"{path}: {response.text}"
        assert set(route["fields"]) - fields_of(response) == set(), path
        wait_until_only_the_pin_holds_blocks(cluster)


@pytest.mark.parametrize("path", recorded("names")["routes_for_vllm"])
def test_a_route_that_needs_vllm_is_known_and_says_so(cluster, path):
    response = cluster.http.post(path, json={})
    assert response.status_code == 404
    assert "vLLM" in response.json()["error"]["message"]
