"""The history from which the router tells why a prompt missed."""

import gc
import sys
from array import array

import pytest

from kvfabric.control.routing import Prompt
from kvfabric.kv.keys import Scope, block_keys, hint_of, pack_tokens
from kvfabric.router.misses.history import History, Trail, continue_digests, digest_seed

SCOPE = Scope(model="m", revision="r", dtype="float32")
TOKENS = list(range(100))
SIBLING = [*TOKENS[:40], *range(500, 560)]


def hints_of(prompt):
    return [hint_of(key) for key in block_keys(prompt.scope(SCOPE).root(), prompt.tokens, 16)]


def trail_of(prompt, packed, hints, size, variant=""):
    digests = continue_digests(array("q"), packed, size, digest_seed(prompt.tenant, variant, ()))
    hints = array("q", hints)
    return Trail(prompt, prompt.tokens, size, hints, hash(variant), digests, hash(prompt.salt))


def trail(tokens=TOKENS, variant="", **scope):
    prompt = Prompt(tokens, **scope)
    return trail_of(prompt, pack_tokens(prompt.tokens), hints_of(prompt), 16, variant)


def why(history, asked, cached=0):
    return tuple(history.why_missed(history.recall(asked), cached))


@pytest.fixture
def history():
    history = History()
    history.note_cached(trail(), 96, reused=0)
    return history


@pytest.mark.parametrize(
    ("asked", "cached", "finding"),
    [
        (trail(), 0, ("evicted", 96)),
        (trail(), 64, ("evicted", 96)),
        (trail(SIBLING), 0, ("evicted", 32)),
        (trail(SIBLING), 32, ("new", None)),
        (trail(TOKENS[16:]), 0, ("new", None)),
        (trail([1, 0, *TOKENS[2:]], salt="s"), 0, ("new", None)),
        (trail(salt="s"), 0, ("another salt", 96)),
        (trail(SIBLING, salt="s"), 16, ("another salt", 32)),
        (trail(SIBLING, salt="s"), 32, ("new", None)),
        (trail(tenant="bob"), 0, ("new", None)),
        (trail(tenant="bob", salt="s"), 0, ("new", None)),
        (trail(variant="an adapter"), 0, ("new", None)),
        (trail(lossy=True), 0, ("new", None)),
    ],
)
def test_the_first_missed_block_gives_the_cause(history, asked, cached, finding):
    assert why(history, asked, cached) == finding


@pytest.mark.parametrize(
    ("tenant", "older_than", "prefix", "cached", "miss"),
    [
        (None, None, None, 0, "cleared"),
        ("bob", None, None, 0, "evicted"),
        (None, 3600, None, 0, "evicted"),
        (None, None, trail(TOKENS[:10]), 0, "cleared"),
        (None, None, trail(TOKENS[:40]), 64, "cleared"),
        (None, None, trail(SIBLING), 0, "cleared"),
        (None, None, trail(SIBLING), 32, "evicted"),
        (None, None, trail([*TOKENS[:35], 7]), 32, "evicted"),
        (None, None, trail(salt="s"), 0, "evicted"),
        (None, None, trail(TOKENS[:10], tenant="bob"), 0, "evicted"),
    ],
)
def test_a_clear_explains_only_what_it_selected(history, tenant, older_than, prefix, cached, miss):
    history.note_cleared(tenant, older_than, prefix)
    assert why(history, trail(), cached)[0] == miss


def test_a_clear_does_not_explain_what_was_cached_after_it(history):
    history.note_cleared(None, None, None)
    history.note_cached(trail(), 96, reused=0)
    assert why(history, trail())[0] == "evicted"


def test_a_prompt_that_another_request_brings_meanwhile_is_still_new():
    history = History()
    at_arrival = history.recall(trail())
    history.note_cached(trail(), 96, reused=0)
    assert history.why_missed(at_arrival, 0).miss == "new"


def test_a_forgotten_prompt_is_new():
    history = History(blocks=8)
    history.note_cached(trail(), 96, reused=0)
    history.note_cached(trail(list(range(1000, 17_000))), 16_000, reused=0)
    assert why(history, trail()) == ("new", None)


def test_a_long_prompt_runs_no_more_python_than_a_short_one():
    def lines_run(length):
        prompt, history, lines = Prompt(list(range(length))), History(), []
        hints = hints_of(prompt)

        def count(frame, event, argument):
            lines.append(event)
            return count

        before = sys.gettrace()
        gc.disable()  # A collection would run the finalizers of other tests' objects.
        sys.settrace(count)
        try:
            asked = trail_of(prompt, pack_tokens(prompt.tokens), hints, 16)
            history.note_cached(asked, length, reused=0)
            history.why_missed(history.recall(asked), 0)
        finally:
            sys.settrace(before)
            gc.enable()
        return len(lines)

    lines_run(100)  # The first call may import and cache things.
    assert lines_run(128_000) < 2 * lines_run(100)
