"""Addresses and listening sockets."""

import contextlib
import errno
import ipaddress
import os
import re
import resource
import socket
from collections.abc import Iterable
from pathlib import Path

from kvfabric.base.errors import UsageError

LOOPBACK = "127.0.0.1"


def resolve(host: str) -> str:
    """Return a host's IP address, preferring IPv4, or raise UsageError."""
    return resolve_all(host)[0]


def resolve_all(host: str) -> list[str]:
    """Return a name's IPv4 addresses, or else its IPv6 ones, or raise UsageError."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot resolve the host {host!r}: {error}") from None
    addresses = [str(address[0]) for *_, address in found]
    ipv4 = [address for address in addresses if _family(address) == socket.AF_INET]
    return ipv4 or addresses


def reachable_address(host: str) -> str:
    """Return a host's IP address, refusing one such as 0.0.0.0 that a peer cannot connect to."""
    address = resolve(host)
    if ipaddress.ip_address(address).is_unspecified:
        raise UsageError(f"peers cannot connect to {host}. Give this machine's own address.")
    return address


def address_towards(host: str) -> str:
    """Return this machine's address on the route to `host`. Nothing is sent to find it."""
    address = resolve(host)
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))
        except OSError as error:
            raise UsageError(f"this machine has no route to {host}: {error}") from None
        return str(probe.getsockname()[0])


def is_own(host: str) -> bool:
    """Return whether the host's address is one of this machine's."""
    address = resolve(host)
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
    return True


def network_namespace() -> str:
    """Return an id that the processes which share this one's loopback have in common."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {Path('/proc/self/ns/net').readlink()}"


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(host: str) -> bool:
    """Return whether only this machine can reach the host's address."""
    return ipaddress.ip_address(resolve(host)).is_loopback


def join_address(host: str, port: int) -> str:
    """Write `host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Parse `host:port` or `tcp://host:port`, or raise UsageError."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"{address!r} is not an address. Write it like 127.0.0.1:8001.")
    return host.strip("[]"), int(port)


def split_addresses(addresses: str) -> list[tuple[str, int]]:
    """Parse addresses that are separated by commas, or raise UsageError."""
    given = [address.strip() for address in addresses.split(",") if address.strip()]
    return [split_address(address) for address in given or [addresses]]


def address_towards_any(addresses: str) -> str:
    """Return this machine's address on the route to the first of them that has one."""
    *others, last = (host for host, _ in split_addresses(addresses))
    for host in others:
        with contextlib.suppress(UsageError):
            return address_towards(host)
    return address_towards(last)


def raise_open_file_limit() -> None:
    """Raise this process's soft limit, which is often only 1,024, to its hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # a sandbox may refuse, and that limit may do
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class PortInUse(UsageError):
    """Another socket listens there."""


def listen(host: str, port: int) -> socket.socket:
    """Open a listening TCP socket, or raise a UsageError that says why it cannot be."""
    address = resolve(host)
    try:
        return socket.create_server((address, port), family=_family(address), backlog=1024)
    except OSError as error:
        cause = {
            errno.EADDRINUSE: f"port {port} is already in use. Choose another.",
            errno.EADDRNOTAVAIL: f"{host} is not an address of this machine.",
        }.get(error.errno or 0, str(error))
        kind = PortInUse if error.errno == errno.EADDRINUSE else UsageError
        raise kind(f"cannot listen on {join_address(host, port)}: {cause}") from None


def data_ports() -> range | None:
    """Return the ports that this process may open for its peers, or None if it may open any."""
    return parse_ports(os.environ.get("KVFABRIC_DATA_PORTS"))


def parse_ports(text: str | None) -> range | None:
    """Parse a range such as 9000-9099, or raise UsageError."""
    given = (text or "").strip()
    if not given:
        return None
    match = re.fullmatch(r"([0-9]{1,5}) *- *([0-9]{1,5})", given)
    if match is None or not 0 < int(match[1]) <= int(match[2]) <= 65535:
        raise UsageError(f"--data-ports {given!r} is not a range. Write it like 9000-9099.")
    return range(int(match[1]), int(match[2]) + 1)


def listen_for_peers(host: str, preferred: Iterable[int] = ()) -> socket.socket:
    """Listen on a port that peers will be told: the first free one of `data_ports`, or else any."""
    ports = data_ports()
    if ports is None:
        return listen(host, 0)
    for port in (*preferred, *ports):
        with contextlib.suppress(PortInUse):
            return listen(host, port)
    raise UsageError(f"all of --data-ports {ports[0]}-{ports[-1]} are in use. Give a wider range.")


def reserve_port(listening: socket.socket) -> int:
    """Close a socket, and return its port for a server that will bind it with SO_REUSEADDR.

    The port stays in TIME_WAIT for a minute, in which the kernel gives it to nobody who asks for
    any. Without that, two of 16 servers that start together would now and then be told the same.
    """
    with listening, socket.create_connection(listening.getsockname()[:2]):
        listening.accept()[0].close()  # The side that closes first is the one that waits.
        return int(listening.getsockname()[1])


def check_free_ports(host: str, count: int) -> None:
    """Raise UsageError unless that many of `data_ports` are free, for a library that takes them."""
    with contextlib.ExitStack() as taken:
        for _ in range(count if data_ports() else 0):
            taken.enter_context(listen_for_peers(host))


def local_url(host: str, port: int) -> str:
    """Return the URL at which this machine reaches its HTTP server that is bound to `host`."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://{join_address(host, port)}"
