"""One engine whose two ranks are on two hosts. It needs namespaces, so it runs by itself."""

import pytest

from tests.chaos.network import GATEWAY, Network
from tests.e2e.processes import Command
from tests.engines.vllm.servers import BIN, counting, greedy, vllm
from tests.models import random_prompt, reference_tokens
from tests.support import eventually, free_port


@pytest.mark.timeout(900)
def test_each_rank_is_read_at_its_own_address_and_both_use_the_tiers(model):
    secret = {"KVFABRIC_SECRET": "s" * 32}
    # Both hosts get the first one's address, as they do when Ray copies the variables.
    settings = {"host": GATEWAY, "transport": "tcp"}
    nodes = ["-tp=2", "--nnodes=2", f"--master-addr={GATEWAY}", f"--master-port={free_port()}"]
    tiers = {"host_cache": "64MiB"}
    first_env = secret | {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_HOST_IP": GATEWAY,
        "GLOO_SOCKET_IFNAME": "hub",
    }
    with Network() as network:
        host = network.host()
        second_env = secret | {"VLLM_HOST_IP": host.address, "GLOO_SOCKET_IFNAME": "eth0"}
        with (
            vllm(model, "kv_producer", *nodes, env=first_env, **settings, **tiers) as prefiller,
            Command(
                *prefiller.process.args[prefiller.process.args.index("serve") :],
                *("--headless", "--node-rank=1"),
                program=[*host.prefix, BIN / "vllm"],
                env=second_env,
            ),
            vllm(model, "kv_consumer", env=secret, **settings) as decoder,
        ):
            prefiller.wait_until_healthy(), decoder.wait_until_healthy()
            prompt = random_prompt(300, 0)
            params = {"do_remote_decode": True}
            body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": params}
            params = prefiller.http.post("/v1/completions", json=body).json()["kv_transfer_params"]
            with counting(decoder.url, transferred=300, computed=0):
                tokens = greedy(decoder, prompt, kv_transfer_params=params)
            assert tokens == reference_tokens(model, prompt, 8)

            eventually(lambda: prefiller.http.post("/reset_prefix_cache").json()["success"])
            greedy(prefiller, random_prompt(2000, 1), 1)  # This overwrites the blocks.
            with counting(prefiller.url, transferred=256, computed=44):
                assert greedy(prefiller, prompt) == tokens
