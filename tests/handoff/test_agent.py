"""`KVAgent` as an engine's author uses it: public names only, on threads and from asyncio."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvfabric import HandoffError, KVAgent, KVFabricError, KVGroup, OfferOutcome
from kvfabric.handoff import leases
from kvfabric.transports import TransferCancelled, TransferTimeout, UsageError
from tests.support import eventually

SHAPE = (2, 12, 16, 4, 8)
AXES = {"block_axis": 1, "token_axis": 2, "head_axis": 3}


def random_layers(count=3, shape=SHAPE, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 30_000, shape, np.int16) for _ in range(count)]


def empty_like(layers):
    return [np.zeros_like(layer) for layer in layers]


@pytest.fixture
def agent():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(KVAgent(*arguments, **options))


class Sides:
    def __init__(self, agent, axes, **options):
        self.theirs = random_layers()
        self.ours = empty_like(self.theirs)
        self.producer = agent(self.theirs, **axes, **options)
        self.consumer = agent(self.ours, **axes)

    def has_arrived(self, layer, theirs=(3, 9, 4), ours=(0, 1, 2)):
        return np.array_equal(self.ours[layer][:, list(ours)], self.theirs[layer][:, list(theirs)])


@pytest.fixture(params=[{"block_axis": 1}, AXES], ids=["whole blocks", "named axes"])
def sides(agent, request):
    return Sides(agent, request.param)


def test_blocks_arrive_and_no_other_block_is_touched(sides):
    offer = sides.producer.offer([3, 9, 4])
    offer.ready()
    receipt = sides.consumer.load(offer.ticket, [0, 1, 2]).wait(timeout=30)
    assert all(map(sides.has_arrived, range(3)))
    assert receipt.bytes == 2 * sum(map(np.count_nonzero, sides.ours))
    assert offer.wait(timeout=30) is OfferOutcome.READ


def test_layers_are_read_in_whatever_order_they_are_announced_and_no_sooner(sides):
    offer = sides.producer.offer([3, 9, 4])
    load = sides.consumer.load(offer.ticket, [0, 1, 2])
    offer.ready(layer=2)
    eventually(lambda: sides.has_arrived(2))
    for handle in (offer, load):
        with pytest.raises(TransferTimeout):
            handle.wait(timeout=0.2)
    assert not sides.ours[0].any() and not sides.ours[1].any()
    offer.ready(layer=0)
    offer.ready(layer=1)
    load.wait(timeout=30)
    assert all(map(sides.has_arrived, range(3)))


def test_an_announcement_waits_for_its_event_and_later_ones_wait_behind_it(sides):
    written, offer = threading.Event(), sides.producer.offer([3, 9, 4])
    offer.ready(layer=0, after=written)
    offer.ready()
    load = sides.consumer.load(offer.ticket, [0, 1, 2])
    other = sides.producer.offer([5])
    other.ready()
    sides.consumer.load(other.ticket, [7]).wait(timeout=30)
    assert not any(layer[:, :3].any() for layer in sides.ours)
    written.set()
    load.wait(timeout=30)
    assert all(map(sides.has_arrived, range(3)))


def test_a_load_waits_for_its_event(sides):
    free, offer = threading.Event(), sides.producer.offer([3, 9, 4])
    offer.ready()
    load = sides.consumer.load(offer.ticket, [0, 1, 2], after=free)
    load.offered.result(30)
    time.sleep(0.2)
    assert not any(layer.any() for layer in sides.ours)
    free.set()
    load.wait(timeout=30)
    assert sides.has_arrived(0)


def test_a_cancelled_offer_raises_in_the_reader(sides):
    offer = sides.producer.offer([3, 9, 4])
    load = sides.consumer.load(offer.ticket, [0, 1, 2])
    offer.ready(layer=0)
    eventually(lambda: sides.has_arrived(0))
    offer.cancel()
    assert offer.done() and offer.wait() is OfferOutcome.CANCELLED
    offer.ready()
    for each in (load, sides.consumer.load(offer.ticket, [0, 1, 2])):
        with pytest.raises(HandoffError, match="the offer was cancelled"):
            each.wait(timeout=30)


def test_a_lapsed_lease_raises_in_the_reader(agent):
    sides = Sides(agent, AXES, lease_duration=0.5)
    offer = sides.producer.offer([3, 9, 4])
    offer.ready()
    assert offer.wait(timeout=30) is OfferOutcome.LAPSED
    with pytest.raises(HandoffError, match="the lease lapsed"):
        sides.consumer.load(offer.ticket, [0, 1, 2]).wait(timeout=30)
    assert not sides.ours[0].any()


def test_a_ticket_serves_one_load(sides):
    offer = sides.producer.offer([3, 9, 4])
    offer.ready()
    sides.consumer.load(offer.ticket, [0, 1, 2]).wait(timeout=30)
    with pytest.raises(HandoffError, match="released"):
        sides.consumer.load(offer.ticket, [5, 6, 7]).wait(timeout=30)


def test_a_cancelled_load_writes_no_more_and_frees_the_offer(sides):
    offer = sides.producer.offer([3, 9, 4])
    load = sides.consumer.load(offer.ticket, [0, 1, 2])
    load.cancel()
    assert load.done()
    offer.ready()
    assert offer.wait(timeout=10) is OfferOutcome.ABANDONED
    with pytest.raises(TransferCancelled):
        load.wait()
    assert not sides.ours[0].any()


@pytest.mark.parametrize("who", ["producer", "consumer"])
def test_closing_an_agent_ends_both_sides(sides, who):
    offer = sides.producer.offer([3, 9, 4])
    load = sides.consumer.load(offer.ticket, [0, 1, 2])
    load.offered.result(30)
    getattr(sides, who).close()
    assert offer.wait(timeout=5) == ("cancelled" if who == "producer" else "abandoned")
    with pytest.raises(KVFabricError, match=r"shut down|cancelled"):
        load.wait(timeout=5)
    with pytest.raises(UsageError, match="closed"):
        getattr(sides, who).offer([1])


def test_a_reader_may_ask_before_the_offer_and_find_blocks_after_it(agent):
    sides = Sides(agent, AXES)
    load = sides.consumer.load(sides.producer.ticket("request-7"), key=b"k")
    offer, terms = sides.producer.offer(name="request-7"), {"tokens": 40, "key": b"k"}
    offer.update([3], growing=True, metadata=b"first token", **terms)
    offer.ready(tokens=16)
    assert load.offered.result(30) == (40, b"first token")
    load.into([0, 1, 2])
    eventually(lambda: sides.has_arrived(2, [3], [0]))
    offer.update([3, 9, 4], **terms)
    offer.ready()
    assert load.wait(timeout=30).transferred_tokens == 40
    assert sides.has_arrived(2, [3, 9], [0, 1])
    assert np.array_equal(sides.ours[2][:, 2, :8], sides.theirs[2][:, 4, :8])
    assert not sides.ours[2][:, 2, 8:].any()


def test_many_threads_share_two_agents(sides):
    def hand_over(block):
        for _ in range(20):
            with sides.producer.offer([block]) as offer:
                load = sides.consumer.load(offer.ticket, [11 - block])
                for layer in range(3):
                    offer.ready(layer)
                load.wait(timeout=60)
                assert offer.wait(timeout=60) == "read"

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(hand_over, range(12)))
    assert sides.has_arrived(1, range(12), range(11, -1, -1))


async def test_offers_and_loads_can_be_awaited(sides):
    offer = sides.producer.offer([3, 9, 4])
    asyncio.get_running_loop().call_later(0.05, offer.ready)
    outcome, receipt = await asyncio.gather(offer, sides.consumer.load(offer.ticket, [0, 1, 2]))
    assert (outcome, receipt.bytes, sides.has_arrived(0)) == ("read", 3 * 3 * 2048, True)


async def test_a_task_that_is_cancelled_leaves_only_once_its_blocks_are_free(sides):
    offer = sides.producer.offer([3, 9, 4])
    for handle in (sides.consumer.load(offer.ticket, [0, 1, 2]), sides.producer.offer([5])):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 0.1)
        assert handle.done()


async def test_blocking_on_the_agents_own_loop_is_refused():
    async with KVAgent(random_layers(), block_axis=1, loop=asyncio.get_running_loop()) as agent:
        offer = agent.offer([1])
        for blocking in (offer.wait, agent.close):
            with pytest.raises(UsageError, match="await"):
                blocking()
    assert offer.wait() == "cancelled"


@pytest.mark.parametrize("axes", [{"block_axis": 1}, AXES])
@pytest.mark.parametrize("form", ["stacked", "dict", "permuted", "interleaved", "padded"])
def test_torch_views_of_any_strides_are_equal_as_tensors(agent, form, axes):
    source = [torch.randn(SHAPE).bfloat16() for _ in range(3)]

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    target = {
        "stacked": zeros(3, *SHAPE),
        "dict": {f"layer.{at}": zeros(*SHAPE) for at in range(3)},
        "permuted": [zeros(12, 4, 2, 16, 8).permute(2, 0, 3, 1, 4) for _ in range(3)],
        "interleaved": list(zeros(12, 3, 2, 16, 4, 8).permute(1, 2, 0, 3, 4, 5)),
        "padded": [zeros(2, 13, 16, 4, 10)[:, 1:, :, :, :8] for _ in range(3)],
    }[form]
    offer = agent(source, **axes).offer(torch.tensor([3, 9]))
    offer.ready()
    agent(target, **axes).load(offer.ticket, np.array([11, 0])).wait(timeout=30)
    for theirs, ours in zip(source, target.values() if form == "dict" else target, strict=True):
        assert torch.equal(ours[:, [11, 0]], theirs[:, [3, 9]])
        assert not ours[:, 1:11].any()


@pytest.mark.parametrize(("theirs", "ours"), [(1, 4), (4, 2), (2, 8), (8, 1)])
def test_ranks_announce_for_themselves_and_may_be_split_unequally(agent, theirs, ours):
    def split(layers, ranks):
        heads = max(4 // ranks, 1)
        firsts = [rank * 4 // ranks for rank in range(ranks)]
        return [[layer[..., at : at + heads, :].copy() for layer in layers] for at in firsts]

    def agents(pools):
        options = AXES | {"total_heads": 4, "ranks": len(pools), "transport": "tcp"}
        return [agent(pool, rank=rank, **options) for rank, pool in enumerate(pools)]

    whole = random_layers()
    writers, targets = agents(split(whole, theirs)), split(empty_like(whole), ours)
    with KVAgent.for_ranks([each.handshake for each in reversed(writers)]) as leader:
        offer = leader.offer([3, 9])
        loads = [each.load(offer.ticket, [0, 1]) for each in agents(targets)]
        for writer in writers[1:]:
            writer.ready(offer.ticket)
        time.sleep(0.3)
        assert not any(layer.any() for pool in targets for layer in pool)
        writers[0].ready(offer.ticket)
        for load in loads:
            load.wait(timeout=30)
        assert offer.wait(timeout=30) == "read"
    for target, expected in zip(targets, split(whole, ours), strict=True):
        assert np.array_equal(np.array(target)[:, :, [0, 1]], np.array(expected)[:, :, [3, 9]])


@pytest.mark.parametrize(
    ("theirs", "ours"), [("01 234", "01234"), ("01234", "0 1234"), ("0 12 34", "012 34")]
)
def test_pipeline_stages_may_be_split_unequally(agent, theirs, ours):
    def agents(layers, split):
        stages = split.split()
        options = AXES | {"ranks": len(stages), "stages": len(stages)}
        held = [
            [x if str(at) in stage else None for at, x in enumerate(layers)] for stage in stages
        ]
        return [agent(each, rank=rank, **options) for rank, each in enumerate(held)]

    whole, target = random_layers(5), empty_like(random_layers(5))
    writers = agents(whole, theirs)
    with KVAgent.for_ranks([each.handshake for each in writers]) as leader:
        offer = leader.offer([3, 9])
        loads = [each.load(offer.ticket, [0, 1]) for each in agents(target, ours)]
        for writer in writers[:-1]:
            writer.ready(offer.ticket)
        eventually(lambda: len(writers) == 1 or target[0].any())
        time.sleep(0.3)
        assert not target[-1].any()
        writers[-1].ready(offer.ticket)
        for load in loads:
            load.wait(timeout=30)
        assert offer.wait(timeout=30) == "read"
    assert np.array_equal(np.array(target)[:, :, [0, 1]], np.array(whole)[:, :, [3, 9]])


def test_stages_must_hold_each_layer_once_and_in_one_run(agent):
    a, b, c = random_layers()
    options = AXES | {"ranks": 2, "stages": 2}
    with pytest.raises(UsageError, match="None needs several `stages`"):
        agent([a, None], **AXES)
    with pytest.raises(UsageError, match="one unbroken run"):
        agent([a, None, c], **options)
    stages = [agent([a, b, None], **options), agent([None, b, c], rank=1, **options)]
    with pytest.raises(UsageError, match="they hold 0 to 1, 1 to 2"):
        KVAgent.for_ranks([each.handshake for each in stages])


def test_several_groups_each_have_a_table_of_their_own(agent):
    def groups(full, window, state):
        return [
            KVGroup({"full.0": full[0], "full.1": full[1]}, **AXES),
            KVGroup({"window.0": window[0]}, **AXES),
            KVGroup(state, block_axis=0),
        ]

    theirs = random_layers(2), random_layers(1, seed=1), random_layers(1, (5, 7, 3), seed=2)
    ours = [empty_like(layers) for layers in theirs]
    offer = agent(groups(*theirs)).offer([[3, 9, 4], [None, 6, 7], [2]])
    load = agent(groups(*ours)).load(offer.ticket, [[0, 1, 2], [None, None, 5], [4]])
    offer.ready("window.0")
    offer.ready(3, tokens=47)
    eventually(lambda: np.array_equal(ours[1][0][:, 5], theirs[1][0][:, 7]))
    assert not ours[0][0].any() and not ours[2][0].any()
    offer.ready()
    receipt = load.wait(timeout=30)
    assert np.array_equal(ours[0][1][:, :3], theirs[0][1][:, [3, 9, 4]])
    assert np.array_equal(ours[2][0][4], theirs[2][0][2])
    assert receipt.bytes == 7 * 2048 + 7 * 3 * 2


@pytest.mark.parametrize(
    ("layers", "axes", "blocks", "cause"),
    [
        (random_layers(), {"block_axis": 1}, [0, 1], "it offers 3 blocks, and we gave 2"),
        (random_layers(), {"block_axis": 1}, [0, 1, 2, 3], "it offers 3 blocks, and we gave 4"),
        (random_layers(), {"block_axis": 1}, [], "it offers 3 blocks, and we gave 0"),
        (random_layers(2), {"block_axis": 1}, [0, 1, 2], "layer count is 3, ours is 2"),
        (random_layers(3, (2, 12, 4, 16, 8)), {"block_axis": 1}, [0, 1, 2], "shape"),
        ([np.zeros(SHAPE, np.float16)] * 3, {"block_axis": 1}, [0, 1, 2], "dtype is int16"),
        (random_layers(), AXES, [0, 1, 2], "token axis"),
    ],
)
def test_a_pool_that_does_not_fit_is_refused_by_name(agent, layers, axes, blocks, cause):
    before = np.array(layers)
    offer = agent(random_layers(seed=1), block_axis=1).offer([3, 9, 4])
    offer.ready()
    with pytest.raises(HandoffError, match=cause):
        agent(layers, **axes).load(offer.ticket, blocks).wait(timeout=30)
    assert offer.wait(timeout=10) == "abandoned"
    assert np.array_equal(layers, before)


def test_layers_of_the_same_names_in_another_order_are_refused(agent):
    theirs = dict(zip("abc", random_layers(), strict=True))
    ours = {name: np.zeros(SHAPE, np.int16) for name in "acb"}
    producer, consumer = agent(theirs, **AXES), agent(ours, **AXES)
    offer = producer.offer([3])
    offer.ready()
    with pytest.raises(HandoffError, match="layer 'b' is number 1, ours is number 2"):
        consumer.load(offer.ticket, [0]).wait(timeout=30)
    pools = enumerate([theirs, ours])
    ranks = [agent(pool, **AXES, rank=rank, ranks=2).handshake for rank, pool in pools]
    with pytest.raises(UsageError, match="rank 1 differs"):
        KVAgent.for_ranks(ranks)


def test_a_state_is_not_taken_for_that_of_fewer_tokens(agent):
    def hybrid():
        state = KVGroup(random_layers(1, (5, 7)), block_axis=0)
        return agent([KVGroup(random_layers(), **AXES), state])

    offer = hybrid().offer([[3, 9, 4], [2]])
    offer.ready()
    with pytest.raises(HandoffError, match="the state after its 48 tokens"):
        hybrid().load(offer.ticket, [[0, 1], [4]], tokens=range(32)).wait(timeout=30)
    with pytest.raises(UsageError, match="no token can be skipped"):
        agent(random_layers(), block_axis=1).load(offer.ticket, [0, 1], tokens=range(16, 32))


def test_a_load_may_not_overwrite_the_blocks_that_it_reads(agent):
    layers = random_layers()
    before, both = np.array(layers), agent(layers, **AXES)
    offer = both.offer([1, 2])
    offer.ready()
    with pytest.raises(HandoffError, match="overwrite"):
        both.load(offer.ticket, [2, 3]).wait(timeout=30)
    assert np.array_equal(layers, before)


def test_an_offer_past_the_limit_stays_cancelled(sides, monkeypatch):
    monkeypatch.setattr(leases, "MAX_TICKETS", 2)
    first, _, refused = (sides.producer.offer([block]) for block in range(3))
    assert refused.wait(timeout=30) == "cancelled"
    first.cancel()
    with pytest.raises(HandoffError, match="too many leases"):
        sides.consumer.load(refused.ticket, [0]).wait(timeout=30)


HANDOFF = """
import os, sys, threading, numpy as np
from kvfabric import KVAgent
ours = np.zeros((2, 4, 8))
producer, consumer = (KVAgent(pool, block_axis=0) for pool in (ours + 1, ours))
offer = producer.offer([1])
def hand_over():
    offer.ready()
    consumer.load(offer.ticket, [2]).wait(timeout=30)
    print(ours.sum())
"""
AFTER_A_FORK = """
if os.fork() == 0:
    with offer:
        sys.exit()
os.wait()
hand_over()
"""
AFTER_THE_MAIN_THREAD = """
threading.Thread(target=lambda: (threading.main_thread().join(), hand_over())).start()
"""


@pytest.mark.parametrize("when", [AFTER_A_FORK, AFTER_THE_MAIN_THREAD], ids=["fork", "main"])
def test_a_handoff_outlives_a_forked_child_and_the_main_thread(when):
    command = [sys.executable, "-c", HANDOFF + when]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stdout == "16.0\n", result.stderr


def test_blocks_that_the_producer_has_dropped_are_not_made_up(sides):
    offer = sides.producer.offer([None, 9, 4])
    offer.ready()
    with pytest.raises(HandoffError, match="no longer keeps"):
        sides.consumer.load(offer.ticket, [0, 1, 2]).wait(timeout=30)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda agent: agent.offer([12]), "no block 12: the pool has 12"),
        (lambda agent: agent.offer([-1]), "no block -1"),
        (lambda agent: agent.offer([1.5]), "integers"),
        (lambda agent: agent.offer([1, None]), "None only at its start"),
        (lambda agent: agent.offer([1, [2]]), "integers"),
        (lambda agent: agent.offer(3), "list of block ids"),
        (lambda agent: agent.offer([[1], [2]]), "each of 1 KV groups"),
        (lambda agent: agent.offer([1], tokens=17), "hold 16 tokens, not 17"),
        (lambda agent: agent.offer([1], key="text"), "`key` must be bytes"),
        (lambda agent: agent.offer([1]).ready(3), "no layer 3"),
        (lambda agent: agent.offer([1]).ready("first"), "no layer 'first'"),
        (lambda agent: agent.offer([1]).ready(after=1.5), "`after` takes"),
        (lambda agent: agent.load(b"junk", [1]), "not an offer's ticket"),
        (lambda agent: agent.load("text", [1]), "not an offer's ticket"),
        (lambda agent: agent.load(agent.ticket("t"), [1, 1]), "block 1 is named twice"),
        (lambda agent: agent.load(agent.ticket("t"), [1], tokens=16), "must be a range"),
        (lambda agent: agent.load(agent.ticket("t"), [1], tokens=range(17)), "hold 16 tokens"),
        (lambda agent: KVAgent.for_ranks([agent.handshake] * 2), "one handshake is needed"),
        (lambda _: KVAgent(random_layers()), "block_axis=1"),
        (lambda _: KVAgent([], block_axis=0), "an array for each layer"),
        (lambda _: KVAgent([[1, 2]], block_axis=0), "not a list"),
        (lambda _: KVAgent(random_layers(), block_axis=5), "a layer has 5 axes"),
        (lambda _: KVAgent(random_layers(), block_axis=1, head_axis=1), "another named axis"),
        (lambda _: KVAgent([np.zeros((4, 8)), np.zeros((4, 9))], block_axis=0), "KVGroup each"),
        (lambda _: KVAgent([np.zeros((4, 8))[::-1]], block_axis=0), "reversed"),
        (lambda _: KVAgent([np.zeros((4, 8))[:, ::2]], block_axis=0), "contiguous"),
        (lambda _: KVAgent(random_layers(), **AXES, total_heads=8), "cannot hold 8 heads"),
        (lambda _: KVAgent(random_layers(), **AXES, rank=1), "rank must be from 0 to 0"),
        (lambda _: KVAgent(random_layers(), **AXES, lease_duration=0), "positive"),
        (lambda _: KVAgent(random_layers(), **AXES, lease_duration=None), "positive"),
        (lambda _: KVAgent(random_layers(), **AXES, loop="main"), "asyncio event loop"),
    ],
)
def test_misuse_is_refused_at_once_with_its_cause(agent, misuse, cause):
    with pytest.raises(UsageError, match=cause):
        misuse(agent(random_layers(), **AXES, transport="tcp"))


@pytest.mark.parametrize("end", ["read", "cancelled"])
def test_every_waiter_and_callback_learns_the_end_whenever_it_comes_to_ask(sides, end):
    offer, called = sides.producer.offer(), []
    load = sides.consumer.load(offer.ticket, [0, 1, 2])
    offer.add_done_callback(lambda _: 1 / 0)
    offer.add_done_callback(called.append)
    with ThreadPoolExecutor(3) as threads:
        waiters = [threads.submit(offer.wait, timeout) for timeout in (None, 30, float("inf"))]
        if end == "read":
            offer.update([3, 9, 4], metadata=b"m")
            offer.ready()
        else:
            offer.cancel()
        assert [waiter.result(30) for waiter in waiters] == [end] * 3
    eventually(lambda: called and load.done())
    offer.add_done_callback(called.append)
    assert called == [offer, offer]
    if end == "read":
        assert load.offered.result(0).metadata == b"m"
    else:
        assert "cancelled" in str(load.offered.exception(0))
