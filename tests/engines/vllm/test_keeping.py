"""What a turn leaves in the tiers: it saves only what it adds, and its hints are obeyed."""

import itertools
from functools import partial
from unittest import mock

import msgspec
import pytest
from vllm.v1.request import RequestStatus

from kvfabric.cache.store.index import Spared
from kvfabric.control.routing import Manage, Prompt
from kvfabric.engines.vllm.patches.versions import has_release
from tests.engines.vllm import stepped, test_hybrid
from tests.engines.vllm.test_hybrid import computed, empty_pool, settle
from tests.engines.vllm.test_scheduler import answer_to, finish, prompt_of

HOST = {"host_cache": "4MiB"}
_messages = itertools.count()
make = test_hybrid.make


@pytest.fixture
def engine(make):
    return make("ffff", **HOST)


def retained(seconds=600, session="s"):
    return {"kvfabric": {"retention": {"seconds": seconds, "session": session}}}


def hinted(*actions, session="s"):
    """Within this, requests have vLLM's hints. An action is a type, and perhaps a payload."""
    if not has_release((0, 36)):
        pytest.skip("this vLLM may have no hints")
    from vllm.v1 import kv_hints as hints

    pairs = [(each, {}) if isinstance(each, str) else each for each in actions]
    listed = [hints.KvHintAction(str(at), kind, "1", it) for at, (kind, it) in enumerate(pairs)]
    envelope = hints.KvHintsEnvelope("0.1", str(next(_messages)), listed)
    with_hints = partial(stepped.Request, kv_hints=envelope, session_id=session)
    return mock.patch.object(stepped, "Request", with_hints)


def stored(engine, prompt, tier="host"):
    """Return the tier's tokens of a prompt, and for about how long they are retained."""
    job = Manage("", "lookup", Prompt(prompt), tier=tier)
    for row in engine.worker.loop.run(engine.worker.admin.handle(job)):
        return row["tokens"], row["retained_s"] and round(row["retained_s"], -2)


def evict_all_that_is_not_retained(engine, tier="host"):
    store = engine.worker.cache.tiers[tier].store
    store._free(store.index.state().used - store.index.retained.bytes_of(None), Spared(set()))
    assert not store.counters["retained_evictions"]


def holds_of(engine):
    """Return a list that gets each range of tokens whose blocks are held for a save."""
    holder, ranges = engine.side.adapter.holder, []
    hold = holder.hold_chunks
    holder.hold_chunks = lambda request, *edges: ranges.append(edges) or hold(request, *edges)
    return ranges


@pytest.mark.parametrize("overlap", [False, True])
def test_a_turn_holds_only_the_blocks_that_it_adds(make, overlap):
    engine = make("ffff", step_tokens=32, overlap=overlap, **HOST)
    computed(engine, history := prompt_of(130))
    holds = holds_of(engine)
    computed(engine, turn := history + prompt_of(100, 1))
    assert min(start for start, _ in holds) == 128 and stored(engine, turn) == (224, None)
    holds.clear()
    computed(engine, turn)
    assert holds == []


def test_a_prefix_that_the_tier_has_lost_is_saved_again_from_the_pool(engine):
    computed(engine, history := prompt_of(130))
    request = engine.add(turn := history + prompt_of(40, 1), 30)
    stepped.run([engine], lambda: request.num_output_tokens > 2)
    engine.worker.loop.run(engine.worker.admin.handle(Manage("", "clear", tier="host")))
    finish([engine], request, turn, 42)
    settle(engine)
    empty_pool(engine)
    assert computed(engine, turn + answer_to(turn, 30)) == 200 - 192


def test_a_session_that_overflows_the_tier_is_not_held_again(make):
    engine = make("ffff", host_cache=30_000)
    computed(engine, history := prompt_of(200))
    assert stored(engine, history) == (96, None)
    holds = holds_of(engine)
    computed(engine, history + prompt_of(40, 1))
    assert holds == [(192, 224)]


@pytest.mark.parametrize("layers", ["ffff", "fwfw", "fsss"])
def test_a_retained_turn_keeps_its_answer_and_its_checkpoints(make, layers, tmp_path):
    prefiller, decoder = (
        make(layers, role, disk_cache=str(tmp_path)) for role in ("kv_producer", "kv_consumer")
    )
    prompt, ours = prompt_of(140), retained()["kvfabric"]
    ticket = msgspec.to_builtins(prefiller.worker.info.ticket("job"))
    to_prefill = {"do_remote_decode": True, "kvfabric": ours | {"job": "job"}}
    to_decode = {"do_remote_prefill": True, "kvfabric": ours | {"ticket": ticket}}
    theirs, request = prefiller.add(prompt, params=to_prefill), decoder.add(prompt, 54, to_decode)
    stepped.run([prefiller], theirs.is_finished)
    prefiller.worker.loop.run(prefiller.worker.cache.flush())
    stepped.run([prefiller, decoder], request.is_finished)
    settle(decoder)
    computed(decoder, other := prompt_of(100, 1))
    before = [stored(decoder, each, "disk") for each in (prompt, list(request.all_token_ids))]
    evict_all_that_is_not_retained(decoder, "disk")
    assert stored(decoder, other, "disk") is None
    after = [stored(decoder, each, "disk") for each in (prompt, list(request.all_token_ids))]
    assert before == after == [(128, 600), (192, 600)]


def test_a_turn_that_saves_nothing_or_is_aborted_renews_its_session(engine):
    computed(engine, prompt := prompt_of(100), params=retained(300))
    computed(engine, prompt, params=retained(600))
    assert stored(engine, prompt) == (96, 600)
    request = engine.add(prompt + prompt_of(50, 1), params=retained(900))
    engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    settle(engine)
    assert stored(engine, prompt) == (96, 900)
    computed(engine, [1, 2], params=retained(0))
    assert stored(engine, prompt) == (96, None)


@pytest.mark.parametrize("told", ["long", {"seconds": -1}, {"seconds": float("nan")}, {}])
def test_a_malformed_retention_is_ignored(engine, told):
    computed(engine, prompt := prompt_of(100), params={"kvfabric": {"retention": told}})
    assert stored(engine, prompt) == (96, None)


def test_vllms_hints_retain_with_its_defaults_and_limits_unless_our_router_says(engine):
    first, second, third = (prompt_of(100, seed) for seed in range(3))
    with hinted("cpu.retain"):
        computed(engine, first)
    assert stored(engine, first) == (96, 300)
    with hinted(("cpu.retain", {"ttl_s": 10**6})):
        computed(engine, second)
    assert stored(engine, first) == stored(engine, second) == (96, 3600)
    with hinted("cpu.release", ("cpu.retain", {"lease_id": "another", "ttl_s": 900})):
        computed(engine, third, params=retained(session="ours"))
    assert [stored(engine, each)[1] for each in (first, second, third)] == [None, None, 600]


def test_a_release_reaches_its_session_after_the_weights_have_changed(engine):
    engine.side.weights.on_update("a test")
    with hinted("cpu.retain"):
        computed(engine, prompt := prompt_of(100))
    assert stored(engine, prompt) == (96, 300)
    with hinted("cpu.release"):
        computed(engine, [1, 2])
    assert stored(engine, prompt) == (96, None)


def test_a_release_also_ends_what_a_running_request_would_retain(engine):
    with hinted("cpu.retain"):
        running = engine.add(prompt := prompt_of(100), 20)
    with hinted("cpu.release"):
        computed(engine, [1, 2])
    assert running.is_finished() and stored(engine, prompt) == (96, None)


def test_vllms_hints_invalidate_a_lease_or_what_one_request_adds(engine):
    computed(engine, prompt := prompt_of(100), params=retained())
    with hinted(("cpu.invalidate", {"scope": "request"})):
        computed(engine, longer := prompt + prompt_of(100, 1), params=retained(900))
    assert stored(engine, longer) == (96, 900)
    with hinted(("cpu.invalidate", {"lease_id": "s"})):
        computed(engine, [1, 2], params=retained(session="ours"))
    assert stored(engine, prompt) is None
