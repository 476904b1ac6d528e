"""`kvfabric cache serve`, which runs a host's cache."""

from typing import Annotated, Any

from kvfabric.base import settings
from kvfabric.base.lifecycle import start_logging
from kvfabric.base.net import LOOPBACK, parse_ports
from kvfabric.cache.options import CacheOptions, Lanes
from kvfabric.cli import options
from kvfabric.cli.cluster_options import access_options
from kvfabric.cli.options import option, takes


@options.with_flags_of(CacheOptions, but="chunk_tokens")
def _cache_options(**values: Any) -> CacheOptions:
    return CacheOptions(**values)


@takes(_access=access_options, cache=_cache_options)
def serve(
    cache: CacheOptions,
    _access: None,
    workers: Annotated[
        int, option("workers", "Its memory is --host-cache for each of this many.", min=1)
    ] = 1,
    host: Annotated[str, option("host", "Where other hosts' workers borrow from it.")] = LOOPBACK,
    transport: Annotated[str, option("transport", "The lanes that it lends over.")] = "auto",
    encrypt: Annotated[bool, option("encrypt", "Lend no KV unencrypted, even by RDMA.")] = False,
    verify: Annotated[bool, option("verify", "Give checksums to workers that verify.")] = False,
    data_ports: Annotated[
        str | None, option("data-ports", "Open only these ports for peers.", metavar="LOW-HIGH")
    ] = None,
) -> None:
    """Run one cache for all engines of this host. It outlives them, and lends to other hosts."""
    from kvfabric.cache.service.server import serve

    start_logging("cache")
    parse_ports(data_ports)  # raises for a bad range
    settings.export(data_ports=data_ports)
    serve(cache, Lanes(host, transport, None, encrypt, verify), workers)
