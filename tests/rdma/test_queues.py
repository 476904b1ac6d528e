"""Gets to a dead peer keep their places in the NIC's queues. Their reads must end all the same."""

import contextlib
import os
import time

import numpy as np
import pytest

from kvfabric.transports import Endpoint, Spans, TransferError
from tests.rdma.test_verbs import HOST, SIZE
from tests.transports.peer import contents_of, pattern, pools_of

pytestmark = pytest.mark.skipif(
    os.environ.get("CONFORMANCE_ROUTES") != "ucx:rdma", reason="scripts/test-rdma runs it"
)

SOONER_THAN_THE_NIC_S = 15
"""A NIC tries a dead peer for about half a minute, and Soft-RoCE for ever."""


def scattered(page, count=20_000):
    offsets = np.random.default_rng(0).integers(0, SIZE // page, count) * page
    return Spans(offsets, offsets[::-1], page)


@contextlib.contextmanager
def endpoints(count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Endpoint("ucx:rdma", host=HOST)) for _ in range(count)]


def assert_ends_at_its_deadline(read):
    with pytest.raises(TransferError, match="did not deliver before the deadline"):
        read.wait(SOONER_THAN_THE_NIC_S)
    assert read.done()


@pytest.mark.parametrize(
    ("page", "buffers"),
    [(SIZE, 1), (4096, 1), (8, 1), (SIZE, 400)],
    ids=["long spans", "pages", "words", "spans over many buffers"],
)
def test_a_read_that_could_fill_the_send_queue_ends_at_its_deadline(page, buffers):
    with endpoints(2) as (theirs, ours):
        source = theirs.register(pattern(SIZE))
        pools = pools_of(np.zeros(SIZE, np.uint8), "private", buffers)
        connection = ours.connect(source.descriptor, ours.register(pools), timeout=60)
        connection.read(Spans(0, 0, SIZE), timeout=60).wait()
        assert np.array_equal(contents_of(pools), pattern(SIZE))
        theirs.close()
        reads = [connection.read(scattered(page), timeout=2)]
        reads += [connection.read(scattered(8, count=1000), timeout=2)]  # It counts as small.
        for read in reads:
            assert_ends_at_its_deadline(read)


def test_more_reads_than_the_completion_queue_holds_all_arrive():
    pages = np.arange(0, SIZE // 8, 256)[::-1]
    pool = np.zeros(SIZE, np.uint8)
    with endpoints(2) as (theirs, ours):
        source, into = theirs.register(pattern(SIZE)).descriptor, ours.register(pool)
        links = [ours.connect(source, into, timeout=60) for _ in range(8)]
        offsets = np.concatenate([pages + 128, pages])
        parts = [offsets + start for start in range(0, SIZE, SIZE // 8)]
        reads = [
            link.read(Spans(part, part, 128), timeout=120)
            for link, part in zip(links, parts, strict=True)
        ]
        for read in reads:
            read.wait()
            assert not read.retried
    assert np.array_equal(pool, pattern(SIZE))


def test_links_to_dead_peers_leave_room_in_the_completion_queue():
    pool = np.zeros(SIZE, np.uint8)
    with endpoints(3) as (dying, living, ours):
        into = ours.register(pool)
        lost, kept = (each.register(pattern(SIZE)).descriptor for each in (dying, living))
        dead_links = [ours.connect(lost, into, timeout=60) for _ in range(6)]
        link = ours.connect(kept, into, timeout=60)
        dying.close()
        stuck = [each.read(scattered(4096), timeout=8) for each in dead_links]
        time.sleep(0.5)  # Their gets take all the room that they may.
        backwards = np.arange(0, SIZE // 8, 4096)[::-1]
        link.read(Spans(backwards, backwards, 4096), timeout=60).wait(SOONER_THAN_THE_NIC_S)
        assert not any(read.done() for read in stuck)
        assert np.array_equal(pool[: SIZE // 8], pattern(SIZE // 8))
        for read in stuck:
            assert_ends_at_its_deadline(read)
