"""What every lane of every transport must do, against a peer in another process.

By default it covers each installed transport. CONFORMANCE_ROUTES (`ucx:rdma,mine`) picks some,
and then a lane that does not work here fails instead of being skipped. CONFORMANCE_MEMORY
(`cuda>private`) says where the peer's pool and ours lie.
"""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
import pytest

from kvfabric.transports import (
    Endpoint,
    LaneUnavailable,
    Spans,
    TransferCancelled,
    TransferError,
    TransferTimeout,
    UsageError,
)
from kvfabric.transports.registry import routes_for, transport_names
from tests.transports.peer import Peer, contents_of, pool_of, pools_of

CHOSEN = os.environ.get("CONFORMANCE_ROUTES")
SIZE = int(os.environ.get("CONFORMANCE_MIB", 64)) << 20
HOST = os.environ.get("CONFORMANCE_HOST", "127.0.0.1")
PAGE = 4096


class Case(NamedTuple):
    route: str
    theirs: str
    ours: str

    def __str__(self):
        return f"{self.route} {self.theirs}>{self.ours}"


CASES = [
    Case(str(route), *memory.split(">"))
    for route in routes_for(CHOSEN or ",".join(transport_names()))
    for memory in os.environ.get("CONFORMANCE_MEMORY", "shared>private").split(",")
    if CHOSEN or route.lane != "cuda-ipc"
    if route.lane != "nvlink" or "nvlink" in (CHOSEN or "")  # It needs a rack, so it must be named.
]
if not CHOSEN:
    CASES += [
        Case("cuda:cuda-ipc", "emulated-file", "emulated"),
        Case("tcp:tcp", "emulated", "emulated"),
        Case("shm:mapped", "emulated", "private"),
        Case("shm:mapped", "shared", "emulated"),
        Case("ucx:tcp", "private", "emulated"),
    ]


class Reader:
    def __init__(self, case, peer, buffers=1):
        self.peer = peer
        self.endpoint = Endpoint(case.route, host=HOST)
        self.pools = pools_of(np.zeros(SIZE, np.uint8), case.ours, buffers)
        self.region = self.endpoint.register(self.pools)
        self.connection = self.endpoint.connect(peer.descriptor, self.region, timeout=30)
        self.read = self.connection.read

    def contents(self):
        return contents_of(self.pools)

    def assert_holds(self, *span_lists):
        """The spans' bytes are the peer's, and every other byte is untouched."""
        expected = np.zeros(SIZE, np.uint8)
        for spans in span_lists:
            for remote, local, length in spans.rows().tolist():
                expected[local : local + length] = self.peer.contents[remote : remote + length]
        assert np.array_equal(self.contents(), expected)

    def clear(self):
        for pool in self.pools:
            pool[:] = 0
        self.contents()  # waits for a GPU

    def assert_nothing_writes(self):
        self.clear()
        time.sleep(0.3)
        assert not self.contents().any()


def start_peer(case, **options):
    return Peer(case.route, SIZE, device=case.theirs, host=HOST, **options)


@pytest.fixture(scope="module", params=CASES, ids=str)
def case(request):
    try:
        with Endpoint(request.param.route, host=HOST) as endpoint:
            endpoint.register(pool_of(np.zeros(PAGE, np.uint8), request.param.theirs))
    except LaneUnavailable as error:
        if CHOSEN:
            raise
        pytest.skip(str(error))
    return request.param


@pytest.fixture(scope="module")
def peer(case):
    with start_peer(case) as peer:
        yield peer


@pytest.fixture
def reader(case, peer):
    reader = Reader(case, peer)
    with reader.endpoint:
        yield reader


@pytest.fixture
def lone_reader(case):
    """With a peer of its own, to kill or freeze."""
    with start_peer(case) as peer:
        reader = Reader(case, peer)
        with reader.endpoint:
            yield reader


def shuffled(seed=0, page=PAGE):
    rng = np.random.default_rng(seed)
    return Spans(rng.permutation(SIZE // page) * page, rng.permutation(SIZE // page) * page, page)


def outcome(read):
    try:
        read.wait()
    except TransferError as error:
        return type(error)
    return None


def test_scattered_pages_arrive_on_the_named_lane(case, reader):
    spans = shuffled()
    read = reader.read(spans)
    read.wait()
    reader.assert_holds(spans)
    assert f"{read.transport}:{read.lane}" == case.route
    assert not read.retried


@pytest.mark.parametrize("longest", [3, 700, 300_000])
def test_odd_sized_spans_touch_nothing_else(reader, longest):
    rng = np.random.default_rng(longest)
    count = min(2500, SIZE // (longest + 64))
    lengths = rng.integers(0, longest + 1, count)
    local = rng.permutation(count) * (longest + 64) + rng.integers(0, 64, count)
    spans = Spans(rng.integers(0, SIZE - longest, count), local, lengths)
    reader.read(spans).wait()
    reader.assert_holds(spans)


@pytest.mark.parametrize(
    "span", [(0, 0, SIZE), (1, 2, SIZE - 3), (SIZE - 1, SIZE - 1, 1), (5, 5, 0), ([], [], [])]
)
def test_spans_at_the_edges(reader, span):
    reader.read(Spans(*span)).wait()
    reader.assert_holds(Spans(*span))


@pytest.mark.parametrize("span", [(SIZE - 1, 0, 2), (0, SIZE - 1, 2), (1 << 50, 0, 1)])
def test_a_span_out_of_range_is_refused_and_the_link_goes_on(reader, span):
    with pytest.raises(UsageError, match=f"has only {SIZE}"):
        reader.read(Spans([0, span[0]], [64, span[1]], [8, span[2]]))
    reader.read(Spans(8, 8, 8)).wait()
    reader.assert_holds(Spans(8, 8, 8))


def grid(layers, blocks, pieces, length):
    """Shuffled blocks in each layer, of which every other piece is wanted."""
    rng, block_bytes = np.random.default_rng(length), 2 * pieces * length
    layer_bytes = SIZE // layers
    tables = [rng.permutation(layer_bytes // block_bytes)[:blocks] for _ in range(2)]
    axes = [
        (np.arange(layers) * layer_bytes, np.arange(layers)[::-1] * layer_bytes),
        (tables[0] * block_bytes, tables[1] * block_bytes),
        (np.arange(pieces) * 2 * length + length, np.arange(pieces) * 2 * length),
    ]
    flat = [sum(np.ix_(*side)).ravel() for side in zip(*axes, strict=True)]
    return Spans.grid(*axes, length=length), Spans(*flat, length)


@pytest.mark.parametrize("shape", [(8, 12, 1, PAGE), (20, 9, 16, 33), (2, 1, 1, SIZE // 5)])
def test_a_grid_gives_the_bytes_of_its_spans(reader, shape):
    spans, flat = grid(*shape)
    reader.read(spans).wait()
    reader.assert_holds(flat)


def test_regions_of_many_buffers_take_no_more_threads_than_one(case, reader):
    def threads(peer):
        return psutil.Process().num_threads(), psutil.Process(peer.process.pid).num_threads()

    reader.read(shuffled()).wait()
    for_one = threads(reader.peer)
    reader.endpoint.close()
    with start_peer(case, buffers=80) as peer:
        many = Reader(case, peer, buffers=77)
        with many.endpoint:
            for spans in (shuffled(), grid(20, 9, 16, 33)[0], Spans(1, 2, SIZE - 3)):
                many.clear()
                many.read(spans, timeout=120).wait()
                many.assert_holds(spans)
            assert max(np.subtract(threads(peer), for_one)) <= 2


def test_a_read_starts_only_after_its_event_and_holds_up_no_other(reader):
    event, spans = threading.Event(), Spans(0, 0, SIZE // 2)
    read = reader.read(spans, after=event)
    with pytest.raises(TransferTimeout, match="still under way"):
        read.wait(timeout=0.2)
    reader.read(Spans(0, SIZE // 2, PAGE)).wait(timeout=20)
    reader.assert_holds(Spans(0, SIZE // 2, PAGE))
    event.set()
    read.wait(timeout=20)
    reader.assert_holds(spans, Spans(0, SIZE // 2, PAGE))


def test_a_region_that_the_peer_has_closed_gives_no_bytes(lone_reader):
    read = lone_reader.read(endless(20_000), timeout=20)
    lone_reader.peer.close_region()
    assert outcome(read) is TransferError
    assert outcome(lone_reader.read(Spans(0, 0, PAGE), timeout=10)) is TransferError
    with pytest.raises(TransferError, match="no lane reaches the peer"):
        lone_reader.endpoint.connect(lone_reader.peer.descriptor, lone_reader.region, timeout=5)


def test_concurrent_reads_from_threads(reader):
    rows = shuffled(1).rows()
    cuts = np.r_[1:60, 100 : len(rows) : len(rows) // 8]
    parts = [Spans(*part.T) for part in np.split(rows, cuts)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda spans: reader.read(spans).wait(), parts))
    reader.assert_holds(*parts)


async def test_concurrent_reads_can_be_awaited(reader):
    parts = [Spans(*part.T) for part in np.array_split(shuffled(2).rows(), 16)]
    await asyncio.gather(*(reader.read(spans) for spans in parts))
    reader.assert_holds(*parts)


def endless(times=400):
    """The whole region over and over: long enough to be interrupted on any lane."""
    return Spans(np.zeros(times, int), np.zeros(times, int), SIZE)


def test_a_small_read_does_not_wait_for_a_huge_one(reader):
    huge = reader.read(endless(20_000), timeout=200)
    reader.read(Spans(0, 0, PAGE)).wait()
    assert not huge.done()
    huge.cancel()
    assert outcome(huge) is TransferCancelled


def test_a_cancelled_read_writes_nothing_once_done_and_the_link_goes_on(reader):
    read = reader.read(endless(20_000))
    read.cancel()
    assert outcome(read) is TransferCancelled
    reader.assert_nothing_writes()
    again = reader.read(Spans(3, 9, 100_000))
    again.wait()
    assert not again.retried
    reader.assert_holds(Spans(3, 9, 100_000))


async def test_cancelling_the_task_waits_for_the_read_to_stop(reader):
    read = reader.read(endless(20_000))
    task = asyncio.ensure_future(read)
    await asyncio.sleep(0.02)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert read.done()
    reader.assert_nothing_writes()


@pytest.mark.parametrize("what", ["connection", "region", "endpoint"])
def test_close_ends_reads_in_flight(reader, what):
    reads = [reader.read(endless(20_000)) for _ in range(3)]
    reads.append(reader.read(Spans(0, 0, PAGE), after=threading.Event()))
    getattr(reader, what).close()
    assert all(read.done() for read in reads)
    assert {outcome(read) for read in reads} == {TransferCancelled}
    reader.assert_nothing_writes()
    with pytest.raises(UsageError, match="closed"):
        reader.read(Spans(0, 0, 1))


def test_a_read_past_its_deadline_times_out_and_the_next_one_works(reader):
    assert outcome(reader.read(endless(20_000), timeout=0.05)) is TransferTimeout
    reader.assert_nothing_writes()
    reader.read(Spans(0, 0, PAGE)).wait()
    reader.assert_holds(Spans(0, 0, PAGE))


def test_a_killed_peer_fails_reads_in_flight_and_later_ones(lone_reader):
    read = lone_reader.read(endless(20_000), timeout=20)
    lone_reader.peer.kill()
    assert outcome(read) in (TransferError, TransferTimeout)
    lone_reader.assert_nothing_writes()
    assert outcome(lone_reader.read(Spans(0, 0, PAGE), timeout=5))
    with pytest.raises(TransferError, match="no lane reaches the peer"):
        lone_reader.endpoint.connect(lone_reader.peer.descriptor, lone_reader.region, timeout=5)


@pytest.mark.parametrize("size", [PAGE, SIZE // 8])
def test_a_frozen_peer_gives_the_right_bytes_or_a_timeout(lone_reader, size):
    lone_reader.peer.freeze()
    spans = Spans(0, 0, size)
    if (result := outcome(lone_reader.read(spans, timeout=1))) is None:
        lone_reader.assert_holds(spans)
        return
    assert result is TransferTimeout
    lone_reader.clear()
    lone_reader.peer.thaw()  # its late reply must land nowhere
    time.sleep(0.3)
    lone_reader.assert_holds()
    lone_reader.read(spans).wait()
    lone_reader.assert_holds(spans)


def test_a_reader_that_leaves_mid_read_does_not_harm_the_peer(case, peer):
    for _ in range(3):
        leaver = Reader(case, peer)
        leaver.read(endless())
        leaver.endpoint.close()
    stayer = Reader(case, peer)
    with stayer.endpoint:
        stayer.read(Spans(0, 0, PAGE)).wait()
        stayer.assert_holds(Spans(0, 0, PAGE))


def test_two_peers_are_not_confused(case, reader):
    with start_peer(case, seed=7) as other:
        second = reader.endpoint.connect(other.descriptor, reader.region, timeout=30)
        reads = [reader.read(Spans(0, 0, SIZE // 4)), second.read(Spans(0, SIZE // 2, SIZE // 4))]
        assert [outcome(read) for read in reads] == [None, None]
    assert np.array_equal(reader.contents()[: SIZE // 4], reader.peer.contents[: SIZE // 4])
    assert np.array_equal(reader.contents()[SIZE // 2 :][: SIZE // 4], other.contents[: SIZE // 4])


def test_connections_give_back_their_threads_and_descriptors(reader):
    def cycle(times):
        for _ in range(times):
            with reader.endpoint.connect(reader.peer.descriptor, reader.region) as connection:
                connection.read(Spans(0, 0, PAGE)).wait()
        process = psutil.Process()
        return np.array([process.num_fds(), process.num_threads()])

    before = cycle(2)
    assert (cycle(12) - before).max() < 6
