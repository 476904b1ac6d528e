"""Addresses and listening sockets."""

import contextlib
import errno
import ipaddress
import resource
import socket

from kvfabric.base.errors import UsageError

LOOPBACK = "127.0.0.1"


def resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot resolve the host {host!r}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def reachable_address(host: str) -> str:
    """The IP address behind `host`, which must be one that a peer can be told to connect to."""
    address = resolve(host)
    if ipaddress.ip_address(address).is_unspecified:
        raise UsageError(f"peers cannot connect to {host}. Give this machine's own address.")
    return address


def address_towards(host: str) -> str:
    """Of this machine's addresses, the one on the route to `host`. Nothing is sent."""
    address = resolve(host)
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))
        except OSError as error:
            raise UsageError(f"this machine has no route to {host}: {error}") from None
        return str(probe.getsockname()[0])


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"{address!r} is not an address. Write it like 127.0.0.1:8001.")
    return host.strip("[]"), int(port)


def raise_open_file_limit() -> None:
    """Raises this process's soft limit, which is often only 1,024, to its hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # a sandbox may refuse, and that limit may do
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def listen(host: str, port: int) -> socket.socket:
    address = resolve(host)
    try:
        return socket.create_server((address, port), family=_family(address), backlog=1024)
    except OSError as error:
        cause = {
            errno.EADDRINUSE: f"port {port} is already in use. Choose another.",
            errno.EADDRNOTAVAIL: f"{host} is not an address of this machine.",
        }.get(error.errno or 0, str(error))
        raise UsageError(f"cannot listen on {join_address(host, port)}: {cause}") from None
