"""How each UCX lane is configured. The user's own UCX_* variables win over ours."""

import ipaddress
import os
import resource
import socket
from collections.abc import Callable

import psutil

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable
from kvfabric.base.net import is_loopback
from kvfabric.base.sizes import GIB, format_size
from kvfabric.transports.gpu.device import device
from kvfabric.transports.lanes import nics
from kvfabric.transports.lanes.ucx_library import Library

MAX_RAILS = 4

# The names, aliases included, by which UCX_TLS can allow or forbid each lane's own transport.
_NAMES = {
    "cuda-ipc": {"cuda_ipc", "cuda"},
    "rdma": {"ib", "rc", "rc_v", "rc_verbs", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5", "srd"},
    "cma": {"cma", "sm", "shm"},
    "tcp": {"tcp"},
}
# With emulation off, a get that the hardware cannot do fails, instead of quietly crawling.
_ONE_SIDED = {"PROTO_EMULATION_ENABLE": "n", "RCACHE_ENABLE": "n"}
_SAME_HOST = {**_ONE_SIDED, "POSIX_ERROR_HANDLING": "y"}


def settings_for(
    lane: str, host: str, gpu: int | None, load: Callable[[], Library]
) -> dict[str, str]:
    """UCX is only loaded if the lane applies."""
    _check_allowed(lane)
    if lane == "rdma":
        ours = _rdma(host, gpu, load)
    elif lane == "cuda-ipc":
        _check_cuda(load())
        # Left alone, UCX does gets over CUDA IPC only where it finds NVLink.
        ours = {**_SAME_HOST, "TLS": "posix,cuda_ipc,cuda_copy", "CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
    elif lane == "cma":
        if (library := load()).version < (1, 22):
            raise LaneNotApplicable(f"{library} cannot use cma and survive a peer; 1.22 can")
        # Without the last, UCX finds cma unfit for peer error handling, and drops it.
        ours = {**_SAME_HOST, "TLS": "posix,cma", "CMA_MEMORY_INVALIDATE": "y"}
    else:
        load()
        ours = _tcp(host)
    return {n: value for n, value in ours.items() if n == "TLS" or f"UCX_{n}" not in os.environ}


def _tcp(host: str) -> dict[str, str]:
    return {
        "TLS": "tcp",
        "NET_DEVICES": interface_of(host),
        "TCP_BRIDGE_ENABLE": "y",  # or an address on a bridge would have no device
        "TCP_AF_PRIO": "inet6" if ":" in host else "inet",
        # One reply (see native/ucx_server.c) and UCX's headers, in one vectored send.
        "TCP_TX_SEG_SIZE": "516K",
        "TCP_RX_SEG_SIZE": "516K",
        "TCP_MAX_IOV": "136",
        "TCP_TX_BUFS_GROW": "2",
        "TCP_RX_BUFS_GROW": "2",
        "TCP_CONN_NB": "y",  # a blocking connect would ignore our deadline
    }


def _rdma(host: str, gpu: int | None, load: Callable[[], Library]) -> dict[str, str]:
    ports = _rdma_ports(host, gpu)
    if not (library := load()).has_module("ib"):
        raise LaneUnavailable(
            f"this host has the RDMA port {ports[0]}, but {library} was built without verbs. "
            "Install your NIC vendor's UCX or conda-forge's `ucx`, and point "
            "KVFABRIC_UCX_LIBRARY at its folder"
        )
    if gpu is not None:
        _check_cuda(library)
    return {
        **_ONE_SIDED,
        "TLS": "ib" if gpu is None else "ib,cuda_copy",
        "NET_DEVICES": ",".join(ports),
        "MAX_RMA_RAILS": str(min(len(ports), MAX_RAILS)),
        # About a second to give up on a dead peer. The defaults take over half a minute.
        "RC_RETRY_COUNT": "3",
        "RC_TIMEOUT": "250ms",
    }


def _rdma_ports(host: str, gpu: int | None) -> list[str]:
    if not (ports := nics.rdma_ports()):
        raise LaneNotApplicable("this host has no RDMA NIC")
    names = ", ".join(port.name for port in ports)
    if not (active := [port for port in ports if port.active]):
        raise LaneUnavailable(f"no RDMA port is active. Check the link of {names}")
    if (given := os.environ.get("UCX_NET_DEVICES", "all")) != "all":
        if chosen := [port.name for port in active if _is_named(port.name, given)]:
            return chosen
        raise LaneUnavailable(f"UCX_NET_DEVICES={given} names no active RDMA port of {names}")
    if is_loopback(host):
        raise LaneNotApplicable("RDMA would listen beyond loopback. Give --host an outer address")
    if gpu is not None:
        active = nics.nearest(active, device(gpu).pci_address())
    return [port.name for port in active]


def _is_named(port: str, devices: str) -> bool:
    listed = {port, port.partition(":")[0]} & set(devices.removeprefix("^").split(","))
    return bool(listed) != devices.startswith("^")


def _check_cuda(library: Library) -> None:
    if not library.has_module("cuda"):
        raise LaneUnavailable(f"{library} was built without CUDA. Install one that has it")


def memlock_advice() -> str | None:
    """What to do if the limit on pinned memory is too low for a pool."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or limit >= 64 * GIB:
        return None
    return (
        f"RDMA pins whole pools, and the memlock limit is {format_size(limit)}. Raise it with "
        "`ulimit -l unlimited`, or Docker's `--ulimit memlock=-1`"
    )


def _check_allowed(lane: str) -> None:
    given = os.environ.get("UCX_TLS", "all")
    named = {name.strip("\\ ") for name in given.removeprefix("^").split(",")}
    if "all" not in named and bool(named & _NAMES[lane]) == given.startswith("^"):
        raise LaneNotApplicable(f"UCX_TLS={given} leaves it out")


def interface_of(host: str) -> str:
    wanted = ipaddress.ip_address(host.partition("%")[0])
    if wanted.is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        for entry in addresses:
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and ipaddress.ip_address(entry.address.partition("%")[0]) == wanted:
                return name
    raise LaneUnavailable(f"no network interface has the address {host}")
