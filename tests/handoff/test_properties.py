"""The pool, the leases and the loans under a network that delays, drops, repeats and reorders.

A block's bytes are one value here: the key of what was last written to it.
"""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvfabric.control.messages import Ready, Ticket, decode, encode
from kvfabric.handoff.leases import Leases
from kvfabric.handoff.loan import Loan
from kvfabric.kv.keys import block_keys
from kvfabric.kv.pool import BlockPool

BLOCKS, LEASE_TICKS = 4, 2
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
    loan: Loan
    lease: object = None
    lent: object = None
    written: int = 0
    borrowed: object = None
    read: int = 0
    is_releasing: bool = False
    is_over: bool = False


class Handoffs(RuleBasedStateMachine):
    """Each side takes the steps that an engine does, one at a time, in any order."""

    def __init__(self):
        super().__init__()
        self.source, self.target = Side(), Side()
        self.wire, self.handoffs, self.lives = [], [], 0
        self.start_lender()

    def start_lender(self):
        self.lives += 1
        self.leases = Leases(str(self.lives), [], self.to_decoder, LEASE_TICKS)

    def to_decoder(self, _, message):
        self.wire.append((False, encode(message)))

    def pick(self, number):
        recent = self.handoffs[-3:]
        return recent[number % len(recent)]

    @initialize(prompt=PROMPTS, head_start=st.integers(0, 4))
    def begin_the_first(self, prompt, head_start):
        self.begin(prompt, head_start)

    @rule(prompt=PROMPTS, head_start=st.integers(0, 4))
    def begin(self, prompt, head_start):
        ticket = Ticket(f"t{len(self.handoffs)}", "p", str(self.lives), "")
        loan = Loan(ticket, "0", 1, 1, lambda message: self.wire.append((True, encode(message))))
        self.handoffs.append(Handoff(block_keys(b"", prompt, 1), loan))
        loan.ask()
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
        if each.lease is None:
            if blocks := self.source.pool.reserve(len(each.keys), each.keys):
                each.lent, each.written = blocks, blocks.reused
                each.lease = self.leases.expect(each.loan.ticket.id, blocks.release)
                each.lease.announce(Ready(each.written))
                each.lease.offer(each.keys[-1], len(each.keys), [list(blocks.ids)])
        elif not each.lease.ended and each.written < len(each.keys):
            self.source.bytes[each.lent.ids[each.written]] = each.keys[each.written]
            each.written += 1
            each.lent.publish(each.keys[: each.written])
            each.lease.announce(Ready(each.written))

    @rule(number=ANY)
    def decode(self, number):
        self.decode_step(self.pick(number))

    def decode_step(self, each):
        loan = each.loan
        if each.is_over or not (loan.offer or loan.failure):
            return
        if loan.failure or loan._held is not None:
            self.end(each, is_valid=not loan.failure and loan._held)
        elif not each.borrowed:
            each.borrowed = self.target.pool.reserve(len(each.keys), each.keys)
            each.read = each.borrowed.reused if each.borrowed else 0
        elif each.read < loan.ready[0]:
            theirs, ours = loan.offer.blocks[0][each.read], each.borrowed.ids[each.read]
            self.target.bytes[ours] = self.source.bytes[theirs]
            each.read += 1
        elif each.read == len(each.keys) and not each.is_releasing:
            each.is_releasing = True
            loan.give_up()

    def end(self, each, *, is_valid):
        each.is_over = True
        if is_valid:
            assert [self.target.bytes[block] for block in each.borrowed.ids] == each.keys
            each.borrowed.publish(each.keys)
        else:
            each.loan.give_up()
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

    def deliver(self, to_lender, frame):
        message = decode(frame)
        if to_lender:
            self.leases.handle(b"decoder", message)
        elif not (each := self.handoffs[int(message.ticket[1:])]).is_over:
            each.loan.handle(message)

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
        if lease := self.pick(number).lease:
            lease.revoke("preempted")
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
    def tick_at_the_lender(self):
        self.leases.tick()

    @rule(lender_is_alive=st.booleans())
    def tick_at_the_decoder(self, lender_is_alive=False):
        for each in self.handoffs:
            if not each.is_over:
                each.loan.tick(lender_is_alive=lender_is_alive)

    @rule()
    def restart_the_lender(self):
        for each in self.handoffs:
            if each.lease:
                each.lease.ended, each.lent = True, None
        self.source = Side()
        self.start_lender()

    @invariant()
    def blocks_add_up_and_what_is_published_is_right(self):
        self.source.check(each.lent for each in self.handoffs)
        self.target.check(each.borrowed for each in self.handoffs)

    def teardown(self):
        """The newest gets to finish. Then, though no message arrives, time frees every block."""
        if self.handoffs:
            self.go_well_for_a_while(-1, 9)
        for _ in range(8):
            self.tick_at_the_lender()
            self.tick_at_the_decoder()
        for each in self.handoffs:
            self.decode_step(each)
        assert all(each.is_over for each in self.handoffs)
        assert self.source.pool.counts().in_use == self.target.pool.counts().in_use == 0


TestHandoffs = Handoffs.TestCase
TestHandoffs.settings = settings(max_examples=300, derandomize=True, deadline=None)
