"""The RDMA NICs of this host, and which are nearest a GPU, from sysfs."""

import os
from pathlib import Path
from typing import NamedTuple

SYSFS = Path("/sys")


class Port(NamedTuple):
    name: str
    """As UCX_NET_DEVICES has it: mlx5_0:1."""
    active: bool
    place: Path


def rdma_ports() -> list[Port]:
    return [
        Port(
            f"{port.parent.parent.name}:{port.name}",
            "ACTIVE" in _read(port / "state"),
            (port.parent.parent / "device").resolve(),
        )
        for port in sorted(SYSFS.glob("class/infiniband/*/ports/*"))
    ]


def nearest(ports: list[Port], pci_address: str) -> list[Port]:
    """Those under the closest PCIe switch, or else on the same NUMA node, or else all."""
    gpu = (SYSFS / "bus/pci/devices" / pci_address).resolve()

    def closeness(port: Port) -> tuple[int, bool]:
        shared = Path(os.path.commonpath([gpu, port.place]))
        return len(shared.parts), _read(port.place / "numa_node") == _read(gpu / "numa_node")

    best = max(map(closeness, ports))
    return [port for port in ports if closeness(port) == best]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
