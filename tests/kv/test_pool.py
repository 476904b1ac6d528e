from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvfabric.kv.keys import block_keys
from kvfabric.kv.pool import BlockCounts, BlockPool

A, B, C = b"a", b"b", b"c"


def cache(pool, keys):
    with pool.reserve(len(keys), keys) as blocks:
        blocks.publish(keys)
        return list(blocks.ids)


def test_a_published_prefix_is_reused_and_an_unpublished_one_is_not():
    pool = BlockPool(8)
    first = cache(pool, [A, B])
    pool.reserve(3, [A, B, C]).release()
    again = pool.reserve(3, [A, B, C])
    assert (again.reused, again.ids[:2]) == (2, first)


def test_a_reservation_is_all_or_nothing():
    pool = BlockPool(3)
    cache(pool, [A, B])
    assert pool.reserve(4, [A, B]) is None
    assert pool.counts() == BlockCounts(3, free=1, cached=2, in_use=0)


def test_eviction_takes_the_tail_first():
    pool = BlockPool(3)
    first = cache(pool, [A, B, C])
    pool.reserve(1)
    assert pool.match([A, B, C]) == first[:2]


def test_a_shared_block_outlives_its_first_holder():
    pool = BlockPool(1)
    with pool.reserve(1) as blocks:
        lent = blocks.share()
    assert pool.reserve(1) is None
    lent.release()
    lent.release()
    assert pool.counts() == BlockCounts(1, free=1, cached=0, in_use=0)


class PoolMachine(RuleBasedStateMachine):
    """Each block 'contains' the key that was last written to it."""

    def __init__(self):
        super().__init__()
        self.pool, self.contents, self.held = BlockPool(8), {}, []

    @rule(tokens=st.lists(st.integers(0, 1), min_size=1, max_size=5), publish=st.booleans())
    def reserve(self, tokens, publish):
        keys = block_keys(bytes(32), tokens, 1)
        if blocks := self.pool.reserve(len(keys), keys):
            self.contents.update(list(zip(blocks.ids, keys, strict=True))[blocks.reused :])
            if publish:
                blocks.publish(keys)
            self.held.append((blocks, keys))

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 99), share=st.booleans())
    def share_or_release(self, which, share):
        blocks, keys = self.held[which % len(self.held)]
        if share:
            self.held.append((blocks.share(), keys))
        else:
            self.held.pop(which % len(self.held))[0].release()

    @invariant()
    def blocks_add_up_and_hold_what_their_holders_think(self):
        counts = self.pool.counts()
        assert counts.free + counts.cached + counts.in_use == counts.total
        assert counts.in_use == len({block for blocks, _ in self.held for block in blocks.ids})
        for blocks, keys in self.held:
            assert [self.contents[block] for block in blocks.ids] == keys


TestPool = PoolMachine.TestCase
TestPool.settings = settings(deadline=None, derandomize=True, database=None)


def test_blocks_that_a_peer_has_copied_go_first_unless_they_are_hit_again():
    pool = BlockPool(5)
    cache(pool, [b"older"])
    cache(pool, [A, B, C])
    cache(pool, [b"newer"])
    pool.lend([A, B, C]).release(spare_from=1)
    cache(pool, [b"x"])
    assert len(pool.match([A, B, C])) == 2
    cache(pool, [A, B])
    cache(pool, [b"y"])
    assert (len(pool.match([A, B])), pool.match([b"older"])) == (2, [])
