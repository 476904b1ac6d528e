"""This module finds the host's RDMA NICs in sysfs, and tells which are nearest to a GPU."""

import os
from pathlib import Path
from typing import NamedTuple

SYSFS = Path("/sys")


class Port(NamedTuple):
    """This record describes one port of an RDMA NIC."""

    name: str
    """The name is spelled as in UCX_NET_DEVICES, for example `mlx5_0:1`."""
    active: bool
    place: Path
    """This is the NIC's folder in sysfs, whose path shows its place in the PCIe tree."""


def rdma_ports() -> list[Port]:
    """List every RDMA port of this host, active or not."""
    ports = []
    for folder in sorted(SYSFS.glob("class/infiniband/*/ports/*")):
        nic = folder.parent.parent
        is_active = "ACTIVE" in _read(folder / "state")
        ports.append(Port(f"{nic.name}:{folder.name}", is_active, (nic / "device").resolve()))
    return ports


def nearest(ports: list[Port], pci_address: str) -> list[Port]:
    """Return the ports under the GPU's closest PCIe switch, else on its NUMA node, else all."""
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
