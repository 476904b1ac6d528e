"""The little of an HTTP client that our own commands need."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from kvfabric.base.errors import KVFabricError, UsageError

# A proxy from the environment is for the internet, and would not reach the cluster.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Unreachable(KVFabricError):
    pass


def _lines(url: str, path: str, body: Any, timeout: float) -> Iterator[bytes]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        raise UsageError(f"{url!r} is not an HTTP address")
    data = None if body is None else json.dumps(body).encode()
    try:
        request = urllib.request.Request(base + path, data, {"Content-Type": "application/json"})
        with _opener.open(request, timeout=timeout) as response:
            yield from response
    except urllib.error.HTTPError as error:
        detail = error.read(500).decode(errors="replace")
        raise KVFabricError(f"{base}{path} answered {error.code}: {detail}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise Unreachable(f"no router answers at {base}: {cause}") from None


def fetch_status(url: str, timeout: float = 10.0) -> dict[str, Any]:
    try:
        status = json.loads(b"".join(_lines(url, "/status", None, timeout)))
    except json.JSONDecodeError:
        status = None
    if not isinstance(status, dict) or "workers" not in status:
        raise KVFabricError(f"the server at {url} is not a kvfabric router")
    return status


def probe_links(url: str) -> list[dict[str, Any]]:
    fetch_status(url)
    return list(json.loads(b"".join(_lines(url, "/links/probe", {}, timeout=3600)))["links"])


def stream(url: str, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for line in _lines(url, path, {**body, "stream": True}, timeout=600):
        if line.startswith(b"data: {"):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise KVFabricError(chunk["error"]["message"])
            yield chunk
