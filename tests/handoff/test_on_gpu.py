"""`KVAgent` on the stand-in for CUDA: its reads and announcements follow the engine's streams."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from kvfabric import KVAgent
from tests.transports.gpu import emulated

BLOCKS, BLOCK_BYTES = 4, 4096


def gpu_layer(kind="legacy", gpu=0):
    layer = emulated.Array(BLOCKS * BLOCK_BYTES, kind, gpu)
    layer.shape, layer.strides, layer.dtype = (BLOCKS, BLOCK_BYTES), (BLOCK_BYTES, 1), "uint8"
    layer.data.mem = SimpleNamespace(ptr=layer.data.ptr)
    return layer


@pytest.fixture(params=["its event", "the caller's stream"])
def stream_and_event(request):
    stream = emulated.Stream(default=request.param != "its event")
    return stream, lambda: emulated.Event().record(stream) if request.param == "its event" else None


def test_a_layer_is_read_only_once_the_gpu_has_written_it(stream_and_event):
    (stream, event), theirs = stream_and_event, [gpu_layer() for _ in range(2)]
    ours = np.zeros((2, BLOCKS, BLOCK_BYTES), np.uint8)
    with KVAgent(theirs, block_axis=0) as producer, KVAgent(ours, block_axis=0) as consumer:
        offer = producer.offer([1, 2])
        load = consumer.load(offer.ticket, [0, 3])
        load.offered.result(30)
        with stream.held():
            for number, layer in enumerate(theirs):
                stream.fill(layer, number + 1)
                offer.ready(number, after=event())
            time.sleep(0.2)
            assert load.receipt.bytes == 0
        stream.synchronize()
        load.wait(timeout=30)
    assert (ours[0, [0, 3]] == 1).all() and (ours[1, [0, 3]] == 2).all()


def test_a_load_lands_after_the_writes_that_were_queued_before_it(stream_and_event):
    (stream, event), ours = stream_and_event, gpu_layer()
    theirs = np.full((1, BLOCKS, BLOCK_BYTES), 7, np.uint8)
    with KVAgent(theirs, block_axis=0) as producer, KVAgent([ours], block_axis=0) as consumer:
        offer = producer.offer(range(BLOCKS))
        offer.ready()
        with stream.held():
            stream.fill(ours, 9)
            load = consumer.load(offer.ticket, range(BLOCKS), after=event())
            load.offered.result(30)
            time.sleep(0.2)
            assert not ours.get().any()
        stream.synchronize()
        load.wait(timeout=30)
    assert (ours.get() == 7).all()
