import asyncio
import threading
from collections import Counter

import numpy as np
import pytest

from kvfabric.base.errors import HandoffError
from kvfabric.control.handoff import Terms
from kvfabric.control.records import Ping
from kvfabric.handoff import consumer
from kvfabric.handoff.leases import SILENT_TICKS, RemoteLease
from kvfabric.kv.block_table import BlockTable
from kvfabric.kv.layout import AXES
from tests.handoff.pair import KEY, pair_of
from tests.kv.pools import ArrayPool
from tests.support import until


class Case:
    """One prompt's KV, between two pools."""

    def __init__(self, tokens=50, **target_geometry):
        self.source, self.target = ArrayPool(), ArrayPool(**target_geometry)
        self.tokens, self.kv = range(tokens), self.source.random_kv(tokens)
        self.theirs = self.source.random_table(tokens, 1)
        self.ours = self.target.random_table(tokens, 2)

    def pair(self, **options):
        return pair_of([self.source], [self.target], **options)

    def offer(self, pair, computed=True):
        offer = pair.producer.offer(self.theirs, tokens=len(self.tokens), key=KEY)
        if computed:
            self.source.put(self.theirs, self.tokens, self.kv)
            offer.ready()
        return offer

    def received(self):
        return self.target.get(self.ours, self.tokens)


@pytest.mark.parametrize("tokens", [1, 15, 16, 17, 100])
@pytest.mark.parametrize("transport", ["ucx:tcp", "ucx:cma", "auto"])
async def test_the_bytes_arrive_and_the_lease_ends(transport, tokens):
    case = Case(tokens)
    async with case.pair(transport=transport) as pair:
        offer = case.offer(pair)
        receipt = await pair.load(offer, case.ours, case.tokens)
    assert np.array_equal(case.received(), case.kv)
    assert receipt.bytes == case.kv.size == np.count_nonzero(case.target.bytes)
    assert offer.wait(0) == "read"


async def test_blocks_that_the_decoder_has_are_not_touched():
    case = Case()
    async with case.pair() as pair:
        receipt = await pair.load(case.offer(pair), case.ours, range(32, 50))
    assert not case.received()[:32].any()
    assert np.array_equal(case.received()[32:], case.kv[32:])
    assert receipt.bytes == case.kv[32:].size


async def test_layers_and_chunks_are_read_as_they_are_announced_and_no_sooner():
    case = Case()
    case.source.bytes[:] = 255
    async with case.pair() as pair:
        offer = case.offer(pair, computed=False)
        pull = pair.load(offer, case.ours, case.tokens)
        receipt = pull.receipt
        moved = 0
        for chunk in (range(20), range(20, 50)):
            kv = case.kv[chunk.start : chunk.stop]
            for layer in range(3):
                case.source.put(case.theirs, chunk, kv, slice(layer, layer + 1))
                offer.ready(layer, tokens=chunk.stop)
                moved += kv[:, layer].size
                await until(lambda moved=moved: receipt.bytes >= moved)
                assert np.count_nonzero(case.target.bytes) == moved
        await pull
    assert np.array_equal(case.received(), case.kv)


async def test_a_lease_that_ends_unannounced_is_caught_by_the_release():
    """The refusal is lost and the reads succeed, on another request's KV."""
    case = Case()
    async with case.pair() as pair:
        offer = case.offer(pair)

        async def reuse_the_blocks():
            pair.lease_of(offer).readers.clear()
            offer.cancel("preempted")
            case.source.bytes[:] = 7

        with pytest.raises(HandoffError, match=r"lapsed during the transfer|preempted"):
            await pair.load_after(reuse_the_blocks, offer, case.ours, case.tokens)


async def test_a_decoder_waiting_for_room_keeps_the_lease_alive():
    case = Case()
    async with case.pair(lease_duration=1) as pair:
        offer = case.offer(pair)
        await pair.load_after(lambda: asyncio.sleep(2.5), offer, case.ours, case.tokens)
    assert np.array_equal(case.received(), case.kv)


async def test_a_revocation_interrupts_a_decoder_that_waits_for_room():
    case = Case()
    async with case.pair() as pair:
        offer = case.offer(pair)
        load = pair.consumers[0].load(offer.ticket, key=KEY)
        await asyncio.wrap_future(load.offered)
        offer.cancel("preempted")
        with pytest.raises(HandoffError, match="decode-0 cannot read from prefill-0: preempted"):
            await load


@pytest.mark.parametrize(
    ("geometry", "key", "cause"),
    [
        ({}, b"other", "another prompt"),
        ({"dtype": "bfloat16"}, KEY, "its KV dtype is float16, ours is bfloat16"),
    ],
)
async def test_a_refused_offer_moves_nothing_and_frees_the_lease(geometry, key, cause):
    case = Case(**geometry)
    async with case.pair() as pair:
        offer = case.offer(pair)
        with pytest.raises(HandoffError, match=cause):
            await pair.load(offer, case.ours, case.tokens, key=key)
        await until(offer.done, timeout=5)
    assert not case.target.bytes.any()


async def test_a_decoder_that_is_cancelled_frees_the_lease():
    case = Case()
    async with case.pair() as pair:
        offer = case.offer(pair, computed=False)
        pull = asyncio.ensure_future(pair.load(offer, case.ours, case.tokens))
        await until(lambda: pair.lease_of(offer).readers)
        pull.cancel()
        await until(offer.done, timeout=5)
        assert offer.wait() == "abandoned"


async def test_no_answer_to_the_release_means_not_held():
    case = Case()
    async with case.pair() as pair:

        async def lose_the_producer():
            pair.producer._producer._socket.close()

        with pytest.raises(HandoffError, match="has not answered"):
            await pair.load_after(lose_the_producer, case.offer(pair), case.ours, case.tokens)


async def test_a_load_outwaits_a_producer_that_is_busy_answering_others(monkeypatch):
    monkeypatch.setattr(consumer, "TICK_S", 0.02)
    case, pings, backlog = Case(), [], []
    async with case.pair() as pair:
        handle = pair.leases.handle

        def lag(sender, message):
            (pings if isinstance(message, Ping) else backlog).append(message)
            if isinstance(message, Ping) or len(pings) > 3 * SILENT_TICKS:
                handle(sender, message)

        pair.leases.handle = lag
        await pair.load(case.offer(pair), case.ours, case.tokens)
        assert len(backlog) > 2 * SILENT_TICKS


async def test_thousands_of_loads_start_and_renew_in_many_turns_of_the_loop(monkeypatch):
    case, turn, asked = Case(), [0], Counter()
    monkeypatch.setattr(RemoteLease, "ask", lambda lease: asked.update(turn))
    async with case.pair() as pair:
        tickets = [pair.producer.ticket(str(number)) for number in range(1000)]
        burst = threading.Thread(target=lambda: [*map(pair.consumers[0].load, tickets)])
        burst.start()
        burst.join()
        while asked.total() < 2000:
            turn[0] += 1
            await asyncio.sleep(0)
        assert max(asked.values()) <= 250  # While the pair closes, nobody counts the turns.


async def test_an_offer_of_a_block_outside_the_pool_is_refused():
    case = Case()
    async with case.pair() as pair:
        offer = pair.producer.offer(name="t")
        pair.leases.offer("t", Terms(KEY, 50, [BlockTable.of([0, 1, 2, 40], 41)]))
        offer.ready()
        with pytest.raises(HandoffError, match="does not have"):
            await pair.load(offer, case.ours, case.tokens)


def ranks(size, total_heads, rng):
    heads = max(total_heads // size, 1)
    geometry = {
        "order": tuple(rng.permutation(AXES)),
        "block_tokens": int(rng.choice([8, 16, 32])),
        "heads": heads,
        "total_heads": total_heads,
    }
    return [ArrayPool(first_head=rank * total_heads // size, **geometry) for rank in range(size)]


@pytest.mark.parametrize("total_heads", [1, 2, 8])
@pytest.mark.parametrize("ours", [1, 2, 4])
@pytest.mark.parametrize("theirs", [1, 2, 4])
async def test_heads_are_resharded_between_any_parallel_sizes(theirs, ours, total_heads):
    rng = np.random.default_rng([theirs, ours, total_heads])
    sources, targets = ranks(theirs, total_heads, rng), ranks(ours, total_heads, rng)
    kv, tokens = ArrayPool(heads=total_heads).random_kv(70), range(70)
    their_table, our_table = sources[0].random_table(70, 1), targets[0].random_table(70, 2)
    for pool in sources:
        pool.put(their_table, tokens, kv[:, :, :, pool.layout.head_range])
    async with pair_of(sources, targets, "shm") as pair:
        offer = pair.producer.offer(their_table, tokens=70, key=KEY)
        offer.ready()
        for rank, pool in enumerate(targets):
            assert not offer.done()
            await pair.load(offer, our_table, tokens, rank=rank)
            assert np.array_equal(pool.get(our_table, tokens), kv[:, :, :, pool.layout.head_range])
        assert offer.wait(0) == "read"
