"""Hosts as network namespaces on a bridge, all within the one that scripts/isolated made."""

import ctypes
import itertools
import mmap
import os
import socket
import struct
import subprocess

GATEWAY, GATEWAY_6 = "10.77.0.1", "fd77::1"
_NEW_MOUNTS = 0x20000
_numbers = itertools.count()


def run(command):
    subprocess.run(command.split(), check=True)


def enter(namespace):
    """As `ip netns exec` does. UCX looks for devices in /sys."""
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{namespace}") as file:
        assert libc.setns(file.fileno(), 0) == libc.unshare(_NEW_MOUNTS) == 0
    run("mount --make-rslave /")
    run("mount -t sysfs none /sys")


class Host:
    def __init__(self, number):
        self.name = name = f"kv{next(_numbers)}"
        self.address, self.address_6 = f"10.77.0.{number}", f"fd77::{number}"
        self.prefix = ["ip", "netns", "exec", name]
        run(f"ip netns add {name}")
        run(f"ip link add {name} up master hub type veth peer name eth0 netns {name}")
        self.ip("link set lo up")
        self.ip(f"address add {self.address}/24 dev eth0")
        self.ip(f"address add {self.address_6}/64 dev eth0 nodad")
        self.ip("link set eth0 up")

    def ip(self, command):
        run(f"ip -n {self.name} {command}")

    def cut(self, other=None):
        """From one host or from all. Packets vanish, and neither side is told."""
        if other:
            self.ip(f"neighbour replace {other.address} lladdr 02:00:00:00:00:01 dev eth0")
        else:
            run(f"ip link set {self.name} nomaster")

    def mend(self, other=None):
        if other:
            self.ip(f"neighbour delete {other.address} dev eth0")
        else:
            run(f"ip link set {self.name} master hub")

    def throttle(self, bits_per_s):
        """What reaches it."""
        burst = max(int(bits_per_s / 8 / 1000), 16_000)
        shape = f"tbf rate {int(bits_per_s)}bit burst {burst} latency 100ms"
        run(f"tc qdisc replace dev {self.name} root {shape}")


class Network:
    def __init__(self):
        assert "ISOLATED_NETWORK" in os.environ, "run this under scripts/isolated"
        self._hosts = []
        run("ip link add hub up address 02:00:00:00:00:77 type bridge")
        run(f"ip address add {GATEWAY}/24 dev hub")
        run(f"ip address add {GATEWAY_6}/64 dev hub nodad")

    def host(self):
        self._hosts.append(Host(10 + len(self._hosts)))
        return self._hosts[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self._hosts:
            run(f"ip link delete {host.name}")
            run(f"ip netns delete {host.name}")
        run("ip link delete hub")


class Capture:
    """Every packet to or from a host. The kernel writes them into a ring that nothing empties."""

    _SOL_PACKET, _RX_RING, _STATISTICS, _VERSION, _V3, _ALL_PROTOCOLS = 263, 5, 6, 10, 2, 3
    _BLOCK, _BLOCKS, _BLOCK_LENGTH_AT = 1 << 20, 16, 20

    def __init__(self, host):
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._socket.setsockopt(self._SOL_PACKET, self._VERSION, self._V3)
        ring = struct.pack("7I", *(self._BLOCK, self._BLOCKS) * 2, 60_000, 0, 0)
        self._socket.setsockopt(self._SOL_PACKET, self._RX_RING, ring)
        self._socket.bind((host.name, self._ALL_PROTOCOLS))

    def stop(self):
        """Returns the packets end to end."""
        with self._socket, mmap.mmap(self._socket.fileno(), self._BLOCK * self._BLOCKS) as ring:
            counts = self._socket.getsockopt(self._SOL_PACKET, self._STATISTICS, 12)
            assert struct.unpack("3I", counts)[1] == 0, "packets were missed"
            return b"".join(
                ring[
                    start : start + struct.unpack_from("I", ring, start + self._BLOCK_LENGTH_AT)[0]
                ]
                for start in range(0, len(ring), self._BLOCK)
            )
