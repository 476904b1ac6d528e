"""The slab and a pool on the stand-in for CUDA: kernels copy, and follow the engine's streams."""

import asyncio
import contextlib
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from kvfabric import KVAgent
from kvfabric.cache import ranks
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.copier import SlabCopier, tables_for
from kvfabric.cache.format.chunks import form_of_ranks
from kvfabric.cache.options import Lanes
from kvfabric.cache.ranks import SlabClient, SlabServer
from kvfabric.cache.slab import SharedSlab, Slab
from kvfabric.control.ranks import Part
from kvfabric.transports.events import fence_now
from kvfabric.transports.gpu import numa, pinning
from tests.handoff.test_on_gpu import BLOCK_BYTES, BLOCKS, gpu_layer
from tests.transports.gpu import emulated
from tests.transports.gpu.conftest import probe  # noqa: F401

PIECE = 2 << 20


async def test_blocks_go_down_and_come_back_after_the_writes_that_were_queued():
    layers, stream = [gpu_layer() for _ in range(2)], emulated.Stream()
    for number, layer in enumerate(layers):
        layer.shape, layer.strides = (BLOCKS, 16, BLOCK_BYTES // 16), (BLOCK_BYTES, 256, 1)
        stream.fill(layer, number + 1)
    stream.synchronize()
    async with KVAgent(layers, block_axis=0, token_axis=1) as agent:
        form = form_of_ranks("test", agent, chunk_tokens=16)
        slab = Slab(4 * form.chunk_bytes)
        copier, slots = SlabCopier(agent, form, slab.memory), await slab.take(2, form.chunk_bytes)
        part, launches = Part(0, 32, [slot.offset for slot in slots]), emulated.probe().launches
        await copier.save(part, tables_for(part, [[2, 0]], form))
        assert emulated.probe().launches == launches + 1
        assert {bytes(slot.data) for slot in slots} == {b"\1" * BLOCK_BYTES + b"\2" * BLOCK_BYTES}

        with stream.held():
            stream.fill(layers[1], 9)
            after = fence_now(emulated.Event().record(stream), 0)
            load = asyncio.create_task(copier.load(part, tables_for(part, [[3, 1]], form), after))
            await asyncio.sleep(0.2)
            assert not load.done()
        stream.synchronize()
        await load
    assert np.array_equal(layers[1].get(), np.repeat([9, 2, 9, 2], BLOCK_BYTES))


@contextlib.asynccontextmanager
async def two_ranks():
    """Each has one head, on a GPU of its own, whose bytes are the rank's number plus one."""
    async with contextlib.AsyncExitStack() as stack:
        agents = []
        for rank in range(2):
            layer = emulated.Array(BLOCKS * BLOCK_BYTES, gpu=rank)
            layer.shape, layer.strides = (BLOCKS, 1, 16, 256), (BLOCK_BYTES, BLOCK_BYTES, 256, 1)
            layer.dtype, layer.data.mem = "uint8", SimpleNamespace(ptr=layer.data.ptr)
            layer[:] = rank + 1
            axes = {"block_axis": 0, "head_axis": 1, "token_axis": 2, "total_heads": 2}
            agent = KVAgent([layer], rank=rank, ranks=2, transport="cuda,shm", **axes)
            agents.append(await stack.enter_async_context(agent))
        leader = KVAgent.for_ranks([agent.handshake for agent in agents])
        form = form_of_ranks("test", await stack.enter_async_context(leader), chunk_tokens=16)
        slab = Slab(4 * PIECE)
        addresses = [SlabClient(agent).address for agent in agents]
        slab_server = SlabServer(form, addresses, Lanes())
        running = asyncio.create_task(slab_server.run())
        try:
            yield slab, slab_server, agents
        finally:
            running.cancel()
            await asyncio.wait([running])


async def test_ranks_place_their_stripes_and_then_pin_the_slab_before_any_request(
    probe,  # noqa: F811
    monkeypatch,
):
    here, first_touches, fault_in = threading.local(), {}, numa.give_pages

    def touch(stripe):
        if here.node == 1:  # If rank 0 did not wait, it would get to every stripe first.
            time.sleep(0.05)
        first_touches.setdefault(int(stripe[0]), here.node)
        fault_in(stripe)

    monkeypatch.setattr(pinning, "SEGMENT_BYTES", PIECE)
    monkeypatch.setattr(numa, "STRIPE_BYTES", PIECE)
    monkeypatch.setattr(numa, "node_of", lambda gpu: gpu)
    monkeypatch.setattr(numa, "move_to", lambda node: setattr(here, "node", node))
    monkeypatch.setattr(numa, "give_pages", touch)
    async with two_ranks() as (slab, slab_server, _):
        slab.memory[::PIECE] = range(4)
        probe.pins_made = probe.largest_pin = probe.pages_absent_at_pin = 0
        await slab_server.attach(SharedSlab(slab.file))
        assert first_touches == {0: 0, 1: 1, 2: 0, 3: 1}
        assert (probe.pins_made, probe.largest_pin, probe.pages_absent_at_pin) == (8, PIECE, 0)

        across = PIECE - 64
        await slab_server.copy_out([[2]], Part(0, 16, [across]))
        chunk = slab.memory[across : across + 2 * BLOCK_BYTES]
        assert np.array_equal(chunk, np.repeat([1, 2], BLOCK_BYTES))
        assert probe.pins_made == 8


async def test_a_slab_that_the_host_has_no_room_for_is_not_touched(monkeypatch, caplog):
    async with two_ranks() as (slab, slab_server, _):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=PIECE))
        await slab_server.attach(SharedSlab(slab.file))
        assert "Make the host tier smaller" in caplog.text
        assert os.fstat(slab.file).st_blocks == 0
        with pytest.raises(TierFailed, match="is available"):
            await slab_server.copy_out([[2]], Part(0, 16, [0]))


async def test_attaching_a_rank_that_has_gone_fails_and_does_not_hang(monkeypatch):
    monkeypatch.setattr(ranks, "DIAL_TIMEOUT_S", 0.2)
    async with two_ranks() as (slab, slab_server, agents):
        await agents[1].aclose()
        with pytest.raises(TimeoutError):
            await slab_server.attach(SharedSlab(slab.file))


async def test_ranks_unpin_a_slab_that_has_gone_and_copy_to_the_next(probe):  # noqa: F811
    async with two_ranks() as (first, slab_server, _):
        await slab_server.attach(SharedSlab(first.file))
        assert first.size in [len(pin.addresses) for pin in pinning._pins]
        await slab_server.attach(None)
        assert first.size not in [len(pin.addresses) for pin in pinning._pins]
        with pytest.raises(TierFailed, match="not attached"):
            await slab_server.copy_out([[2]], Part(0, 16, [0]))
        second = Slab(PIECE)
        await slab_server.attach(SharedSlab(second.file))
        await slab_server.copy_out([[2]], Part(0, 16, [0]))
        assert second.memory[: 2 * BLOCK_BYTES].all() and not first.memory.any()
