"""A client of the router's own routes."""

import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from kvfabric.base.errors import KVFabricError, UsageError

DEFAULT_URL = "http://127.0.0.1:8000"
LONGEST_WAIT_S = 3600.0

Json = dict[str, Any]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """A redirect would take the API key elsewhere."""


# A proxy from the environment is for the internet, and would not reach the cluster.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)


class Unreachable(KVFabricError):
    pass


def base_of(url: str) -> str:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        raise UsageError(f"{url!r} is not an HTTP address")
    return base


def key_headers(api_key: str | None = None) -> dict[str, str]:
    key = (api_key or os.environ.get("KVFABRIC_API_KEY", "")).strip()
    if not key.isprintable() or not key.isascii():
        raise UsageError("the API key has characters that a header cannot carry")
    return {"Authorization": f"Bearer {key}"} if key else {}


class RouterClient:
    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None) -> None:
        self._base, self._headers = base_of(url), key_headers(api_key)

    def _lines(self, path: str, body: Json | None, timeout: float) -> Iterator[bytes]:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self._headers}
        try:
            request = urllib.request.Request(self._base + path, data, headers)
            with _opener.open(request, timeout=timeout) as response:
                yield from response
        except urllib.error.HTTPError as error:
            raise self._refusal(path, error) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise Unreachable(f"no router answers at {self._base}: {cause}") from None

    def _refusal(self, path: str, error: urllib.error.HTTPError) -> KVFabricError:
        content = error.read(10_000).decode(errors="replace")
        try:
            message = json.loads(content)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            return KVFabricError(f"{self._base}{path} answered {error.code}: {content[:300]}")
        if error.code == 401:
            message += " Set KVFABRIC_API_KEY."
        return (UsageError if error.code < 500 else KVFabricError)(message)

    def ask(self, path: str, body: Json | None = None, timeout: float = LONGEST_WAIT_S) -> Json:
        try:
            answer = json.loads(b"".join(self._lines(path, body, timeout)))
        except json.JSONDecodeError:
            answer = None
        if not isinstance(answer, dict) or (path == "/status" and "workers" not in answer):
            raise KVFabricError(f"the server at {self._base} is not a kvfabric router")
        return answer

    def status(self, timeout: float = 10.0) -> Json:
        return self.ask("/status", timeout=timeout)

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        for line in self._lines(path, {**body, "stream": True}, LONGEST_WAIT_S):
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise KVFabricError(chunk["error"]["message"])
                yield chunk


class CacheClient:
    """The cache's controller. Each method takes the fields of its route, as in docs/cache.md, and
    returns the route's answer or raises KVFabricError. The key defaults to KVFABRIC_API_KEY."""

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None) -> None:
        self._router = RouterClient(url, api_key)

    def _ask(self, action: str, prompt: str | None, fields: Json) -> Json:
        given = {name: v for name, v in {"prompt": prompt, **fields}.items() if v is not None}
        return self._router.ask(f"/cache/{action}", given)

    def lookup(self, prompt: str | None = None, **fields: Any) -> Json:
        return self._ask("lookup", prompt, fields)

    def list(self, **fields: Any) -> Json:
        return self._ask("list", None, fields)

    def pin(self, prompt: str | None = None, **fields: Any) -> Json:
        return self._ask("pin", prompt, fields)

    def unpin(self, prompt: str | None = None, **fields: Any) -> Json:
        return self._ask("unpin", prompt, fields)

    def compress(self, prompt: str | None = None, **fields: Any) -> Json:
        return self._ask("compress", prompt, fields)

    def move(self, prompt: str | None = None, **fields: Any) -> Json:
        return self._ask("move", prompt, fields)

    def clear(self, prompt: str | None = None, **fields: Any) -> Json:
        return self._ask("clear", prompt, fields)

    def explain(self, prompt: str | None = None, **fields: Any) -> Json:
        return self._ask("explain", prompt, fields)
