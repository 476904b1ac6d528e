"""Tokens in pages, hashes that are continued, and the memory that turns take."""

import random

import pytest

from kvfabric.control.routing import PAGE_TOKENS, Prompt, seen_prompt
from kvfabric.kv.keys import Scope, block_hints, pack_tokens, shared_length
from kvfabric.router.budget import MemoryBudget
from kvfabric.router.generation import Generation
from kvfabric.router.misses import ledger
from kvfabric.router.options import RouterOptions
from kvfabric.router.sessions.prefixes import Prefixes
from kvfabric.router.sessions.turns import Fingerprint, Turn, Turns
from kvfabric.router.workers.cluster import Revision

EDGES = [0, 1, 15, 16, PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1, 3 * PAGE_TOKENS, 9000]


@pytest.mark.parametrize(("block_tokens", "lookahead"), [(16, 0), (16, 3), (528, 1), (4096, 0)])
def test_a_prompt_that_is_learned_turn_by_turn_has_the_hashes_of_the_whole(block_tokens, lookahead):
    scope = Scope(model="m", revision="r", dtype="d", lookahead=lookahead)
    revision = Revision(scope, 256, RouterOptions().scheduler())
    revision.scheduler.block_sizes = {block_tokens}
    dice, tokens, generation = random.Random(block_tokens), [], Generation("", Prompt([]), 1, 0)
    for _ in range(60):
        earlier = tokens
        kept = dice.choice([*EDGES, len(tokens), len(tokens), max(len(tokens) - 2, 0)])
        tokens = tokens[:kept] + dice.choices(range(1 << 17), k=dice.choice(EDGES))
        known = generation.prefixes.tokens
        seen = seen_prompt([page.digest for page in known.pages], pack_tokens(tokens), ())
        generation.record_seen(seen, block_tokens)
        learned = generation.prefixes
        assert list(learned.tokens) == tokens and learned.tokens[7:5000] == tokens[7:5000]
        assert known.shared_with(learned.tokens) == shared_length(earlier, tokens)
        trail = learned.trail(revision)
        assert trail.hints == block_hints(
            scope.root(), pack_tokens(tokens), block_tokens, lookahead
        )
        assert trail.digests == Prefixes(Prompt(tokens)).trail(revision).digests


def test_turns_share_their_pages_and_give_all_their_memory_back():
    budget = MemoryBudget(1 << 30)
    turns, tokens, sizes = Turns(budget), random.Random(0).choices(range(1 << 17), k=160_000), []
    for number, length in enumerate([150_000, 152_000, 154_000, 100]):
        fingerprint = Fingerprint(bytes([number]), b"", 0)
        turn = Turn(str(number), Prefixes(Prompt(tokens[:length])), fingerprint)
        turns.remember(turn, str(number - 1), has_session=False)
        sizes.append(budget.remembered)
    assert sizes[0] < 3 * 150_000 and sizes[2] - sizes[0] < 30_000
    assert list(turns.of_conversation(b"\1").prefixes.tokens) == tokens[:152_000]
    for number, length in [(2, 154_000), (3, 100)]:  # A request may be tried again.
        turns.remember(
            Turn(str(number), Prefixes(Prompt(tokens[:length])), None), None, has_session=False
        )
    assert budget.remembered == sizes[-1]
    while budget.forget_one():
        pass
    assert (budget.remembered, turns.of_conversation(b"\1"), turns._pages) == (0, None, {})


def test_the_ledger_finds_requests_by_their_names_and_forgets_those_with_them(monkeypatch):
    monkeypatch.setattr(ledger, "REQUESTS", 3)
    monkeypatch.setattr(ledger, "SESSIONS", 2)
    book = ledger.Ledger(MemoryBudget(1 << 20))
    for number, model in enumerate("mmmnmm"):
        request = ledger.PastRequest(
            f"id-{number:012}", "t", 0, model, "s" if number > 1 else str(number)
        )
        book.enter(request, None)
        book.add_alias(request, "same")
    for name in ("same", "id-000000000005", "000000005/1"):
        assert book.request_named(name, "t", "") is request
        assert book.request_named(name, "u", None) is book.request_named(name, None, "x") is None
    assert book.request_named("id-000000000002", None, None) is None
    assert [each.model for each in book.requests_in("s", None, None)] == ["n", "m", "m"]
    assert (len(book._by_name), list(book._by_session)) == (7, ["s"])
