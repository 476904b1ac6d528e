import asyncio
import contextlib
import random
import re

import msgspec
import pytest
import torch
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from kvfabric.base.errors import UsageError
from kvfabric.cache import save
from kvfabric.control.routing import Lend, Prompt
from kvfabric.engines.vllm.server.stats import Stats
from kvfabric.kv.pool import BlockCounts
from tests.engines.vllm.stepped import SteppedEngine, next_token, run

PREFILL = {"do_remote_decode": True}


@pytest.fixture
def pair(model):
    with contextlib.ExitStack() as stack:

        def make(theirs=None, ours=None, **both):
            return [
                stack.enter_context(
                    contextlib.closing(SteppedEngine(model, role, **both | (own or {})))
                )
                for role, own in (("kv_producer", theirs), ("kv_consumer", ours))
            ]

        yield make


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(200), k=length)


def answer_to(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def prefilled(prefiller, prompt):
    """As behind vllm-router: the parameters for the decoder come with the prefiller's reply."""
    request = prefiller.add(prompt, params=dict(PREFILL))
    run([prefiller], lambda: request.request_id in prefiller.replies)
    return prefiller.replies[request.request_id].kv_transfer_params


def streamed(prefiller, decoder, prompt, count=4, job="job"):
    """As behind our router: both get the request at once."""
    ticket = prefiller.worker.info.ticket(job)
    theirs = prefiller.add(prompt, params=PREFILL | {"kvfabric": {"job": job}})
    params = {"do_remote_prefill": True, "kvfabric": {"ticket": msgspec.to_builtins(ticket)}}
    return theirs, decoder.add(prompt, count, params)


def finish(engines, request, prompt, computed):
    """It must give the right tokens, having computed that much of the prompt, and leak nothing."""
    run(engines, request.is_finished)
    count = request.sampling_params.max_tokens
    assert list(request.output_token_ids) == answer_to(prompt, count)
    assert engines[-1].computed[request.request_id] == computed + count - 1
    run(engines, lambda: not any(engine.blocks_in_use for engine in engines), timeout=5)


@pytest.mark.parametrize("seed", range(30))
def test_resharding_is_right_byte_for_byte(pair, seed):
    rng = random.Random(seed)

    def side():
        block, order = (
            rng.choice([16, 32, 48]),
            rng.choice(["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC"]),
        )
        kernel_block = 16 if order in ("LBHNC", "LBNHC") and rng.random() < 0.5 else block
        return {
            "ranks": rng.choice([1, 2, 4]),
            "block": block,
            "kernel_block": kernel_block,
            "order": order,
        }

    engines = pair(side(), side(), heads=rng.choice([1, 2, 4, 8]), mla=seed % 5 == 0)
    prompt = prompt_of(rng.choice([2, 15, 16, 17, 47, 96, 97, 200]), seed)
    if seed % 2:
        request = streamed(*engines, prompt)[1]
    else:
        request = engines[1].add(prompt, 4, prefilled(engines[0], prompt))
    finish(engines, request, prompt, computed=1)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", [31, 32, 33, 48, 49, 200])
def test_sliding_windows_go_with_full_attention(pair, length, overlap):
    engines, prompt = pair({"ranks": 2}, window=17, overlap=overlap), prompt_of(length)
    finish(engines, streamed(*engines, prompt)[1], prompt, computed=1)


def loads(decoder):
    """Has the receipts of the decoder's loads put into the list that it returns."""
    receipts = []
    decoder.worker.on_transfer = lambda receipt, failed: receipts.append(receipt)
    return receipts


def test_only_the_blocks_that_the_decoder_lacks_are_moved(pair):
    engines = prefiller, decoder = pair()
    receipts, shared = loads(decoder), prompt_of(96)
    for prompt in ([*shared, 1, 2], [*shared, 3, 4, 5]):
        finish(engines, decoder.add(prompt, 4, prefilled(prefiller, prompt)), prompt, computed=1)
    assert [receipt.bytes for receipt in receipts] == [98 * 256, 3 * 256]


@pytest.mark.parametrize("overlap", [False, True])
def test_the_kv_streams_while_prefill_runs(pair, overlap):
    engines = prefiller, decoder = pair(overlap=overlap)
    prompt = prompt_of(200)
    theirs, ours = streamed(prefiller, decoder, prompt)
    run([prefiller], lambda: prefiller.computed[theirs.request_id])
    cache = decoder.caches[0]["model.layers.3.self_attn.attn"].view(torch.int32)
    run([decoder], lambda: cache.count_nonzero() == 64 * cache.shape[1] * cache.shape[3])
    assert not theirs.is_finished()
    finish(engines, ours, prompt, computed=1)


@pytest.mark.parametrize(
    ("ours", "named"),
    [({"dtype": torch.int32}, "KV dtype"), ({"window": 32}, "number of KV groups")],
)
def test_a_mismatch_is_refused_by_name_and_recomputed(pair, ours, named):
    engines = prefiller, decoder = pair(ours=ours)
    receipts, prompt = loads(decoder), prompt_of(50)
    finish(engines, decoder.add(prompt, 4, prefilled(prefiller, prompt)), prompt, computed=50)
    assert named in receipts[0].fallbacks[0]


def test_kv_for_another_prompt_or_salt_is_not_taken(pair):
    engines = prefiller, decoder = pair()
    prompt = prompt_of(50)
    finish(engines, decoder.add(prompt, 4, prefilled(prefiller, prompt_of(50, 1))), prompt, 50)
    finish(engines, decoder.add(prompt, 4, prefilled(prefiller, prompt), salt="x"), prompt, 50)


@pytest.mark.parametrize(
    "ticket", [None, 7, {"id": "x", "producer": "x", "incarnation": "x", "address": "no port"}]
)
def test_bad_parameters_cost_only_a_recompute(pair, ticket):
    _, decoder = pair()
    prompt, params = prompt_of(50), {"do_remote_prefill": True, "kvfabric": {"ticket": ticket}}
    finish([decoder], decoder.add(prompt, 4, params), prompt, computed=50)


@pytest.mark.parametrize("recompute", [True, False])
def test_a_pull_after_the_lease_lapsed_and_its_blocks_were_reused(
    pair, recompute, caplog, monkeypatch
):
    engines = prefiller, decoder = pair(
        {"kv_lease_duration": 0.5}, {"recompute": recompute}, blocks=17
    )
    prompt = prompt_of(200)
    params = prefilled(prefiller, prompt)
    run([prefiller], lambda: not prefiller.blocks_in_use)
    other = prefiller.add(prompt_of(250, 1))
    run([prefiller], other.is_finished)
    request, failures = decoder.add(prompt, 4, params), []
    monkeypatch.setattr(Stats, "record", lambda _, receipt, failed: failures.append(failed))
    if recompute:
        finish(engines, request, prompt, computed=200)
    else:
        run(engines, request.is_finished)
        assert decoder.replies[request.request_id].finish_reason == FinishReason.ERROR
        assert re.search("failed, because .* the lease lapsed", caplog.text)
    assert failures == [True]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_preempted_prefill_revokes_its_lease_and_nothing_bad_is_cached(pair, overlap):
    engines = prefiller, decoder = pair({"blocks": 17}, overlap=overlap, step_tokens=32)
    prefiller.scheduler.scheduler_reserve_full_isl = False
    older = prefiller.add(prompt_of(120, 1), 100)
    run([prefiller], lambda: older.num_output_tokens)
    receipts, prompt = loads(decoder), prompt_of(200)
    theirs, ours = streamed(prefiller, decoder, prompt)
    for _ in range(2):
        prefiller.step()
    run([decoder], lambda: ours.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    run(engines, lambda: theirs.num_preemptions)
    finish(engines, ours, prompt, computed=200)
    assert "preempted" in receipts[0].fallbacks[0]
    assert receipts[0].fallback_causes == ["handoff_failed"]  # The decoder was not preempted.
    finish([decoder], decoder.add(prompt, 4), prompt, computed=8)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("who", ["prefiller", "queued decoder", "loading decoder"])
def test_an_abort_frees_the_blocks_on_both_sides(pair, who, overlap):
    engines = prefiller, decoder = pair(ours={"ranks": 2}, overlap=overlap)
    prompt = prompt_of(200)
    theirs, ours = streamed(prefiller, decoder, prompt)
    run([prefiller], lambda: prefiller.computed[theirs.request_id])
    if who != "queued decoder":
        run([decoder], lambda: ours.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    if who == "prefiller":
        prefiller.scheduler.finish_requests(theirs.request_id, RequestStatus.FINISHED_ABORTED)
        return finish(engines, ours, prompt, computed=200)
    decoder.scheduler.finish_requests(ours.request_id, RequestStatus.FINISHED_ABORTED)
    run(engines, lambda: theirs.is_finished() and not any(e.blocks_in_use for e in engines), 5)
    finish([decoder], decoder.add(prompt, 4), prompt, computed=200)


def test_a_decoder_that_is_preempted_after_its_load_recomputes(pair):
    engines = prefiller, decoder = pair(ours={"blocks": 17})
    prompts = [prompt_of(100, seed) for seed in range(2)]
    requests = [decoder.add(prompt, 100, prefilled(prefiller, prompt)) for prompt in prompts]
    run(engines, lambda: all(request.is_finished() for request in requests))
    assert any(request.num_preemptions for request in requests)
    assert [list(r.output_token_ids) for r in requests] == [answer_to(p, 100) for p in prompts]


def test_the_choices_of_one_request_share_one_load(pair):
    engines = prefiller, decoder = pair()
    receipts, prompt = loads(decoder), prompt_of(100)
    params = prefilled(prefiller, prompt)
    first, second = (decoder.add(prompt, 4, params) for _ in range(2))
    finish(engines, first, prompt, computed=1)
    finish(engines, second, prompt, computed=4)
    assert len(receipts) == 1


def test_a_prefix_hit_is_not_announced_before_the_step_that_writes_it(pair):
    engines = prefiller, decoder = pair(step_tokens=200, overlap=True)
    shared = prompt_of(96)
    prefiller.add([*shared, 1])
    prompt = [*shared, 2, 3]
    _, ours = streamed(prefiller, decoder, prompt)
    prefiller.step()  # schedules both, and runs neither
    run([decoder], lambda: ours.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    for _ in range(200):
        run([decoder], iter([False, True]).__next__)
    assert not any(cache.any() for cache in decoder.caches[0].values())
    finish(engines, ours, prompt, computed=1)


def fetching(peer, prompt, salt=None, spare_from=None):
    """Has `peer` lend as its router would. Returns the parameters with which to fetch."""
    ticket = peer.worker.info.ticket(f"prefix-{len(prompt)}-{random.random()}")
    peer.worker.loop.spawn(
        peer.worker.lend(Lend("prefix", ticket, Prompt(prompt, salt), spare_from))
    )
    peer.worker.loop.run(asyncio.sleep(0.05))
    peer.lent = lambda: peer.worker.agent.offer(name=ticket.id)
    return {"kvfabric": {"fetch": {"ticket": msgspec.to_builtins(ticket), "tokens": len(prompt)}}}


def listed_tokens(engine):
    engine.worker.loop.run(asyncio.sleep(0))
    return len(engine.worker.catalog.labels) * 16


@pytest.mark.parametrize("overlap", [False, True])
def test_a_busy_peer_lends_its_prefix_past_its_queue(pair, overlap):
    engines = peer, engine = pair({"ranks": 2, "blocks": 256}, {"block": 32}, overlap=overlap)
    run([peer], peer.add(prompt := prompt_of(100)).is_finished)
    queued = [peer.add(prompt_of(200, seed)) for seed in range(1, 9)]
    request = engine.add(longer := prompt + prompt_of(50, 9), 4, fetching(peer, prompt))
    for _ in range(2):
        peer.step()
    run([engine], request.is_finished)
    assert not any(each.is_finished() for each in queued)
    finish(engines, request, longer, computed=150 - 96)


def test_an_idle_peer_lends_its_prefix_without_a_request_or_a_step(pair):
    peer, engine = pair()
    run([peer], peer.add(prompt := prompt_of(100)).is_finished)
    finish([engine], engine.add(prompt, 4, fetching(peer, prompt)), prompt, computed=4)
    assert len(peer.computed) == 1
    finish([peer], peer.add(prompt, 4), prompt, computed=4)


@pytest.mark.parametrize(("spare_from", "kept", "of_older"), [(None, 96, 32), (32, 32, 96)])
def test_a_prefix_that_has_moved_is_the_first_that_its_source_evicts(
    pair, spare_from, kept, of_older
):
    peer, engine = pair({"blocks": 17})
    older, prompt = prompt_of(100, 1), prompt_of(100)
    for each in older, prompt:
        run([peer], peer.add(each).is_finished)
    finish([engine], engine.add(prompt, 4, fetching(peer, prompt, None, spare_from)), prompt, 4)
    run([peer], lambda: not peer.blocks_in_use)
    run([peer], peer.add(prompt_of(120, 2)).is_finished)
    hits = [
        peer.scheduler.kv_cache_manager.get_computed_blocks(peer.add(each))[1]
        for each in (prompt, older)
    ]
    assert hits == [kept, of_older]


def test_requests_that_wake_an_idle_peer_cannot_take_the_blocks_that_it_has_lent(pair):
    engines = peer, engine = pair({"blocks": 17})
    run([peer], peer.add(prompt := prompt_of(100)).is_finished)
    params = fetching(peer, prompt)
    for seed in range(1, 4):
        run([peer], peer.add(prompt_of(150, seed)).is_finished)
    finish(engines, engine.add(prompt, 4, params), prompt, computed=4)


def test_a_prefix_is_not_lent_before_the_step_that_writes_it(pair):
    engines = peer, engine = pair(step_tokens=200, overlap=True)
    theirs = peer.add(prompt := prompt_of(100))
    peer.step()  # schedules it, so vLLM counts its blocks as cached, and does not run it
    request = engine.add(prompt, 4, fetching(peer, prompt))
    attend, peer._attend = peer._attend, lambda *each: (let_it_try(), attend(*each))

    def let_it_try():
        for _ in range(20):
            run([engine], iter([False, True]).__next__)

    finish(engines, request, prompt, computed=100)
    assert theirs.is_finished() and engine.scheduler.reset_prefix_cache()
    finish(engines, engine.add(prompt, 4, fetching(peer, prompt)), prompt, computed=4)


def test_an_aborted_request_leaves_nothing_of_a_prefix_hit_that_is_not_written_yet(pair):
    engine, _ = pair({"host_cache": "1MiB", "chunk_tokens": 32}, step_tokens=200, overlap=True)
    store, shared = engine.worker.cache.tiers["host"].store, prompt_of(96)
    writer, aborted = engine.add([*shared, 1]), engine.add([*shared, 2])
    engine.step()  # schedules both, the second with a hit on the first, and runs neither
    engine.scheduler.finish_requests(aborted.request_id, RequestStatus.FINISHED_ABORTED)
    engine.worker.loop.run(engine.worker.cache.flush())
    assert (store.index.state().entries, listed_tokens(engine)) == (0, 0)
    run([engine], lambda: writer.is_finished() and store.index.state().entries == 3)
    run([engine], lambda: not engine.blocks_in_use)
    assert engine.scheduler.reset_prefix_cache()
    finish([engine], engine.add([*shared, 3], 4), [*shared, 3], computed=1)


def test_a_second_prefill_that_claims_a_job_leaves_the_first_alone(pair):
    engines = prefiller, decoder = pair()
    _, ours = streamed(prefiller, decoder, prompt := prompt_of(200))
    other = prefiller.add(prompt_of(50, 1), params=PREFILL | {"kvfabric": {"job": "job"}})
    run([prefiller], lambda: other.request_id in prefiller.replies)
    second = decoder.add(
        prompt_of(50, 1), 4, prefiller.replies[other.request_id].kv_transfer_params
    )
    finish(engines, ours, prompt, computed=1)
    finish(engines, second, prompt_of(50, 1), computed=1)


def test_the_index_follows_vllms_evictions_and_resets(pair):
    engine, _ = pair({"blocks": 17})
    run([engine], engine.add(prompt_of(100)).is_finished)
    assert listed_tokens(engine) == 96
    first = set(engine.worker.catalog.labels)
    run([engine], engine.add(prompt_of(250, 1)).is_finished)
    assert listed_tokens(engine) == 240
    assert first.isdisjoint(engine.worker.catalog.labels)
    assert engine.side.adapter.blocks() == BlockCounts(total=16, free=1, cached=15, in_use=0)
    assert engine.scheduler.reset_prefix_cache()
    run([engine], engine.add(prompt_of(5)).is_finished)
    assert listed_tokens(engine) == 0


@pytest.mark.parametrize(("their_ranks", "our_ranks"), [(1, 1), (2, 1), (1, 2)])
def test_a_peer_lends_what_only_its_host_memory_holds_without_a_step(pair, their_ranks, our_ranks):
    theirs = {"ranks": their_ranks, "host_cache": "1MiB"}
    peer, engine = pair(theirs, {"ranks": our_ranks}, chunk_tokens=32)
    store = peer.worker.cache.tiers["host"].store
    peer.add(prompt := prompt_of(100))
    run([peer], lambda: store.index.state().entries == 3 and not peer.blocks_in_use)
    assert peer.scheduler.reset_prefix_cache()

    async def ticket():
        return msgspec.to_builtins(peer.worker.cache.ticket())

    params = {"kvfabric": {"fetch": {"ticket": peer.worker.loop.run(ticket()), "tokens": 96}}}
    finish([engine], engine.add(prompt, 4, params), prompt, computed=4)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_save_begins_while_the_prefill_goes_on(pair, overlap):
    engine, _ = pair({"host_cache": "1MiB", "chunk_tokens": 32}, step_tokens=32, overlap=overlap)
    store, request = (
        engine.worker.cache.tiers["host"].store,
        engine.add(prompt := prompt_of(200)),
    )
    run([engine], lambda: engine.computed[request.request_id] >= 128)
    run([], lambda: store.index.state().entries >= 2)
    assert not request.is_finished()
    run([engine], lambda: store.index.state().entries == 6 and not engine.blocks_in_use)
    assert engine.scheduler.reset_prefix_cache()
    finish([engine], engine.add(prompt, 4), prompt, computed=8)


@pytest.mark.parametrize(("theirs", "ours"), [(2, 1), (1, 4), (4, 2)])
def test_a_folder_serves_an_engine_that_splits_its_heads_otherwise(pair, tmp_path, theirs, ours):
    tiers = {"disk_cache": str(tmp_path), "chunk_tokens": 32}
    first, second = pair({"ranks": theirs, "order": "BLNHC"}, {"ranks": ours}, **tiers)
    first.add(prompt := prompt_of(200))
    run([first], lambda: len(list(tmp_path.rglob("kv-*"))) == 6 and not first.blocks_in_use)
    finish([second], second.add(prompt, 4), prompt, computed=8)
    assert second.scheduler.reset_prefix_cache()
    for path in tmp_path.rglob("kv-*"):
        path.write_bytes(path.read_bytes()[:-1])
    finish([second], second.add(prompt, 4), prompt, computed=200)


@pytest.mark.parametrize("ranks", [1, 2])
def test_loads_from_the_tiers_run_side_by_side_and_may_be_aborted(pair, ranks, monkeypatch):
    monkeypatch.setattr(save, "BATCH_BYTES", 1)
    engine, _ = pair({"host_cache": "1MiB", "chunk_tokens": 32, "ranks": ranks})
    store, prompts = engine.worker.cache.tiers["host"].store, [prompt_of(200, 1), prompt_of(99)]
    for prompt in prompts:
        engine.add(prompt)
    run([engine], lambda: store.index.state().entries == 9 and not engine.blocks_in_use)
    assert engine.scheduler.reset_prefix_cache()
    aborted = engine.add(prompts[0])
    run([engine], lambda: aborted.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    engine.scheduler.finish_requests(aborted.request_id, RequestStatus.FINISHED_ABORTED)
    requests = [engine.add(prompt, 4) for prompt in prompts]
    finish([engine], requests[0], prompts[0], computed=8)
    finish([engine], requests[1], prompts[1], computed=3)
    # Entries that the first release stored are found only under this very text.
    assert engine.worker.cache.form.layout == (
        "vllm: 4 layers of 32 tokens in blocks of 2 x 16 x 32 bytes of float32 (; )"
    )


@pytest.mark.parametrize("fault", ["another salt", "evicted"])
def test_a_prefix_that_cannot_be_had_is_recomputed_under_any_policy(pair, fault):
    engines = peer, engine = pair(recompute=False)
    run([peer], peer.add(prompt := prompt_of(100), salt="theirs").is_finished)
    params = fetching(peer, prompt, "theirs")
    if fault == "evicted":
        peer.lent().cancel("it no longer holds the prefix")
    salt = "theirs" if fault == "evicted" else "ours"
    receipts = loads(engine)
    finish(engines, engine.add(prompt, 4, params, salt), prompt, computed=100)
    assert receipts[0].fallback_causes == ["peer_failed"]


@pytest.mark.parametrize("recompute", [True, False])
def test_a_prefix_that_is_lost_after_its_offer_follows_the_policy(pair, recompute, caplog):
    engines = peer, engine = pair(recompute=recompute)
    run([peer], peer.add(prompt := prompt_of(100)).is_finished)
    request = engine.add(prompt, 4, fetching(peer, prompt))
    rank, loads_begun = engine.halves[0]._worker_side, []
    begin = rank.begin

    def revoke_and_begin(step):
        if step.loads:
            loads_begun.append(step)
            peer.lent().cancel("its peer gave up")
        begin(step)

    rank.begin = revoke_and_begin
    if recompute:
        finish(engines, request, prompt, computed=100)
    else:
        run(engines, request.is_finished)
        assert engine.replies[request.request_id].finish_reason == FinishReason.ERROR
    assert len(loads_begun) == 1
    assert "because kv_consumer cannot read from kv_producer: its peer gave up" in caplog.text


def test_an_unknown_setting_is_refused_with_the_nearest(model):
    with pytest.raises(UsageError, match="Did you mean 'transport'"):
        SteppedEngine(model, "kv_both", transprot="tcp")
