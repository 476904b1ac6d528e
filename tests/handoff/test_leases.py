"""The lease table alone, driven by hand."""

import pytest

from kvfabric.control.messages import Offer, Progress, Ready, Refusal, Release, Waiting, Want
from kvfabric.handoff.leases import Leases


class Bench:
    def __init__(self):
        self.sent, self.ends = [], 0
        self.leases = Leases("life-1", [], lambda _, message: self.sent.append(message), 3)

    def expect(self):
        def on_end():
            self.ends += 1

        return self.leases.expect("t", on_end)

    def offer(self):
        lease = self.expect()
        lease.offer(b"key", 20, [[4, 5]])
        return lease

    def want(self, incarnation="life-1", reader="0"):
        self.leases.handle(b"peer", Want("t", incarnation, reader, 1, False))
        return self.sent[-1]

    def release(self, lease_id, reader="0", readers=1):
        self.leases.handle(b"peer", Release("t", lease_id, reader, readers))
        return self.sent[-1].held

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
    lease.announce(Ready(16))
    assert bench.sent[-1] == Progress("t", lease.id, Ready(16))


def test_release_frees_once_and_repeats_its_answer(bench):
    lease = bench.offer()
    assert [bench.release(lease.id), bench.release(lease.id)] == [True, True]
    assert (bench.ends, len(bench.leases)) == (1, 0)


def test_read_after_lease_expiry_is_refused(bench):
    lease = bench.offer()
    bench.tick(3)
    assert bench.ends == 1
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
    lease.revoke("preempted")
    assert not bench.release(lease.id)


def test_blocks_are_held_until_every_reader_has_released(bench):
    lease = bench.offer()
    assert bench.release(lease.id, "0", 2) and bench.release(lease.id, "0", 2)
    assert bench.ends == 0
    assert bench.release(lease.id, "1", 2)
    assert bench.ends == 1


def test_a_reader_that_gave_up_early_spares_the_prefill(bench):
    bench.release(None)
    assert bench.expect().ended
    assert bench.ends == 1


def test_a_ticket_for_an_earlier_life_is_refused(bench):
    bench.offer()
    assert "restarted" in bench.want(incarnation="life-0").reason
