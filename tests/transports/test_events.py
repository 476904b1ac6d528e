"""Reads that wait for an event. gpu/test_order.py has those that wait for CUDA's."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from kvfabric.transports import (
    Endpoint,
    Spans,
    TransferCancelled,
    TransferError,
    TransferTimeout,
    UsageError,
)
from tests.support import eventually

WHOLE = Spans(0, 0, 4096)


@pytest.fixture
def linked():
    target = np.zeros(4096, np.uint8)
    with Endpoint("tcp") as endpoint:
        descriptor = endpoint.register(np.ones(4096, np.uint8)).descriptor
        yield endpoint.connect(descriptor, endpoint.register(target)), target


def waiter_threads():
    return sum(thread.name == "kvfabric-events" for thread in threading.enumerate())


async def test_many_waiting_reads_share_one_thread_that_ends_with_them(linked):
    connection, target = linked
    events = [threading.Event() for _ in range(64)]
    reads = [connection.read(Spans(n * 64, n * 64, 64), after=e) for n, e in enumerate(events)]
    assert waiter_threads() == 1
    events[5].set()
    await reads[5]
    assert np.flatnonzero(target).tolist() == list(range(320, 384))
    for event in events:
        event.set()
    await asyncio.gather(*reads)
    assert target.all()
    eventually(lambda: not waiter_threads())


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_a_read_that_ends_while_it_waits_never_writes_and_the_link_goes_on(linked, ending, caplog):
    connection, target = linked
    event = threading.Event()
    read = connection.read(WHOLE, after=event, timeout=30 if ending == "cancel" else 0.05)
    if ending == "cancel":
        read.cancel()
    with pytest.raises(TransferCancelled if ending == "cancel" else TransferTimeout):
        read.wait()
    event.set()
    again = connection.read(Spans(0, 0, 1), after=event)
    again.wait()
    assert (target.sum(), again.retried, caplog.text) == (1, False, "")


def test_an_event_that_fails_fails_its_read_with_the_cause(linked):
    answers = iter([False])
    read = linked[0].read(WHOLE, after=SimpleNamespace(query=lambda: next(answers)))
    with pytest.raises(TransferError, match="StopIteration"):
        read.wait()
    assert not linked[1].any()


def test_what_is_no_event_or_no_timeout_is_refused(linked):
    with pytest.raises(UsageError, match="not a float"):
        linked[0].read(WHOLE, after=1.5)
    cupy_stream = SimpleNamespace(ptr=0, record=None, wait_event=None)
    with pytest.raises(UsageError, match="takes a torch or CuPy event"):
        linked[0].read(WHOLE, after=cupy_stream)
    with pytest.raises(UsageError, match="negative"):
        linked[0].read(WHOLE).wait(timeout=-1)
