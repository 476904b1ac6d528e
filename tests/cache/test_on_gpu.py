"""The slab and a pool on the stand-in for CUDA: kernels copy, and follow the engine's streams."""

import asyncio

import numpy as np

from kvfabric import KVAgent
from kvfabric.cache.copier import SlabCopier, tables_for
from kvfabric.cache.form import form_of_ranks
from kvfabric.cache.slab import Slab
from kvfabric.control.messages import Part
from kvfabric.transports.fences import fence_now
from tests.handoff.test_on_gpu import BLOCK_BYTES, BLOCKS, gpu_layer
from tests.transports.gpu import emulated


async def test_blocks_go_down_and_come_back_after_the_writes_that_were_queued():
    layers, stream = [gpu_layer() for _ in range(2)], emulated.Stream()
    for number, layer in enumerate(layers):
        layer.shape, layer.strides = (BLOCKS, 16, BLOCK_BYTES // 16), (BLOCK_BYTES, 256, 1)
        stream.fill(layer, number + 1)
    stream.synchronize()
    async with KVAgent(layers, block_axis=0, token_axis=1) as agent:
        form = form_of_ranks("test", agent, chunk_tokens=16)
        slab = Slab(4, form.chunk_bytes)
        copier, slots = SlabCopier(agent, form, slab.memory), await slab.take(2)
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
