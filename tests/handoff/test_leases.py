"""The lease table alone, driven by hand."""

import pytest

from kvfabric.control.handoff import (
    Offer,
    Progress,
    Reader,
    Refusal,
    Release,
    Released,
    Shard,
    Terms,
    Waiting,
    Want,
    Written,
)
from kvfabric.handoff.leases import Leases
from kvfabric.kv.block_table import BlockTable
from kvfabric.kv.layout import dense_layout

LAYOUT = dense_layout(dtype="float16", layers=2, heads=1, head_size=1, blocks=8, block_tokens=16)


def terms(*blocks, key=b"key", growing=False):
    return Terms(key, 20, [BlockTable.of(blocks, 8)], growing)


class Bench:
    """It has two ranks of two layers, and one ticket."""

    def __init__(self):
        self.sent, self.ends = [], []
        shards = [Shard([LAYOUT], b"")] * 2
        self.leases = Leases("life-1", shards, lambda _, message: self.sent.append(message), 3)

    def expect(self):
        self.leases.expect("t", self.ends.append)

    def offer(self, offered=None):
        self.expect()
        self.leases.offer("t", offered or terms(4, 5))
        return self.leases._live["t"]

    def want(self, incarnation="life-1"):
        self.leases.handle(b"peer", Want("t", incarnation, Reader("r", 0, 1), False))
        return self.sent[-1]

    def release(self, lease_id, rank=0, ranks=1, *, reader="r", complete=True):
        self.leases.handle(b"peer", Release("t", lease_id, Reader(reader, rank, ranks), complete))
        return [message for message in self.sent if isinstance(message, Released)][-1].held

    def tick(self, times):
        for _ in range(times):
            self.leases.tick()


@pytest.fixture
def bench():
    return Bench()


def test_a_reader_that_asks_early_is_told_of_the_offer_and_of_progress(bench):
    assert bench.want() == Waiting("t", expected=False)
    lease = bench.offer()
    assert isinstance(bench.sent[-1], Offer)
    bench.leases.announce("t", None, None, 16)
    assert bench.sent[-1] == Progress("t", lease.id, [16, 16])


def test_release_frees_once_and_repeats_its_answer(bench):
    lease = bench.offer()
    assert [bench.release(lease.id), bench.release(lease.id)] == [True, True]
    assert (bench.ends, len(bench.leases)) == (["read"], 0)


def test_read_after_lease_expiry_is_refused(bench):
    lease = bench.offer()
    bench.tick(3)
    assert bench.ends == ["lapsed"]
    assert bench.want() == Refusal("t", "the lease lapsed")
    assert not bench.release(lease.id)


def test_a_renewed_lease_does_not_lapse(bench):
    lease = bench.offer()
    for _ in range(10):
        bench.tick(2)
        bench.want()
    assert bench.release(lease.id)


def test_a_ticket_queued_in_the_engine_does_not_lapse(bench):
    bench.expect()
    bench.tick(10)
    assert bench.want() == Waiting("t", expected=True)


def test_a_revoked_or_unknown_lease_was_not_held(bench):
    lease = bench.offer()
    assert not bench.release("another")
    bench.leases.cancel("t", "preempted")
    assert not bench.release(lease.id)


def test_blocks_are_held_until_every_reader_has_released(bench):
    lease = bench.offer()
    assert bench.release(lease.id, 0, 2) and bench.release(lease.id, 0, 2)
    assert bench.ends == []
    assert bench.release(lease.id, 1, 2)
    assert bench.ends == ["read"]


def test_a_reader_that_gave_up_early_spares_the_prefill(bench):
    bench.release(None, complete=False)
    bench.expect()
    assert bench.ends == ["abandoned"]


def test_a_ticket_for_an_earlier_life_is_refused(bench):
    bench.offer()
    assert "restarted" in bench.want(incarnation="life-0").reason


def test_a_second_load_of_a_ticket_cannot_borrow_the_first_ones_answer(bench):
    lease = bench.offer()
    assert bench.release(lease.id, reader="first")
    assert not bench.release(lease.id, reader="second")


def test_one_rank_that_gave_up_makes_the_offer_abandoned(bench):
    lease = bench.offer()
    bench.release(lease.id, 0, 2, complete=False)
    bench.release(lease.id, 1, 2)
    assert bench.ends == ["abandoned"]


def test_a_layer_is_announced_once_every_rank_has_written_it(bench):
    lease = bench.offer()
    bench.want()
    bench.leases.handle(b"rank", Written("t", 0, None, 20))
    assert isinstance(bench.sent[-1], Offer)
    bench.leases.handle(b"rank", Written("t", 1, 1, 16))
    assert bench.sent[-1] == Progress("t", lease.id, [0, 16])


@pytest.mark.parametrize(
    ("first", "second", "ends"),
    [
        (terms(4, growing=True), terms(4, 5), []),
        (terms(4, growing=True), terms(5, 4), ["cancelled"]),
        (terms(4, growing=True), terms(None, 5), ["cancelled"]),
        (terms(4, growing=True), terms(4, 5, key=b"another"), ["cancelled"]),
        (terms(4, 5), terms(4, 5, 6), ["cancelled"]),
    ],
)
def test_an_update_may_only_add_blocks_to_a_growing_offer(bench, first, second, ends):
    bench.offer(first)
    bench.leases.offer("t", second)
    assert bench.ends == ends


def test_the_other_readers_learn_why_one_has_ended_the_lease(bench):
    lease = bench.offer()
    bench.want()
    holder = Reader("the scheduler", 0, 1)
    bench.leases.handle(b"peer", Release("t", lease.id, holder, False, "its dtype differs"))
    assert bench.sent[-1] == bench.want() == Refusal("t", "its dtype differs")
