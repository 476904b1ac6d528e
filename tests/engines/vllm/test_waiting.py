"""A request that waits for its KV costs vLLM's steps nothing, and is a waiting request still."""

import asyncio
import threading
from unittest import mock

import msgspec
import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.metrics.iteration_workload import QueuedWorkloadTally
from vllm.v1.request import RequestStatus

from kvfabric.control.routing import Lend, Prompt
from kvfabric.engines.vllm import loads
from kvfabric.worker.request import SEARCHES_A_TURN
from tests.engines.vllm.full_size import to_decode, to_prefill
from tests.engines.vllm.stepped import run
from tests.engines.vllm.test_deployment import start  # noqa: F401
from tests.engines.vllm.test_scheduler import finish, prefilled, prompt_of

# ruff: noqa: F811
ABORTED = RequestStatus.FINISHED_ABORTED
PROMPT = prompt_of(100)
TIERS = {"host_cache": "1MiB", "chunk_tokens": 32}


def hold_searches(engine):
    """Returns the event that lets the engine's searches go on."""
    gate, find = threading.Event(), engine.worker.cache.find

    async def held(*arguments):
        while not gate.is_set():
            await asyncio.sleep(0.002)
        return await find(*arguments)

    engine.worker.cache.find = held
    return gate


def for_a_prefiller(other, engine, choices=1):
    other.worker.agent.offer(name="job")
    requests = [engine.add(PROMPT, 4, to_decode(other, "job")) for _ in range(choices)]
    computed = [1, 4, 4][:choices]
    return requests, lambda: other.add(PROMPT, params=to_prefill("job")), computed


def for_a_leader(other, engine):
    return for_a_prefiller(other, engine, choices=3)


def for_a_peer(other, engine):
    run([other], other.add(PROMPT).is_finished)
    ticket = other.worker.info.ticket("prefix")
    fetch = {"ticket": msgspec.to_builtins(ticket), "tokens": 96}
    lend = Lend("prefix", ticket, Prompt(PROMPT[:96]))
    request = engine.add(PROMPT, 4, {"kvfabric": {"fetch": fetch}})
    return [request], lambda: other.worker.loop.spawn(other.worker.lend(lend)), [4]


def for_a_search(other, engine):
    gate = hold_searches(engine)
    return [engine.add(PROMPT, 4)], gate.set, [100]


WAITS = for_a_prefiller, for_a_leader, for_a_peer, for_a_search


def steps(engine, count):
    for _ in range(count):
        engine.step()


@pytest.mark.parametrize("options", [{}, {"policy": "priority", "overlap": True}], ids=str)
@pytest.mark.parametrize("wait", WAITS)
def test_vllm_looks_for_a_waiting_prefix_at_most_once(start, wait, options):
    engines = other, engine = start("kv_producer"), start("kv_consumer", **TIERS, **options)
    scheduler, manager = engine.scheduler, engine.scheduler.kv_cache_manager
    requests, end_wait, computed = wait(other, engine)
    with mock.patch.object(manager, "get_computed_blocks", wraps=manager.get_computed_blocks) as it:
        steps(engine, 20)
    assert it.call_count == (wait in (for_a_peer, for_a_search))
    assert not (engine.blocks_in_use or scheduler.waiting)
    assert scheduler.get_request_counts() == (0, len(requests))
    assert scheduler.deferred_waiting == set(requests)
    assert scheduler.has_requests() and not scheduler.has_finished_requests()
    end_wait()
    for request, count in zip(requests, computed, strict=True):
        finish(engines, request, PROMPT, count)
    assert scheduler.get_request_counts() == (0, 0) and not scheduler.deferred_waiting


@pytest.mark.parametrize("steps_before", [0, 1, 3])
@pytest.mark.parametrize("wait", WAITS)
def test_a_request_that_is_aborted_while_it_waits_leaves_nothing(start, wait, steps_before):
    engines = other, engine = start("kv_producer"), start("kv_consumer", **TIERS)
    scheduler = engine.scheduler
    tally = scheduler.queued_workload_tally = QueuedWorkloadTally()
    requests, end_wait, _ = wait(other, engine)
    steps(engine, steps_before)
    if steps_before > 1:
        assert tally.summary().num_prefill_requests == len(requests)
    scheduler.finish_requests(None if len(requests) > 1 else requests[0].request_id, ABORTED)
    end_wait()
    run(engines, lambda: not any(each.scheduler.has_requests() for each in engines))
    assert scheduler.get_request_counts() == (0, 0) and not scheduler.deferred_waiting
    assert not (tally.summary().num_prefill_requests or engine.side.adapter.queue.cost()[0])


def test_the_choices_that_follow_an_aborted_leader_go_on(start):
    other, engine = start("kv_producer"), start("kv_consumer")
    (leader, follower), _, _ = for_a_prefiller(other, engine, choices=2)
    steps(engine, 2)
    engine.scheduler.finish_requests(leader.request_id, ABORTED)
    finish([engine], follower, PROMPT, computed=100)


def test_a_pause_keeps_a_waiting_request_and_does_not_wait_for_it(start):
    engines = other, engine = start("kv_producer"), start("kv_consumer")
    (request,), end_wait, _ = for_a_prefiller(other, engine)
    steps(engine, 2)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert not engine.scheduler.has_requests()
    run([other], end_wait().is_finished)
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    finish(engines, request, PROMPT, computed=1)


def test_new_weights_end_the_wait_for_kv_of_the_old(start):
    other, engine = start("kv_producer"), start("kv_consumer")
    (request,), _, _ = for_a_prefiller(other, engine)
    steps(engine, 2)
    engine.side.weights.on_update("a test")
    finish([engine], request, PROMPT, computed=100)


@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [3, 2, 1, 0])])
def test_a_request_that_has_waited_keeps_its_place(start, policy, order, limit):
    engine = start("kv_both", **TIERS, policy=policy, most_requests=1)
    engine.config.scheduler_config.max_num_inflight_kv_loads = limit
    gate = hold_searches(engine)
    requests = [engine.add(prompt_of(40, seed), priority=-seed) for seed in range(4)]
    steps(engine, 2)
    assert len(engine.side.parking) == 4
    gate.set()
    run([], lambda: len(engine.side.parking._due) == 4)
    run([engine], lambda: len(engine.replies) == 4)
    assert list(engine.replies) == [requests[at].request_id for at in order]


def test_a_woken_request_goes_between_the_earlier_and_the_later_ones(start):
    engine = start("kv_both", **TIERS, most_requests=1)
    gate = hold_searches(engine)
    waiter, running = engine.add(prompt_of(40)), engine.add(prompt_of(5), 20)
    earlier, later = engine.add(prompt_of(6)), engine.add(prompt_of(7))
    earlier.arrival_time = waiter.arrival_time - 1
    steps(engine, 2)
    gate.set()
    run([], lambda: engine.side.parking._due)
    run([engine], later.is_finished)
    assert list(engine.replies) == [each.request_id for each in (running, earlier, waiter, later)]


# ---- a deep queue ----


def test_reports_and_searches_do_not_walk_the_queue(start):
    engine = start("kv_both", **TIERS)
    adapter = engine.side.adapter
    requests = [engine.add(prompt_of(100, seed)) for seed in range(20)]

    class Watched:
        looks = 0

        def __getattr__(self, name):
            Watched.looks += 1
            return getattr(requests[0], name)

    with mock.patch.object(adapter.queue, "requests", dict.fromkeys(range(20), Watched())):
        assert (adapter.prefill_cost()[0], adapter.workload().other_requests) == (2000, 20)
        assert adapter.is_busy()
    assert Watched.looks == 1


def test_the_count_of_queued_tokens_follows_steps_loads_and_preemptions(start):
    other, engine = start("kv_producer"), start("kv_both", **TIERS, blocks=17, step_tokens=32)
    engine.scheduler.scheduler_reserve_full_isl = False
    requests = [engine.add(prompt_of(120, seed % 3), 40) for seed in range(5)]
    requests.append(engine.add(PROMPT, 4, prefilled(other, PROMPT)))

    def have_ended():
        left = [
            max(each.num_prompt_tokens - each.num_computed_tokens, 0)
            for each in engine.scheduler.requests.values()
            if not loads.has_prefiller(each)
        ]
        assert abs(engine.side.adapter.prefill_cost()[0] - sum(left)) <= len(left)
        return all(each.is_finished() for each in requests)

    run([other, engine], have_ended)
    assert any(each.num_preemptions for each in requests)


def test_a_burst_of_searches_takes_many_turns_of_the_loop(start):
    engine = start("kv_both", **TIERS)
    loop, find, begun, gate = engine.worker.loop, engine.worker.cache.find, [], threading.Event()
    turn = [0]

    def count_turns():
        turn[0] += 1
        if len(begun) < 200:
            loop.loop.call_soon(count_turns)

    engine.worker.cache.find = lambda *arguments: begun.append(turn[0]) or find(*arguments)
    loop.post(gate.wait)
    loop.post(count_turns)
    for seed in range(200):
        engine.add(prompt_of(40, seed))
    engine.step()
    gate.set()
    run([], lambda: len(begun) == 200)
    assert max(map(begun.count, begun)) <= SEARCHES_A_TURN
