import pytest

from tests.canonical.test_canonical import chat
from tests.models import random_prompt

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
    assert answer["cause"] == "evicted" and "the pool of decode-0" in answer["detail"]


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
