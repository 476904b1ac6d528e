"""The pool, the leases and their readers under a network that delays, drops, repeats and reorders.

A block's bytes are one value here: the key of what was last written to it.
"""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvfabric.control.frames import decode, encode
from kvfabric.control.handoff import Reader, Shard, Terms
from kvfabric.control.records import Ticket
from kvfabric.handoff.leases import Leases, LeaseState, RemoteLease
from kvfabric.kv.block_table import BlockTable
from kvfabric.kv.keys import block_keys
from kvfabric.kv.layout import dense_layout
from kvfabric.kv.pool import BlockPool

BLOCKS, LEASE_TICKS = 4, 2
LAYOUT = dense_layout(dtype="float16", layers=1, heads=1, head_size=1, blocks=4, block_tokens=1)
PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=3)
ANY = st.integers(0, 63)


class Side:
    def __init__(self):
        self.pool, self.bytes = BlockPool(BLOCKS), [None] * BLOCKS

    def check(self, holders):
        counts = self.pool.counts()
        assert counts.free + counts.cached + counts.in_use == BLOCKS
        assert counts.in_use == len({block for each in holders if each for block in each.ids})
        assert all(self.bytes[block] == key for key, block in self.pool._block_of.items())


@dataclass(eq=False)
class Handoff:
    keys: list
    remote: RemoteLease
    leases: object = None
    """The table in which it was offered."""
    lent: object = None
    written: int = 0
    borrowed: object = None
    read: int = 0
    is_over: bool = False


class Handoffs(RuleBasedStateMachine):
    """Each side takes the steps that an engine does, one at a time, in any order."""

    def __init__(self):
        super().__init__()
        self.source, self.target = Side(), Side()
        self.wire, self.handoffs, self.lives = [], [], 0
        self.start_producer()

    def start_producer(self):
        self.lives += 1
        self.leases = Leases(str(self.lives), [Shard([LAYOUT], b"")], self.to_decoder, LEASE_TICKS)

    def to_decoder(self, _, message):
        self.wire.append((False, encode(message)))

    def to_producer(self, message):
        self.wire.append((True, encode(message)))

    def pick(self, number):
        recent = self.handoffs[-3:]
        return recent[number % len(recent)]

    @initialize(prompt=PROMPTS, head_start=st.integers(0, 4))
    def begin_the_first(self, prompt, head_start):
        self.begin(prompt, head_start)

    @rule(prompt=PROMPTS, head_start=st.integers(0, 4))
    def begin(self, prompt, head_start):
        ticket = Ticket(f"t{len(self.handoffs)}", "p", str(self.lives), "")
        remote = RemoteLease(ticket, Reader("r", 0, 1), self.to_producer, needs_shards=False)
        self.handoffs.append(Handoff(block_keys(bytes(32), prompt, 1), remote))
        remote.ask()
        for _ in range(head_start):
            self.prefill_step(self.handoffs[-1])
            self.deliver_all()

    def deliver_all(self):
        while self.wire:
            self.deliver(*self.wire.pop(0))

    @rule(number=ANY)
    def prefill(self, number):
        self.prefill_step(self.pick(number))

    def prefill_step(self, each):
        name = each.remote.ticket.id
        if each.leases is None:
            if blocks := self.source.pool.reserve(len(each.keys), each.keys):
                each.leases, each.lent, each.written = self.leases, blocks, blocks.reused
                table = BlockTable.of(blocks.ids, BLOCKS)
                self.leases.expect(name, lambda _: blocks.release())
                self.leases.announce(name, None, None, each.written)
                self.leases.offer(name, Terms(each.keys[-1], len(each.keys), [table]))
        elif name in each.leases._live and each.written < len(each.keys):
            self.source.bytes[each.lent.ids[each.written]] = each.keys[each.written]
            each.written += 1
            each.lent.publish(each.keys[: each.written])
            each.leases.announce(name, None, None, each.written)

    @rule(number=ANY)
    def decode(self, number):
        self.decode_step(self.pick(number))

    def decode_step(self, each):
        remote = each.remote
        if each.is_over or not (remote.terms or remote.failure):
            return
        if remote.state in (LeaseState.FAILED, LeaseState.CONFIRMED):
            self.end(each, is_valid=remote.state is LeaseState.CONFIRMED)
        elif not each.borrowed:
            each.borrowed = self.target.pool.reserve(len(each.keys), each.keys)
            each.read = each.borrowed.reused if each.borrowed else 0
        elif each.read < remote.ready[0]:
            theirs, ours = remote.terms.blocks[0].ids[each.read], each.borrowed.ids[each.read]
            self.target.bytes[ours] = self.source.bytes[theirs]
            each.read += 1
        elif each.read == len(each.keys):
            remote.release()

    def end(self, each, *, is_valid):
        each.is_over = True
        if is_valid:
            assert [self.target.bytes[block] for block in each.borrowed.ids] == each.keys
            each.borrowed.publish(each.keys)
        else:
            each.remote.abandon()
        if each.borrowed:
            each.borrowed.release()

    @precondition(lambda self: self.wire)
    @rule(number=ANY, fate=st.sampled_from(["arrives", "arrives", "repeats", "is lost"]))
    def carry(self, number, fate):
        frame = self.wire[at := number % len(self.wire)]
        if fate != "repeats":
            del self.wire[at]
        if fate != "is lost":
            self.deliver(*frame)

    def deliver(self, to_producer, frame):
        (message,) = decode(frame)
        if to_producer:
            self.leases.handle(b"decoder", message)
        elif not (each := self.handoffs[int(message.ticket[1:])]).is_over:
            each.remote.handle(message)

    @rule(number=ANY, rounds=st.integers(1, 9))
    def go_well_for_a_while(self, number, rounds):
        """Without it, few runs would get as far as a release."""
        each = self.pick(number)
        for _ in range(rounds):
            self.prefill_step(each)
            self.deliver_all()
            self.decode_step(each)

    @rule(number=ANY, is_heard=st.booleans())
    def preempt_and_reuse(self, number, is_heard):
        told = len(self.wire)
        if (each := self.pick(number)).leases is not None:
            each.leases.cancel(each.remote.ticket.id, "preempted")
        if not is_heard:
            del self.wire[told:]
        self.overwrite_what_is_not_held()

    @rule()
    def overwrite_what_is_not_held(self):
        with self.source.pool.reserve(BLOCKS - self.source.pool.counts().in_use) as blocks:
            for block in blocks.ids:
                self.source.bytes[block] = "another request's"

    @rule(number=ANY)
    def cancel(self, number):
        if not (each := self.pick(number)).is_over:
            self.end(each, is_valid=False)

    @rule()
    def tick_at_the_producer(self):
        self.leases.tick()

    @rule(producer_is_alive=st.booleans())
    def tick_at_the_decoder(self, producer_is_alive=False):
        for each in self.handoffs:
            if not each.is_over:
                each.remote.tick(producer_is_alive=producer_is_alive)

    @rule()
    def restart_the_producer(self):
        for each in self.handoffs:
            if each.leases is not None:
                each.leases._live.clear()
                each.lent = None
        self.source = Side()
        self.start_producer()

    @invariant()
    def blocks_add_up_and_what_is_published_is_right(self):
        self.source.check(each.lent for each in self.handoffs)
        self.target.check(each.borrowed for each in self.handoffs)

    def teardown(self):
        """The newest gets to finish. Then, though no message arrives, time frees every block."""
        if self.handoffs:
            self.go_well_for_a_while(-1, 9)
        for _ in range(8):
            self.tick_at_the_producer()
            self.tick_at_the_decoder()
        for each in self.handoffs:
            self.decode_step(each)
        assert all(each.is_over for each in self.handoffs)
        assert self.source.pool.counts().in_use == self.target.pool.counts().in_use == 0


TestHandoffs = Handoffs.TestCase
TestHandoffs.settings = settings(max_examples=300, derandomize=True, deadline=None)
