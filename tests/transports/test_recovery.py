"""A lane that has broken is probed again, and takes over once it works."""

import time

import numpy as np
import pytest

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports import Endpoint, Spans, allocate, connection
from kvfabric.transports.lanes.shm import ShmTransport
from tests.support import eventually
from tests.transports.peer import pattern
from tests.transports.writes.sides import Side, write_and_check

SIZE = 4 << 20
WHOLE = Spans(0, 0, SIZE)


@pytest.fixture
def lane(monkeypatch):
    """The lane `mapped` cannot be opened while this `is_down`. It lists the times of the tries."""

    class Lane:
        is_down = True
        tries = []  # noqa: RUF012

    def connect(self, *arguments, connect=ShmTransport.connect):
        Lane.tries.append(time.monotonic())
        if Lane.is_down:
            raise LaneUnavailable("it is down")
        return connect(self, *arguments)

    monkeypatch.setattr(ShmTransport, "connect", connect)
    monkeypatch.setattr(connection, "FIRST_BACKOFF_S", 0.02)
    return Lane


@pytest.fixture
def linked(lane):
    source, target = allocate(SIZE), np.zeros(SIZE, np.uint8)
    source[:] = pattern(SIZE)
    with Endpoint("shm:mapped,tcp:tcp") as theirs, Endpoint("shm:mapped,tcp:tcp") as ours:
        linked = ours.connect(theirs.register(source).descriptor, ours.register(target))

        def lane_of_a_read():
            target[:] = 0
            read = linked.read(WHOLE)
            read.wait()
            assert np.array_equal(target, source)
            return read.lane

        linked.lane_of_a_read = lane_of_a_read
        yield linked


def test_the_probes_back_off_and_the_reads_return_to_the_lane(lane, linked, caplog):
    eventually(lambda: linked.lane_of_a_read() == "tcp" and len(lane.tries) >= 6)
    assert all(gap >= 0.02 * 2**n for n, gap in enumerate(np.diff(lane.tries)))
    assert not caplog.text
    lane.is_down = False
    eventually(lambda: linked.lane_of_a_read() == "mapped")
    assert linked.fallbacks == [] and "shm:mapped works again" in caplog.text
    tries = len(lane.tries)
    time.sleep(0.1)
    assert (linked.lane_of_a_read(), len(lane.tries)) == ("mapped", tries)


def test_a_read_on_the_slower_lane_outlives_the_switch(lane, linked):
    repeats = np.zeros(500, np.int64)
    long = linked.read(Spans.grid((repeats, repeats), length=SIZE), timeout=120)
    lane.is_down = False
    eventually(lambda: linked.read(Spans(0, 0, 8)).wait() or linked.lane == "mapped")
    long.wait()
    assert (long.lane, long.retried) == ("tcp", False)


def test_a_read_whose_link_another_read_has_replaced_is_made_again():
    source, target = np.ones(8 << 20, np.uint8), np.zeros(8 << 20, np.uint8)
    with Endpoint("tcp:tcp") as theirs, Endpoint("tcp:tcp") as ours:
        connection = ours.connect(theirs.register(source).descriptor, ours.register(target))
        again_and_again = np.zeros(200, np.int64)
        read = connection.read(Spans.grid((again_and_again, again_and_again), length=len(source)))
        connection._reopen(connection._current, 5)
        read.wait()
    assert read.retried and target.all()


def test_writes_return_to_the_lane_too(lane):
    options = {"devices": ["shared"], "transport": "shm:mapped,tcp:tcp"}
    with Side(seed=1, **options) as writer, Side(**options) as reader:

        def lanes_so_far():
            write_and_check(writer, reader, [0], [0], SIZE)
            return {lane for _, lane in reader.totals()}

        assert lanes_so_far() == {"tcp"}
        lane.is_down = False
        eventually(lambda: lanes_so_far() == {"tcp", "mapped"})
