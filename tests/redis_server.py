"""A real Redis or Valkey on loopback, alone or as a cluster."""

import contextlib
import shutil
import socket
import subprocess
import tempfile

import redis

from kvfabric.launch.children import kill, spawn
from tests.support import eventually, free_port


class RedisServer:
    def __init__(self, *settings):
        self._settings = settings
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "this needs redis-server, which scripts/test installs"
        settings = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = spawn([program, *settings, *self._settings], stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def command(self, *words):
        with redis.Redis("127.0.0.1", self.port, protocol=2) as client:
            return client.execute_command(*words)

    def kill(self):
        kill(self.process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class RedisCluster:
    """Three primaries that share the slots. `url` names the first. It needs Redis 7 or Valkey."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="redis-cluster-")
        self._bus_ports = bus_ports = [free_port() for _ in range(3)]
        self.nodes = [self._start_node(bus_port) for bus_port in bus_ports]
        self.url = self.nodes[0].url
        slots = [(0, 5460), (5461, 10922), (10923, 16383)]
        for epoch, (node, (first, last)) in enumerate(zip(self.nodes, slots, strict=True), 1):
            node.command("CLUSTER", "SET-CONFIG-EPOCH", epoch)
            node.command("CLUSTER", "ADDSLOTSRANGE", first, last)
        for node in self.nodes[1:]:
            node.command("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, bus_ports[0])
        eventually(self._is_whole)

    def _start_node(self, bus_port):
        return RedisServer(
            *("--cluster-enabled", "yes"),
            *("--cluster-port", str(bus_port)),
            *("--cluster-config-file", f"{self._folder.name}/{bus_port}.conf"),
        )

    def fail_over(self, node):
        """Give a node a replica, kill the node, and have the replica take its slots."""
        self.nodes.append(replica := self._start_node(free_port()))
        for other, bus_port in zip(self.nodes[:-1], self._bus_ports, strict=True):
            replica.command("CLUSTER", "MEET", "127.0.0.1", other.port, bus_port)
        primary = node.command("CLUSTER", "MYID")
        eventually(lambda: b"cluster_state:ok" in replica.command("CLUSTER", "INFO"))
        replica.command("CLUSTER", "REPLICATE", primary)
        node.kill()
        replica.command("CLUSTER", "FAILOVER", "TAKEOVER")

    def _is_whole(self):
        return all(b"cluster_state:ok" in node.command("CLUSTER", "INFO") for node in self.nodes)

    def start(self):
        for node in self.nodes:
            if node.process.poll() is not None:
                node.start()
        eventually(self._is_whole)

    def kill(self):
        for node in self.nodes:
            node.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()
