"""A ticket that states its offer saves a round trip, and is believed only once it is confirmed."""

import asyncio
import threading

import numpy as np
import pytest
from msgspec.structs import replace

from kvfabric import HandoffError, KVAgent
from kvfabric.base import event_loop
from kvfabric.control.handoff import Progress
from kvfabric.control.records import Ticket
from kvfabric.handoff import leases
from kvfabric.handoff import offer as offers
from kvfabric.handoff.leases import Leases
from kvfabric.handoff.tickets import stated_terms, stating
from kvfabric.kv.block_table import BlockTable
from tests.cache.entries import SECRET
from tests.support import eventually

LAYERS = 40


class Sides:
    """Two agents that have met, and the types of the messages that the producer gets since."""

    def __init__(self, producer, consumer, theirs, ours, heard):
        self.producer, self.consumer = producer, consumer
        self.theirs, self.ours, self.heard = theirs, ours, heard
        self.load(self.ready_offer().ticket, [7])
        heard.clear()

    def ready_offer(self, **options):
        offer = self.producer.offer([3], key=b"k", **options)
        offer.ready()
        return offer

    def load(self, ticket, blocks=(0,), key=b"k"):
        return self.consumer.load(ticket, blocks, key=key).wait(timeout=30)


@pytest.fixture
def sides(monkeypatch):
    theirs = np.random.default_rng(0).integers(1, 255, (LAYERS, 8, 64), np.uint8)
    ours, heard, handle = np.zeros_like(theirs), [], Leases.handle

    def listening(leases, sender, message):
        heard.append(type(message).__name__)
        handle(leases, sender, message)

    monkeypatch.setattr(Leases, "handle", listening)
    options = {"block_axis": 0, "transport": "shm"}
    with KVAgent(theirs, **options) as producer, KVAgent(ours, **options) as consumer:
        yield Sides(producer, consumer, theirs, ours, heard)


def restated(ticket, **changes):
    parsed = Ticket.decode(ticket)
    return stating(parsed, replace(stated_terms(parsed, b"k"), **changes)).encode()


def test_a_handoff_that_is_ready_begins_with_its_read(sides):
    """A tick that falls within a handoff adds a `Want`, so that only most can do without."""
    for _ in range(20):
        offer = sides.ready_offer()
        sides.load(offer.ticket)
        assert offer.wait(timeout=30) == "read"
    assert np.array_equal(sides.ours[:, 0], sides.theirs[:, 3])
    assert sides.heard.count("Release") >= 20 > 2 * sides.heard.count("Want")


def test_a_ticket_stays_as_it_was_first_read(sides):
    offer = sides.producer.offer([3], key=b"k")
    ticket = offer.ticket
    offer.ready()
    assert offer.ticket == ticket
    assert sides.ready_offer(name="n").ticket == sides.producer.ticket("n")


@pytest.mark.parametrize("why", ["one layer", "some tokens", "an event", "an earlier event"])
def test_a_ticket_lists_no_blocks_until_all_are_written(sides, why):
    offer, written = sides.producer.offer([3], key=b"k"), threading.Event()
    if why == "an earlier event":
        offer.ready(0, after=written)
    arguments = {"one layer": {"layer": 0}, "some tokens": {"tokens": 1}}
    offer.ready(**(arguments | {"an event": {"after": written}}).get(why, {}))
    assert stated_terms(Ticket.decode(offer.ticket), b"k").blocks == []
    written.set()
    offer.ready()
    sides.load(offer.ticket)
    assert sides.heard.count("Want") and np.array_equal(sides.ours[:, 0], sides.theirs[:, 3])


def test_a_ticket_stays_small(sides):
    offer = sides.ready_offer(metadata=bytes(offers.MOST_STATED_BYTES))
    assert len(offer.ticket) < 200
    sides.load(offer.ticket)


@pytest.mark.parametrize(
    "changes", [{"blocks": [BlockTable.of([5], 8)]}, {"key": b"another"}, {"metadata": b"untrue"}]
)
def test_a_ticket_that_was_changed_is_not_confirmed_and_frees_the_offer(sides, changes):
    offer = sides.ready_offer()
    with pytest.raises(HandoffError, match="no such offer as the ticket states"):
        sides.load(restated(offer.ticket, **changes), key=changes.get("key", b"k"))
    assert offer.wait(timeout=10) == "abandoned"


@pytest.mark.parametrize("carriers_secret", ["", "the secret of another cluster"])
def test_without_the_secret_a_ticket_shows_nothing_and_loads_nothing(monkeypatch, carriers_secret):
    key, metadata = b"the hash of a prompt", b"where its prefix was cached"
    theirs, ours = np.ones((1, 4, 64), np.uint8), np.zeros((1, 4, 64), np.uint8)
    monkeypatch.setattr(leases, "SILENT_TICKS", 1)
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    with KVAgent(theirs, block_axis=0, transport="shm") as producer:
        offer = producer.offer([3], key=key, metadata=metadata)
        offer.ready()
        assert stated_terms(Ticket.decode(offer.ticket), key).metadata == metadata
        assert key not in offer.ticket and metadata not in offer.ticket
        monkeypatch.setenv("KVFABRIC_SECRET", carriers_secret)
        assert stated_terms(Ticket.decode(offer.ticket), key) is None  # It confirms no guess.
        with (
            KVAgent(ours, block_axis=0, transport="shm") as carrier,
            pytest.raises(HandoffError, match="not answered"),
        ):
            carrier.load(offer.ticket, [0], key=key).wait(timeout=30)
        assert not ours.any() and not offer.done()


def test_a_cluster_without_a_secret_shows_neither_key_nor_metadata_in_a_ticket(sides):
    offer = sides.producer.offer([3], key=b"the hash of a prompt", metadata=b"its cache hits")
    offer.ready()
    assert b"prompt" not in offer.ticket and b"cache hits" not in offer.ticket
    assert stated_terms(Ticket.decode(offer.ticket), b"a guess") is None


def test_a_ticket_cannot_make_an_offer_ready(sides):
    offer = sides.producer.offer([3], key=b"k")
    with pytest.raises(HandoffError, match="no such offer as the ticket states"):
        sides.load(restated(offer.ticket, blocks=[BlockTable.of([3], 8)]))


def test_a_load_with_another_key_moves_nothing(sides):
    with pytest.raises(HandoffError, match="another prompt"):
        sides.load(sides.ready_offer().ticket, key=b"another")
    assert not sides.ours[:, 0].any()


@pytest.mark.parametrize(
    ("end", "reason"), [("cancelled", "preempted"), ("read", "every reader has released")]
)
def test_the_ticket_of_an_offer_that_has_ended_fails_with_the_reason(sides, end, reason):
    offer = sides.ready_offer()
    ticket = offer.ticket
    offer.cancel("preempted") if end == "cancelled" else sides.load(ticket)
    with pytest.raises(HandoffError, match=reason):
        sides.load(ticket)


def test_a_slow_load_by_a_ticket_renews_its_lease_and_hears_of_its_end(sides):
    offer = sides.ready_offer()
    load = sides.consumer.load(offer.ticket, [0], key=b"k", after=threading.Event())
    eventually(lambda: "Want" in sides.heard)
    assert not load.done()
    offer.cancel("preempted")
    with pytest.raises(HandoffError, match="preempted"):
        load.wait(timeout=10)


def test_layers_that_are_announced_together_take_one_message(sides, monkeypatch):
    offer, socket = sides.producer.offer([3], key=b"k"), sides.producer._producer._socket
    load = sides.consumer.load(offer.ticket, [0], key=b"k")
    load.offered.result(30)
    sent, send, go_on = [], socket.send, threading.Event()
    monkeypatch.setattr(socket, "send", lambda to, each: (sent.append(each), send(to, each)))
    sides.producer._loop.post(go_on.wait, 30)
    for layer in range(LAYERS):
        offer.ready(layer)
    go_on.set()
    load.wait(timeout=30)
    assert sum(isinstance(message, Progress) for message in sent) <= 1
    assert np.array_equal(sides.ours[:, 0], sides.theirs[:, 3])


async def test_an_offer_whose_ticket_is_never_read_still_lapses():
    async with KVAgent(np.ones((1, 4, 8)), block_axis=0, lease_duration=0.1) as agent:
        assert await asyncio.wait_for(agent.offer([1]), 30) == "lapsed"


def test_polling_a_ready_handoff_lets_the_agents_thread_work(sides, monkeypatch):
    monkeypatch.setattr(event_loop, "LONGEST_GIVING_WAY_S", 30)
    load = sides.consumer.load(sides.ready_offer().ticket, [0], key=b"k")
    load.done()
    assert load.receipt.bytes == LAYERS * 64
    load.wait(timeout=30)


def test_polling_does_not_wait_for_a_loop_that_is_stuck(sides):
    go_on = threading.Event()
    sides.consumer._loop.post(go_on.wait, 30)
    load = sides.consumer.load(sides.ready_offer().ticket, [0], key=b"k")
    assert not any(load.done() for _ in range(1000))
    go_on.set()
    eventually(load.done)
    assert np.array_equal(sides.ours[:, 0], sides.theirs[:, 3])
