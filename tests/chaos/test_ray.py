"""A real Ray cluster. Its head is this namespace, and its other node a host on the bridge."""

import contextlib
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.cache.entries import SECRET
from tests.chaos.network import GATEWAY
from tests.cluster.processes import Command, Up
from tests.cluster.test_lifecycle import is_gone
from tests.models import random_prompt, reference_tokens
from tests.support import eventually, kvfabric

RAY = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
SMALL = ["--num-cpus=3", "--object-store-memory=100000000"]
HEAD = f"{GATEWAY}:6379"
ENV = {
    "KVFABRIC_SECRET": SECRET,
    "RAY_ADDRESS": HEAD,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
}


class RayNode(Command):
    def __init__(self, address, resource, *flags, prefix=()):
        flags = [*SMALL, f"--node-ip-address={address}", f'--resources={{"{resource}": 9}}', *flags]
        super().__init__(*flags, program=[*prefix, *RAY], env=ENV)
        eventually(lambda: "Ray runtime started" in self.output() or self.process.poll(), 120)
        assert not self.process.poll(), self.output()

    def family(self):
        return [] if self.process.poll() else psutil.Process(self.process.pid).children(True)

    def lose(self):
        for process in [self.process, *self.family()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def __exit__(self, *_):
        self.lose()
        super().__exit__()


@pytest.mark.timeout(600)
def test_pools_on_two_nodes_scale_and_outlive_the_loss_of_one(network, tiny_model, request):
    def ask(seed):
        tokens, receipt, _ = cluster.complete(prompt := random_prompt(100, seed))
        assert tokens == reference_tokens(tiny_model, prompt, 8)
        return receipt

    def node_for_prefill():
        host = network.host()
        return host, RayNode(host.address, "fast", f"--address={HEAD}", prefix=host.prefix)

    folder = tempfile.mkdtemp()  # a short path, for Ray's sockets
    request.addfinalizer(lambda: shutil.rmtree(folder))
    head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={folder}"]
    placement = ["--prefill-resources=fast=1", "--decode-resources=roomy=1", "--transport=ucx:tcp"]
    with contextlib.ExitStack() as running:
        first = running.enter_context(RayNode(GATEWAY, "roomy", *head))
        host, second = node_for_prefill()
        running.enter_context(second)
        cluster = running.enter_context(Up(tiny_model, "--launcher=ray", *placement, env=ENV))
        nodes = {name: w["address"].partition(":")[0] for name, w in cluster.workers().items()}
        assert nodes == {"prefill-0": host.address, "decode-0": GATEWAY}
        assert (ask(0)["lane"], ask(1)["transferred_tokens"]) == ("tcp", 99)

        assert kvfabric("scale", "--url", cluster.url, "--decode", 2).returncode == 0
        assert set(cluster.workers()) == {"prefill-0", "decode-0", "decode-1"}
        assert kvfabric("scale", "--url", cluster.url, "--decode", 1).returncode == 0

        second.lose()
        assert ask(2)["recomputed_tokens"] == 100
        cluster.wait_for("decode-0")
        host, third = node_for_prefill()
        running.enter_context(third)
        cluster.wait_for("prefill-0", "decode-0")
        assert cluster.workers()["prefill-0"]["address"].startswith(host.address)
        assert ask(3)["transferred_tokens"] == 99

        ours = [p for p in first.family() + third.family() if "kvfabric" in p.cmdline()]
        assert len(ours) == 3 and SECRET not in cluster.output()
        cluster.process.kill()
        eventually(lambda: all(map(is_gone, ours)), 60)
