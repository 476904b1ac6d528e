"""How each UCX lane is configured. The user's own UCX_* variables win over ours."""

import ipaddress
import os
import socket

import psutil

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable
from kvfabric.transports.ucx_library import Library

# The names, aliases included, by which UCX_TLS can allow or forbid each lane's own transport.
_NAMES = {
    "cma": {"cma", "sm", "shm"},
    "tcp": {"tcp"},
}
_ONE_SIDED = {"PROTO_EMULATION_ENABLE": "n", "RCACHE_ENABLE": "n"}
_SAME_HOST = {**_ONE_SIDED, "POSIX_ERROR_HANDLING": "y"}


def settings_for(lane: str, host: str, library: Library) -> dict[str, str]:
    _check_allowed(lane)
    if lane == "cma":
        # Without the second, UCX finds cma unfit for peer error handling, and drops it.
        ours = {**_SAME_HOST, "CMA_MEMORY_INVALIDATE": "y"}
        transports = "posix,cma"
    else:
        ours = {
            "NET_DEVICES": interface_of(host),
            "TCP_AF_PRIO": "inet6" if ":" in host else "inet",
            # One reply (see native/ucx_server.c) and UCX's headers, in one vectored send.
            "TCP_TX_SEG_SIZE": "516K",
            "TCP_RX_SEG_SIZE": "516K",
            "TCP_MAX_IOV": "136",
            "TCP_TX_BUFS_GROW": "2",
            "TCP_RX_BUFS_GROW": "2",
            "TCP_CONN_NB": "y",  # a blocking connect would ignore our deadline
        }
        transports = "tcp"
    kept = {name: value for name, value in ours.items() if f"UCX_{name}" not in os.environ}
    return {"TLS": transports, **kept}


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
