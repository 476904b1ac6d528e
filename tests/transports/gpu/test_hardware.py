"""What needs a real GPU, beyond the conformance suite. scripts/test-gpu runs this."""

import pytest

from kvfabric.transports.gpu.driver import has_gpu
from tests.cluster.processes import Up
from tests.transports.peer import Peer
from tests.transports.test_endpoint import in_child

pytestmark = pytest.mark.skipif(not has_gpu(), reason="this host has no GPU")


def test_vmm_memory_is_mapped():
    with Peer("cuda", 64 << 20, device="cuda-vmm") as peer:
        # In a child, because other tests may have put the emulated GPU into this process.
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


@pytest.mark.parametrize(("transport", "lane"), [("auto", "cuda-ipc"), ("tcp", "tcp")])
def test_a_handoff_between_gpu_pools_gives_the_models_own_tokens(tiny_model, transport, lane):
    from tests.models import random_prompt, reference_tokens

    prompt = random_prompt(100, 0)
    options = ["--device", "cuda", "--dtype", "float32", "--transport", transport]
    with Up(tiny_model, *options) as cluster:
        tokens, receipt, _ = cluster.complete(prompt)
    assert tokens == reference_tokens(tiny_model, prompt, 8)
    assert (receipt["lane"], receipt["transferred_tokens"], receipt["fallbacks"]) == (lane, 99, [])
