import re

import pytest

from kvfabric import KVFabricError
from tests.canonical.test_canonical import chat
from tests.e2e.managed.conftest import ALICE, BOB
from tests.models import random_prompt
from tests.support import eventually, kvfabric

RULES = "You are a careful assistant. Keep to these rules, and answer briefly. "
STORY = "The ferry left the harbour at dawn and crossed the grey sound towards the island. "


def test_it_says_where_a_prompt_parts_from_the_nearest_prefix(cluster):
    cluster.complete(f"{RULES}It is 2031-04-05 10:15:00. {STORY}")
    cluster.wait_until_idle()
    answer = cluster.cache.explain(f"{RULES}It is 2031-04-05 10:16:30. {STORY}")
    assert (answer["cause"], answer["first_difference"]) == ("timestamp", len(RULES) + 21)
    assert answer["this"].startswith("6:30") and answer["other"].startswith("5:00")
    assert cluster.cache.explain(f"{RULES}It is 2031-04-05 10:15:00. {STORY}")["cause"] == "none"


def test_it_says_that_a_prompt_was_evicted(cluster):
    prompt = random_prompt(60, 0)  # less than a chunk, so only pools hold it
    cluster.cache.pin(tokens=prompt, worker="decode-0")
    cluster.cache.unpin(all=True)
    for seed in range(1, 30):
        for _ in range(2):
            cluster.complete(random_prompt(1000, 200 + seed), 1)
        if not cluster.cache.lookup(tokens=prompt)["cached_tokens"]:
            break
    answer = cluster.cache.explain(tokens=prompt)
    assert answer["cause"] == "evicted" and "from 0 to 48 had been cached" in answer["detail"]
    assert cluster.cache.explain(tokens=prompt, worker="decode-0")["cause"] == "evicted"
    assert miss_of(cluster, prompt) == "evicted"


def miss_of(client, prompt, **more):
    return client.complete(prompt, 1, **more)[1]["miss"]


def test_a_receipt_says_why_the_rest_of_its_prompt_missed(cluster):
    alice, bob, prompt = cluster.with_key(ALICE), cluster.with_key(BOB), random_prompt(200, 77)
    assert miss_of(alice, prompt[:10]) is None
    assert miss_of(alice, prompt) == "new"
    eventually(lambda: alice.cache.lookup(tokens=prompt, tier="disk")["cached_tokens"] == 192)
    assert miss_of(alice, prompt) is None
    assert miss_of(alice, prompt + prompt) == "new"
    assert miss_of(alice, prompt, cache_salt="s") == "new"
    asked = {"tokens": prompt, "cache_salt": "s", "tenant": "alice"}
    assert cluster.cache.explain(**asked)["last_request"]["miss"] == "another salt"
    assert alice.cache.explain(**asked)["last_request"]["miss"] == "new"
    assert miss_of(bob, prompt, cache_salt="t") == "new"
    cluster.wait_until_idle()
    alice.cache.clear(tokens=prompt)
    assert miss_of(alice, prompt) == "cleared"


def test_a_prefix_that_placement_leaves_with_a_peer_is_declined(cluster):
    def lender_is_known():
        return cluster.workers()["decode-0"]["blocks"]["in_use"] == 3

    prefix = random_prompt(48, 78)  # less than a chunk, so only that pool holds it
    cluster.cache.pin(tokens=prefix, worker="decode-0")
    eventually(lender_is_known)
    assert miss_of(cluster, prefix + random_prompt(40, 79)) == "declined"  # `Holder` never fetches


@pytest.mark.parametrize("stream", [False, True])
def test_a_past_request_is_explained_to_its_tenant_and_to_admins(cluster, stream):
    alice, bob = cluster.with_key(ALICE), cluster.with_key(BOB)
    body = {"model": cluster.model, "max_tokens": 2, "stream": stream} | chat(f"{stream} {STORY}")
    response = alice.http.post("/v1/chat/completions", json=body, headers={"x-request-id": "mine"})
    assert response.headers["x-request-id"] == "mine"
    name = re.search(r'"id":"([^"]+)"', response.text)[1]
    for client, request_id in ((alice, name), (alice, "mine"), (cluster, name)):
        answer = client.cache.explain(request_id=request_id)
        assert (answer["request_id"], answer["miss"], answer["cached_tokens"]) == (name, "new", 0)
    with pytest.raises(KVFabricError, match="no record of a request"):
        bob.cache.explain(request_id=name)
    assert alice.cache.explain(**body)["last_request"]["request_id"] == name
    assert bob.cache.explain(**body)["last_request"] is None


def test_the_command_explains_a_past_request(cluster):
    name = cluster.http.post("/v1/completions", json={"prompt": "Never seen. " * 4}).json()["id"]
    arguments = ("cache", "explain", "--request-id", name, "--url", cluster.url)
    shown = kvfabric(*arguments, env={"KVFABRIC_API_KEY": cluster.key}).stdout
    assert "found 0 of 48 tokens cached" in shown and "from 0 to 48 were new" in shown


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        (chat(RULES + STORY), chat(f"{RULES} {STORY}"), "whitespace"),
        (
            chat(f'{{"a": 1, "b": 2}} {STORY}'),
            chat(f'{{"b": 2, "a": 1}} {STORY}'),
            "JSON key order",
        ),
        (
            chat(f"<doc>{RULES}</doc><doc>a</doc>"),
            chat(f"<doc>a</doc><doc>{RULES}</doc>"),
            "document order",
        ),
        (chat(f"Today is 5 May 2031. {STORY}"), chat(f"Today is 6 May 2031. {STORY}"), "timestamp"),
        (chat(RULES + STORY), chat(STORY), "truncation"),
        (chat(RULES), {"prompt": RULES}, "chat template"),
        (chat(RULES), chat(STORY), "content"),
        (chat(RULES), chat(RULES, cache_salt="x"), "cache_salt"),
        (
            chat(RULES, tools=[{"name": "f"}, {"name": "g"}]),
            chat(RULES, tools=[{"name": "g"}, {"name": "f"}]),
            "tool order",
        ),
        (
            chat(RULES, tools=[{"name": "f", "a": 1}]),
            chat(RULES, tools=[{"a": 1, "name": "f"}]),
            "JSON key order",
        ),
    ],
)
def test_it_names_the_likely_cause_between_two_requests(running, one, other, cause):
    assert running.cache.explain(**one, other=other)["cause"] == cause
