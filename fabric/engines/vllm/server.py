"""Finding the HTTP server in front of this engine. vLLM does not tell its connectors."""

import asyncio
import http.client
import ipaddress
import logging
from urllib.parse import urlsplit

import psutil

from kvfabric.base.net import join_address

log = logging.getLogger(__name__)

POLL_S = 0.25
_COMPLAIN_AFTER = 1200


async def find_server(given: str | None, host: str) -> str:
    """Its URL, once it is healthy: the one given, or that of a port of our parent process."""
    polls = 0
    while True:
        for url in [given.rstrip("/")] if given else await asyncio.to_thread(_parents_urls, host):
            if await asyncio.to_thread(_is_healthy, url):
                return url
        await asyncio.sleep(POLL_S)
        if (polls := polls + 1) == _COMPLAIN_AFTER:
            log.warning("cannot find vLLM's HTTP server, and so not the router. Set `url`.")


async def server_exit() -> None:
    """An engine outlives a server that was killed, and must not be offered work then."""
    parent = psutil.Process().ppid()
    while psutil.Process().ppid() == parent:
        await asyncio.sleep(POLL_S * 2)


def _parents_urls(host: str) -> list[str]:
    parent = psutil.Process().parent()
    urls = []
    for connection in parent.net_connections("tcp") if parent else []:
        if connection.status == psutil.CONN_LISTEN and connection.laddr:
            address, port = connection.laddr
            is_wildcard = ipaddress.ip_address(address).is_unspecified
            urls.append(f"http://{join_address(host if is_wildcard else address, port)}")
    return urls


def _is_healthy(url: str) -> bool:
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=2)
    try:
        connection.request("GET", f"{parts.path}/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
