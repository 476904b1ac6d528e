"""Finds the host's RDMA NICs in sysfs, and tells which are nearest to a GPU."""

import enum
import os
import re
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

SYSFS = Path("/sys")


class Port(NamedTuple):
    """Describes one port of an RDMA NIC."""

    name: str
    """The name is spelled as in UCX_NET_DEVICES, for example `mlx5_0:1`."""
    active: bool
    place: Path
    """The NIC's folder in sysfs, whose path shows its place in the PCIe tree."""
    gbit_per_s: float = 0.0


def rdma_ports() -> list[Port]:
    """List every RDMA port of this host, active or not."""
    ports = []
    for folder in sorted(SYSFS.glob("class/infiniband/*/ports/*")):
        nic = folder.parent.parent
        is_active = "ACTIVE" in _read(folder / "state")
        rate = re.match(r"\d+(\.\d+)?", _read(folder / "rate"))
        place = (nic / "device").resolve()
        ports.append(
            Port(f"{nic.name}:{folder.name}", is_active, place, float(rate[0] if rate else 0))
        )
    return ports


def fastest(ports: list[Port]) -> list[Port]:
    """Leave out the slower ports, which as a rule belong to another network."""
    best = max(port.gbit_per_s for port in ports)
    return [port for port in ports if port.gbit_per_s == best]


def gpu_addresses() -> list[str]:
    """List the PCI addresses of NVIDIA's GPUs."""
    return [
        folder.name
        for folder in sorted(SYSFS.glob("bus/pci/devices/*"))
        if _read(folder / "vendor").strip() == "0x10de"
        and _read(folder / "class").startswith("0x03")
    ]


class Distance(enum.StrEnum):
    """Says what a NIC and a GPU share. GPUDirect has its full speed only under one switch."""

    SWITCH = "under one PCIe switch"
    NUMA_NODE = "on one NUMA node"
    HOST = "on different NUMA nodes"


def _closeness(port: Port, pci_address: str) -> tuple[int, bool]:
    """Count the PCIe bridges that both lie under, and tell whether they share a NUMA node."""
    gpu = (SYSFS / "bus/pci/devices" / pci_address).resolve()
    shared = Path(os.path.commonpath([gpu, port.place])).parts
    depth = len(list(dropwhile(lambda part: not part.startswith("pci"), shared)))
    return depth, _read(port.place / "numa_node") == _read(gpu / "numa_node")


def distance(port: Port, pci_address: str) -> Distance:
    """Say how far the port is from the GPU."""
    depth, shares_node = _closeness(port, pci_address)
    if depth > 1:  # The first is the CPU's own.
        return Distance.SWITCH
    return Distance.NUMA_NODE if shares_node else Distance.HOST


def nearest(ports: list[Port], pci_address: str) -> list[Port]:
    """Return the ports under the GPU's closest PCIe switch, else on its NUMA node, else all."""
    best = max(_closeness(port, pci_address) for port in ports)
    return [port for port in ports if _closeness(port, pci_address) == best]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
