"""Reads into GPU memory come after the right work, and after no other.

The stand-in runs an engine's write as late as it may. If a read did not wait for it, that write
would land afterwards, on top of what was read.
"""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from kvfabric.transports import Endpoint, Spans, TransferTimeout
from tests.transports.gpu import emulated
from tests.transports.peer import Peer

SIZE = 5 << 20
WHOLE = Spans(0, 0, SIZE)


@pytest.fixture(
    scope="module",
    params=[("cuda", "emulated"), ("shm", "shared"), ("tcp", "emulated"), ("ucx:cma", "private")],
    ids=lambda param: param[0],
)
def source(request):
    emulated.install()
    route, device = request.param
    with Peer(route, SIZE, device=device) as peer:
        yield route, peer


@pytest.fixture
def rig(source, probe):
    (route, peer), target = source, emulated.Array(SIZE)
    with Endpoint(route) as endpoint:
        connection = endpoint.connect(peer.descriptor, endpoint.register(target))
        yield SimpleNamespace(
            read=connection.read,
            target=target,
            has_arrived=lambda: np.array_equal(target.get(), peer.contents),
        )


class CuPyEvent:
    def record(self, stream):
        self.ptr = emulated.Event().record(stream).cuda_event
        return self


@pytest.mark.parametrize("kind", [emulated.Event, CuPyEvent])
def test_a_read_waits_for_its_event(rig, kind):
    stream = emulated.Stream()
    with stream.held():
        stream.fill(rig.target, 9)
        read = rig.read(WHOLE, after=kind().record(stream))
        with pytest.raises(TransferTimeout):
            read.wait(timeout=0.1)
        assert not rig.target.get().any()
    read.wait()
    stream.synchronize()
    assert rig.has_arrived()


def test_it_waits_for_nothing_that_was_queued_later_or_elsewhere(rig):
    stream, default, other = emulated.Stream(), emulated.Stream(default=True), emulated.Array(64)
    stream.fill(rig.target, 9)
    event = emulated.Event().record(stream)
    with stream.held(), default.held():
        stream.fill(other, 1)
        default.fill(other, 2)
        rig.read(WHOLE, after=event).wait(timeout=20)
    stream.synchronize()
    default.synchronize()
    assert rig.has_arrived()


@pytest.mark.parametrize("library", [None, "torch", "cupy"])
def test_without_an_event_it_waits_for_the_callers_current_stream(rig, library, probe, monkeypatch):
    stream, events = emulated.Stream(default=library is None), probe.events
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda gpu: stream,
        get_current_stream=lambda gpu: stream,
    )
    if library:
        monkeypatch.setitem(sys.modules, library, SimpleNamespace(cuda=cuda))
    stream.fill(rig.target, 9)
    rig.read(WHOLE).wait()
    stream.synchronize()
    assert rig.has_arrived()
    gc.collect()
    assert probe.events <= events + 1


def test_a_read_does_not_spoil_a_graph_that_another_thread_captures(rig):
    stream = emulated.Stream()
    stream.fill(rig.target, 9)
    with emulated.setting("is_capturing"):
        rig.read(WHOLE, after=emulated.Event().record(stream)).wait()
        rig.read(Spans(0, 0, 64)).wait()
    assert rig.has_arrived()
