"""Faults host memory in on a GPU's NUMA node. Any thread may call it.

A page lies where the thread that first touches it asks. So threads of our own do the touching, and
neither the caller's memory policy nor its CPUs change.
"""

import contextlib
import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.sizes import MIB
from kvfabric.transports.gpu.device import device
from kvfabric.transports.lanes import nics
from kvfabric.transports.native_link import reader_threads
from kvfabric.transports.shared_memory import give_pages

STRIPE_BYTES = 64 * MIB
"""Processes that share memory take its stripes in turn. A long prompt's KV covers many stripes."""

# glibc wraps neither call, and libnuma is often missing.
_GET_AND_SET_MEMPOLICY = {"x86_64": (239, 238), "aarch64": (236, 237)}
_MPOL_DEFAULT, _MPOL_PREFERRED = 0, 1
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
_libc = ctypes.CDLL(None)


def fault_in_near(memory: NDArray[np.uint8], gpu: int, share: int = 0, shares: int = 1) -> None:
    """Give pages to one share of a mapped file's stripes. Pages that exist stay as they are."""
    with _threads_on(node_of(gpu)) as pool:
        list(pool.map(give_pages, _stripes(memory, share, shares)))


def fault_in_near_gpus(memory: NDArray[np.uint8]) -> None:
    """Give pages to a mapped file, on each node that has a GPU in turn. It needs no CUDA."""
    nodes = _nodes_with_gpus()
    with contextlib.ExitStack() as pools:
        results = []
        for share, node in enumerate(nodes):
            pool = pools.enter_context(_threads_on(node))
            results.append(pool.map(give_pages, _stripes(memory, share, len(nodes))))
        list(chain(*results))


def _threads_on(node: int | None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(reader_threads(), "kvfabric-fault", move_to, (node,))


def _stripes(memory: NDArray[np.uint8], share: int, shares: int) -> list[NDArray[np.uint8]]:
    starts = range(share * STRIPE_BYTES, len(memory), shares * STRIPE_BYTES)
    return [memory[start : start + STRIPE_BYTES] for start in starts]


def node_of(gpu: int) -> int | None:
    """Return the GPU's NUMA node, or None if the host does not tell, as many VMs do not."""
    return _node_at(nics.SYSFS / "bus/pci/devices" / device(gpu).pci_address())


def _nodes_with_gpus() -> list[int | None]:
    nodes = set()
    for folder in (nics.SYSFS / "bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((folder / name).read_text() for name in ("vendor", "class"))
            if vendor.strip() == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER):
                nodes.add(_node_at(folder))
    return list(nodes) or [None]


def _node_at(pci_device: Path) -> int | None:
    try:
        node = int((pci_device / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def move_to(node: int | None) -> None:
    """Have this thread take its pages from that node, as long as the node has any.

    Either step is enough by itself. A container may forbid the policy, or lack the node's CPUs.
    """
    if node is None:
        return
    _prefer(node)
    with contextlib.suppress(OSError):
        cpus = (nics.SYSFS / f"devices/system/node/node{node}").glob("cpu[0-9]*")
        os.sched_setaffinity(0, {int(cpu.name[3:]) for cpu in cpus} & os.sched_getaffinity(0))


def _prefer(node: int) -> None:
    """Set this thread's memory policy, unless it has inherited one, as from numactl."""
    if platform.machine() not in _GET_AND_SET_MEMPOLICY:
        return
    get_policy, set_policy = map(ctypes.c_long, _GET_AND_SET_MEMPOLICY[platform.machine()])
    mode, zero = ctypes.c_int(_MPOL_DEFAULT), ctypes.c_long(0)
    _libc.syscall(get_policy, ctypes.byref(mode), None, zero, None, zero)
    if mode.value == _MPOL_DEFAULT:
        mask = (1 << node).to_bytes(8 * (node // 64 + 1), "little")
        _libc.syscall(set_policy, _MPOL_PREFERRED, mask, ctypes.c_long(8 * len(mask) + 1))
