"""What needs a real GPU, beyond the conformance suite. scripts/test-gpu runs this."""

import asyncio

import numpy as np
import pytest

from kvfabric.transports import Endpoint, LaneUnavailable, Spans, allocate
from kvfabric.transports.gpu import nvlink
from kvfabric.transports.gpu.device import device
from kvfabric.transports.gpu.driver import has_gpu
from kvfabric.transports.gpu.numa import fault_in_near
from kvfabric.transports.gpu.pinning import SEGMENT_BYTES
from kvfabric.transports.memory import memory_of
from kvfabric.transports.shared_memory import map_file, sparse_file
from tests.cache.engines import Engine, FarEngine, Service, prompt_of
from tests.e2e.processes import Up
from tests.support import until
from tests.transports.peer import Peer
from tests.transports.test_endpoint import in_child

pytestmark = pytest.mark.skipif(not has_gpu(), reason="this host has no GPU")


def test_vmm_memory_is_mapped():
    with Peer("cuda", 64 << 20, device="cuda-vmm") as peer:
        output = in_child(
            """
import cupy
pool = cupy.empty(64 << 20, np.uint8)
with Endpoint("cuda") as endpoint:
    connection = endpoint.connect(bytes.fromhex(sys.argv[1]), endpoint.register(pool))
    connection.read(Spans(0, 0, pool.size)).wait()
print(connection.lane, np.array_equal(pool.get(), pattern(pool.size)))
""",
            peer.descriptor.hex(),
        )
    assert "cuda-ipc True" in output


@pytest.mark.parametrize("transport", ["cuda", "ucx:cuda-ipc", "tcp:tcp"])
@pytest.mark.parametrize("ordering", ["event", "current stream"])
def test_a_read_into_torchs_layers_comes_after_the_step_that_wrote_them(transport, ordering):
    import torch

    layers = [torch.empty(1 << 20, dtype=torch.uint8, device="cuda") for _ in range(8)]
    with Peer(transport, 8 << 20, device="cuda") as peer, Endpoint(transport) as endpoint:
        connection = endpoint.connect(peer.descriptor, endpoint.register(layers))
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            for layer in layers:
                layer.zero_()
            after = stream.record_event() if ordering == "event" else None
            read = connection.read(Spans(0, 0, 8 << 20), after=after)
        read.wait()
        torch.cuda.synchronize()
    assert np.array_equal(torch.cat(layers).cpu().numpy(), peer.contents)


def test_a_process_that_uses_the_gpu_reads_it_into_host_memory_with_no_ring():
    import torch

    torch.zeros(1, device="cuda")
    with Peer("cuda,shm", 8 << 20, device="cuda") as peer, Endpoint("cuda,shm") as endpoint:
        for target in (allocate(8 << 20), torch.empty(8 << 20, dtype=torch.uint8).pin_memory()):
            connection = endpoint.connect(peer.descriptor, endpoint.register(target))
            connection.read(Spans(0, 0, 8 << 20)).wait()
            assert (connection.lane, connection.fallbacks) == ("cuda-ipc", [])
            assert np.array_equal(np.asarray(target), peer.contents)


def test_the_kernel_crosses_the_borders_of_a_slab_that_is_pinned_in_pieces():
    import torch

    size = 2 * SEGMENT_BYTES + (2 << 20)
    slab = map_file(*sparse_file(size), writable=True, lazily=True)
    source = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    target = torch.zeros_like(source)
    torch.cuda.synchronize()
    fault_in_near(slab, source.device.index)
    with Endpoint("cuda") as endpoint:
        down = endpoint._connect_within(memory_of(source), memory_of(slab))
        up = endpoint._connect_within(memory_of(slab), memory_of(target))
        down.read(Spans(0, 48, size - 48)).wait()
        up.read(Spans(48, 0, size - 48)).wait()
    assert torch.equal(target[:-48], source[:-48])
    assert np.array_equal(slab[48:], source[:-48].cpu().numpy())


def test_nvml_knows_the_gpu_by_cudas_name_and_takes_our_question_about_its_fabric():
    with nvlink._session():
        handle = nvlink._handle(device(0).name)
        try:
            assert nvlink._domain_of(handle).startswith("cluster ")
        except LaneUnavailable as error:  # Error 3 is that of a GPU with no fabric at all.
            assert str(error).endswith(("spans hosts", "InfoV gave error 3"))


@pytest.mark.parametrize(("transport", "lane"), [("auto", "cuda-ipc"), ("tcp", "tcp")])
def test_a_handoff_between_gpu_pools_gives_the_models_own_tokens(tiny_model, transport, lane):
    from tests.models import random_prompt, reference_tokens

    prompt = random_prompt(100, 0)
    options = ["--device", "cuda", "--dtype", "float32", "--transport", transport]
    with Up(tiny_model, *options) as cluster:
        tokens, receipt, _ = cluster.complete(prompt)
    assert tokens == reference_tokens(tiny_model, prompt, 8)
    assert (receipt["lane"], receipt["transferred_tokens"], receipt["fallbacks"]) == (lane, 99, [])


async def test_gpu_pools_share_their_hosts_cache_and_follow_it_through_its_death():
    prompt, on_gpu = prompt_of(32), {"device": "cuda", "words": 512}
    with Service("--host-cache=256MiB") as service:
        attached = on_gpu | {"cache_service": service.name}
        async with (
            Engine("a", **attached) as a,
            Engine("b", **attached) as b,
            FarEngine("spanning", transport="tcp", **attached) as spanning,
            Engine("another host", transport="tcp", host_cache=0, **on_gpu) as borrower,
        ):
            for life in range(2):
                await a.save(prompt)
                assert await b.load(prompt) == await spanning.load(prompt) == {"host": 32}
                assert await borrower.load(prompt, a) == {"peer": 32}
                await spanning.save(other := prompt_of(32, 1))
                assert await a.load(other) == {"host": 32}
                if life == 0:
                    service.kill()
                    await until(lambda: not any(each.rank._copier for each in (a, b)))
                    assert await b.load(prompt) == {}
                    await asyncio.to_thread(service.start)
                    await until(lambda: all(each.cache.tiers for each in (a, b, spanning)))
