"""What can be registered, and closing it again. The conformance suite does both on each lane."""

import copy
import gc
import weakref

import numpy as np
import psutil
import pytest
import torch

from kvfabric.transports import Endpoint, Memory, Spans, TransferError, UsageError, allocate
from tests.transports.peer import pattern


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint


def test_offsets_run_through_permuted_layers_in_the_order_of_their_bytes(endpoint):
    stored = [torch.randn(5, 2, 4, 3) for _ in range(3)]
    views = [stored[0].permute(1, 0, 2, 3), stored[1].numpy().T, stored[2][None]]
    target = torch.zeros(3, 120)
    connection = endpoint.connect(endpoint.register(views).descriptor, endpoint.register(target))
    connection.read(Spans(0, 0, target.nbytes)).wait()
    assert torch.equal(target, torch.stack(stored).flatten(1))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "1 to 4096 buffers, not 0"),
        ([bytearray(1)] * 4097, "1 to 4096 buffers"),
        ([bytearray(8), np.zeros(8)[::2]], "buffer 1: cannot register a strided view"),
        ([np.zeros(8)[::-1]], "strided"),
        (torch.zeros(4).expand(2, 4), "strided"),
        (torch.zeros(4, 4)[:, :2].T, "strided"),
        ([bytearray(8), bytearray()], "buffer 1: cannot register empty"),
        ([[bytearray(8)]], "buffer 0: cannot register a list"),
        ([bytearray(8), Memory(4096, 8, gpu=1)], "buffer 0 is on the host and buffer 1 on GPU 1"),
    ],
)
def test_what_cannot_be_a_region_is_refused_with_its_cause(endpoint, data, cause):
    with pytest.raises(UsageError, match=cause):
        endpoint.register(data)


def test_one_read_only_buffer_makes_a_region_no_destination(endpoint):
    region = endpoint.register([bytearray(8), bytes(8)])
    with pytest.raises(UsageError, match="read-only"):
        endpoint.connect(region.descriptor, region)


def test_registered_memory_can_still_be_copied(endpoint):
    assert copy.deepcopy(endpoint.register(np.zeros(8)).memory).size == 64


def test_closed_regions_give_back_their_memory_and_descriptors(endpoint):
    into = endpoint.register(np.zeros(8192, np.uint8))

    def cycle():
        layers = [allocate(4096), allocate(4096)]
        with endpoint.register(layers) as region:
            endpoint.connect(region.descriptor, into).close()
        region.close()
        return weakref.ref(layers[0])

    cycle()
    gc.collect()
    before = psutil.Process().num_fds()
    layers = [cycle() for _ in range(20)]
    gc.collect()
    assert not any(layer() is not None for layer in layers)
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("route", ["shm:cma", "ucx:cma", "tcp:tcp", "ucx:tcp"])
def test_closing_one_region_leaves_another_of_the_same_memory(route):
    source, target = pattern(4096).copy(), np.zeros(4096, np.uint8)
    with Endpoint(route) as endpoint:
        first = endpoint.register(source)
        second, into = endpoint.register(first.memory), endpoint.register(target)
        to_first, to_second = (endpoint.connect(r.descriptor, into) for r in (first, second))
        first.close()
        with pytest.raises(TransferError):
            to_first.read(Spans(0, 0, 4096)).wait()
        to_second.read(Spans(0, 0, 4096)).wait()
        with pytest.raises(UsageError, match="has not been closed"):
            endpoint.connect(second.descriptor, first)
    assert np.array_equal(target, source)
