"""Checks what RDMA needs of the host, and what it needs to reach a GPU directly."""

import os
import re
from pathlib import Path

import msgspec

from kvfabric.transports.lanes import nics
from kvfabric.transports.lanes.ucx_settings import memlock_advice

ROOT = Path("/")
_PEER_MEMORY = (
    "sys/module/nvidia_peermem/version",
    "sys/module/nv_peer_mem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
)
_FIRST_KERNEL_WITH_DMA_BUF = (5, 12)


class Check(msgspec.Struct):
    """Says whether one need is met. If not, `detail` also says how to meet it."""

    name: str
    passes: bool
    detail: str


def check_host() -> list[Check]:
    """Return the checks that apply here. A host without an RDMA NIC has none."""
    ports = nics.rdma_ports()
    if not ports:
        return []
    advice = memlock_advice()
    memlock = Check("memlock", advice is None, advice or "the limit covers any pool")
    checks = [_check_ports(ports), _check_devices(), memlock]
    gpus = nics.gpu_addresses()
    active = [port for port in ports if port.active]
    if gpus:
        checks.append(_check_gpu_memory())
    return checks + [_check_place(gpu, nics.fastest(active)) for gpu in gpus if active]


def _check_ports(ports: list[nics.Port]) -> Check:
    states = (f"{p.name} " + (f"{p.gbit_per_s:g} Gbit/s" if p.active else "down") for p in ports)
    return Check("ports", any(port.active for port in ports), ", ".join(states))


def _check_devices() -> Check:
    files = (ROOT / "dev/infiniband").glob("uverbs*")
    if any(os.access(file, os.R_OK | os.W_OK) for file in files):
        return Check("devices", True, "/dev/infiniband can be opened")
    advice = "Give a container those devices, or a pod the cluster's RDMA resource"
    return Check("devices", False, f"no /dev/infiniband/uverbs* can be opened. {advice}")


def _check_gpu_memory() -> Check:
    if any((ROOT / path).exists() for path in _PEER_MEMORY):
        return Check("GPU memory", True, "through peermem")
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    driver = ROOT / "proc/driver/nvidia/version"
    is_open = driver.exists() and "Open Kernel Module" in driver.read_text(errors="replace")
    if is_open and kernel >= _FIRST_KERNEL_WITH_DMA_BUF:
        return Check("GPU memory", True, "through dma-buf")
    return Check(
        "GPU memory",
        False,
        "a NIC cannot reach it, so reads are staged. Run `modprobe nvidia-peermem`, or use "
        "NVIDIA's open kernel module on Linux 5.12 or later, which has dma-buf",
    )


def _check_place(gpu: str, ports: list[nics.Port]) -> Check:
    nearest = nics.nearest(ports, gpu)
    distance = nics.distance(nearest[0], gpu)
    detail = f"it and {', '.join(port.name for port in nearest)} are {distance}"
    if distance is not nics.Distance.SWITCH:
        detail += ". Its reads go through the CPU, which is slower"
    return Check(f"GPU {gpu}", distance is nics.Distance.SWITCH, detail)
