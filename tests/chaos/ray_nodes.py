"""A real Ray cluster. Its head is this namespace, and its other nodes are hosts on the bridge."""

import contextlib
import secrets
import sys
import tempfile
from pathlib import Path

import psutil

from tests.cache.entries import SECRET
from tests.chaos.network import GATEWAY
from tests.e2e.processes import Command
from tests.support import eventually

RAY = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
SMALL = ["--num-cpus=3", "--object-store-memory=100000000"]
HEAD = f"{GATEWAY}:6379"
ON_RAY = ["--launcher=ray", "--prefill-resources=fast=1", "--decode-resources=roomy=1"]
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


@contextlib.contextmanager
def head_node():
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as folder:  # a short path, for Ray's sockets
        flags = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={folder}"]
        with RayNode(GATEWAY, "roomy", *flags) as node:
            yield node


def node_for_prefill(host):
    return RayNode(host.address, "fast", f"--address={HEAD}", prefix=host.prefix)
