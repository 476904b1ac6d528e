"""Configures each UCX lane. The user's own UCX_* variables win over these settings."""

import ipaddress
import os
import resource
import socket
from collections.abc import Callable

import psutil

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable, UsageError
from kvfabric.base.net import check_free_ports, data_ports, is_loopback
from kvfabric.base.sizes import GIB, format_size
from kvfabric.transports.gpu.device import device
from kvfabric.transports.lanes import nics
from kvfabric.transports.lanes.ucx_library import WITH_CMA, Library
from kvfabric.transports.native_link import reader_threads

MAX_RAILS = 8

# UCX_TLS can allow or forbid each lane's transport by any of these names.
_NAMES = {
    "cuda-ipc": {"cuda_ipc", "cuda"},
    "rdma": {"ib", "rc", "rc_v", "rc_verbs", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5", "srd"},
    "cma": {"cma", "sm", "shm"},
    "tcp": {"tcp"},
}
# With emulation off, a get that the hardware cannot do fails, instead of quietly crawling.
# UCX 1.19 and 1.20 ignore that setting, so `ucx.py` also asks what each endpoint has got.
_ONE_SIDED = {"PROTO_EMULATION_ENABLE": "n", "RCACHE_ENABLE": "n"}
_SAME_HOST = {**_ONE_SIDED, "POSIX_ERROR_HANDLING": "y"}


def settings_for(
    lane: str, host: str, gpu: int | None, load: Callable[[], Library]
) -> dict[str, str]:
    """Return the UCX settings for a lane, or raise LaneUnavailable with the reason it cannot work.

    `load` loads UCX, and is called only if the lane applies to this host.
    """
    _check_allowed(lane)
    if lane == "rdma":
        ours = _rdma(host, gpu, load)
    elif lane == "cuda-ipc":
        _check_cuda(load())
        # Left alone, UCX does gets over CUDA IPC only where it finds NVLink.
        ours = {**_SAME_HOST, "TLS": "posix,cuda_ipc,cuda_copy", "CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
    elif lane == "cma":
        library = load()
        if library.version < WITH_CMA:
            raise LaneNotApplicable(f"{library} cannot use cma and survive a peer; 1.22 can")
        # Without CMA_MEMORY_INVALIDATE, UCX finds cma unfit for peer error handling, and drops it.
        ours = {**_SAME_HOST, "TLS": "posix,cma", "CMA_MEMORY_INVALIDATE": "y"}
    else:
        load()
        ours = _tcp(host)
    # TLS is what selects the lane, so it is always ours. `_check_allowed` has honoured UCX_TLS.
    return {
        name: value
        for name, value in ours.items()
        if name == "TLS" or f"UCX_{name}" not in os.environ
    }


def settings_by_rail(
    lane: str, host: str, gpu: int | None, load: Callable[[], Library]
) -> tuple[dict[str, str], ...]:
    """Return `settings_for` each RDMA port by itself. Any other lane has one rail."""
    settings = settings_for(lane, host, gpu, load)
    if lane != "rdma":
        return (settings,)
    return tuple(settings | {"NET_DEVICES": port} for port in _rdma_ports(host, gpu))


def check_tcp_ports(host: str) -> None:
    """Each of UCX's workers listens on a port, and spins for ever if its range has none free."""
    try:
        check_free_ports(host, reader_threads() + 1)
    except UsageError as error:
        raise LaneUnavailable(str(error)) from None


def _tcp(host: str) -> dict[str, str]:
    check_tcp_ports(host)
    ports = data_ports()
    return {
        **({"TCP_PORT_RANGE": f"{ports[0]}-{ports[-1]}"} if ports else {}),
        "TLS": "tcp",
        "NET_DEVICES": interface_of(host),
        "TCP_BRIDGE_ENABLE": "y",  # Otherwise an address on a bridge would have no device.
        "TCP_AF_PRIO": "inet6" if ":" in host else "inet",
        # One reply (see native/ucx_server.c) and UCX's headers fit in one vectored send.
        "TCP_TX_SEG_SIZE": "516K",
        "TCP_RX_SEG_SIZE": "516K",
        "TCP_MAX_IOV": "136",
        "TCP_TX_BUFS_GROW": "1",
        "TCP_RX_BUFS_GROW": "1",
        # Each link's workers take buffers. By default UCX asks for huge pages within malloc's heap.
        # That advice outlives the buffers, so the heap would fill up as links come and go.
        "ALLOC_PRIO": "mmap",
        "TCP_CONN_NB": "y",  # A blocking connect would ignore our deadline.
    }


def _rdma(host: str, gpu: int | None, load: Callable[[], Library]) -> dict[str, str]:
    ports = _rdma_ports(host, gpu)
    library = load()
    if not library.has_module("ib"):
        raise LaneUnavailable(
            f"{library} was built without verbs. Run `kvfabric install-ucx`, and start again"
        )
    if gpu is not None:
        _check_cuda(library)
    return {
        **_ONE_SIDED,
        "TLS": "ib" if gpu is None else "ib,cuda_copy",
        "NET_DEVICES": ",".join(ports),
        # UCX counts a registration into the cost of each get, though ours are registered already.
        # It would then copy through its own buffers, and take a place in the queue for each 8 KiB.
        "ZCOPY_THRESH": "0",
        # native/ucx_gets.c keeps within these.
        "RC_TX_QUEUE_LEN": "1024",
        "RC_TX_CQ_LEN": "4096",
    }


def _rdma_ports(host: str, gpu: int | None) -> list[str]:
    ports = nics.rdma_ports()
    if not ports:
        raise LaneNotApplicable("this host has no RDMA NIC")
    names = ", ".join(port.name for port in ports)
    active = [port for port in ports if port.active]
    if not active:
        raise LaneUnavailable(f"no RDMA port is active. Check the link of {names}")
    given = os.environ.get("UCX_NET_DEVICES", "all")
    if given != "all":
        chosen = [port.name for port in active if _is_named(port.name, given)]
        if chosen:
            return chosen[:MAX_RAILS]
        raise LaneUnavailable(f"UCX_NET_DEVICES={given} names no active RDMA port of {names}")
    if is_loopback(host):
        raise LaneNotApplicable("RDMA would listen beyond loopback. Give --host an outer address")
    active = nics.fastest(active)
    if gpu is not None:
        active = nics.nearest(active, device(gpu).pci_address())
    return [port.name for port in active[:MAX_RAILS]]


def _is_named(port: str, devices: str) -> bool:
    """Tell whether UCX_NET_DEVICES allows the port. A list that starts with ^ excludes."""
    nic = port.partition(":")[0]
    listed = devices.removeprefix("^").split(",")
    is_listed = port in listed or nic in listed
    return not is_listed if devices.startswith("^") else is_listed


def _check_cuda(library: Library) -> None:
    if not library.has_module("cuda"):
        raise LaneUnavailable(f"{library} was built without CUDA. Run `kvfabric install-ucx`")


def memlock_advice() -> str | None:
    """Return advice if the limit on pinned memory is likely too low for a pool, or else None."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or limit >= 64 * GIB:
        return None
    return (
        f"RDMA pins whole pools, and the memlock limit is {format_size(limit)}. Raise it with "
        "`ulimit -l unlimited`, or Docker's `--ulimit memlock=-1`"
    )


def _check_allowed(lane: str) -> None:
    """Raise if the user's UCX_TLS rules the lane out. A list that starts with ^ excludes."""
    given = os.environ.get("UCX_TLS", "all")
    named = {name.strip("\\ ") for name in given.removeprefix("^").split(",")}
    if "all" in named:
        return
    is_listed = bool(named & _NAMES[lane])
    is_allowed = not is_listed if given.startswith("^") else is_listed
    if not is_allowed:
        raise LaneNotApplicable(f"UCX_TLS={given} leaves it out")


def interface_of(host: str) -> str:
    """Return the name of the network interface that has this IP address."""
    wanted = ipaddress.ip_address(host.partition("%")[0])
    if wanted.is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        for entry in addresses:
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and ipaddress.ip_address(entry.address.partition("%")[0]) == wanted:
                return name
    raise LaneUnavailable(f"no network interface has the address {host}")
