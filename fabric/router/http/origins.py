"""Telling this machine's own programs from the proxies and web pages that also use its loopback."""

import ipaddress
from urllib.parse import urlsplit

from kvfabric.router.http.exchange import Exchange

_PROXY_HEADERS = ("forwarded", "via", "x-real-ip", "x-forwarded", "x-envoy-", "x-original-")
_PROXY_HEADER_ENDS = ("client-ip", "connecting-ip")


def is_from_foreign_page(exchange: Exchange) -> bool:
    """Tell whether a browser sent the request for a page that the router has not served."""
    site = exchange.headers.get("sec-fetch-site")
    if site is not None:
        return site not in ("same-origin", "none")
    # Over plain HTTP, a browser sends that header only to loopback.
    return _has_foreign_origin(exchange)


def is_from_rebound_page(exchange: Exchange) -> bool:
    """Tell whether a page has pointed its own site's name at loopback, to pass for one of ours."""
    return (
        exchange.headers.get("origin", "").startswith("http://")
        and _comes_straight_from_loopback(exchange)
        and not _names_loopback(exchange)
    )


def is_local(exchange: Exchange) -> bool:
    """Tell whether a program on this machine sent the request, or one at a tunnel's other end."""
    return (
        _comes_straight_from_loopback(exchange)
        and _names_loopback(exchange)
        and not _has_foreign_origin(exchange)
    )


def _has_foreign_origin(exchange: Exchange) -> bool:
    origin = exchange.headers.get("origin")
    hosts = exchange.headers.get("host"), exchange.headers.get("x-forwarded-host")
    return origin is not None and origin.partition("://")[2] not in hosts


def _comes_straight_from_loopback(exchange: Exchange) -> bool:
    """A service mesh's sidecar connects from loopback too, but to the pod's own address.

    By default nginx adds no header and replaces Host. It gives itself away by speaking HTTP/1.0.
    """
    return (
        exchange.is_http_1_1
        and all(map(_is_loopback, exchange.addresses))
        and not any(
            name.startswith(_PROXY_HEADERS) or name.endswith(_PROXY_HEADER_ENDS)
            for name in exchange.headers
        )
    )


def _names_loopback(exchange: Exchange) -> bool:
    """The port may be any, because a tunnel has its own. No name is resolved, as a page owns it."""
    try:
        host = urlsplit("//" + exchange.headers.get("host", "localhost")).hostname or ""
    except ValueError:
        return False
    return host in ("localhost", "0.0.0.0", "::") or _is_loopback(host)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
