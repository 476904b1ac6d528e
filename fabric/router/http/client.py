"""Synchronous clients of a running router, for the command line and for users' scripts."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvfabric.base.errors import KVFabricError, UsageError

if TYPE_CHECKING:
    from kvfabric.base.http import BlockingResponse, Response

DEFAULT_URL = "http://127.0.0.1:8000"
LONGEST_WAIT_S = 3600.0

Json = dict[str, Any]


class Unreachable(KVFabricError):
    """No whole answer came from the router's address."""


def base_of(url: str) -> str:
    """Return a server's root URL, given an address that may lack the scheme or end in `/v1`."""
    if "://" not in url:
        base = f"http://{url}"
    elif url.startswith(("http://", "https://")):
        base = url
    else:
        raise UsageError(f"{url!r} is not an HTTP address")
    return base.rstrip("/").removesuffix("/v1")


def key_headers(api_key: str | None = None) -> dict[str, str]:
    """Return the header that carries the key, which defaults to KVFABRIC_API_KEY."""
    key = (api_key or os.environ.get("KVFABRIC_API_KEY", "")).strip()
    if not key.isprintable() or not key.isascii():
        raise UsageError("the API key has characters that a header cannot carry")
    return {"Authorization": f"Bearer {key}"} if key else {}


class RouterClient:
    """Calls a router's routes from any thread. A request that is at fault raises UsageError."""

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None) -> None:
        self._base = base_of(url)
        self._headers = {"Content-Type": "application/json", **key_headers(api_key)}

    def ask(self, path: str, body: Json | None = None, timeout: float = LONGEST_WAIT_S) -> Json:
        """POST the body to a route, or GET it if there is none, and return its answer."""
        with self._open(path, body, timeout) as response:
            content = response.read_all().body
        try:
            answer = json.loads(content)
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or (path == "/status" and "workers" not in answer):
            raise KVFabricError(f"the server at {self._base} is not a kvfabric router")
        return answer

    def status(self, timeout: float = 10.0) -> Json:
        """Return the answer of `/status`."""
        return self.ask("/status", timeout=timeout)

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """Ask for a streamed completion, and yield its chunks."""
        with self._open(path, {**body, "stream": True}, LONGEST_WAIT_S) as response:
            for chunk in response.json_events():
                if "error" in chunk:
                    raise KVFabricError(chunk["error"]["message"])
                yield chunk

    @contextlib.contextmanager
    def _open(self, path: str, body: Json | None, timeout: float) -> Iterator["BlockingResponse"]:
        # Every command imports this module, and most need not wait for asyncio to load.
        from kvfabric.base.http import HttpError, open_blocking

        method = "GET" if body is None else "POST"
        data = None if body is None else json.dumps(body).encode()
        try:
            with open_blocking(
                method, self._base + path, body=data, headers=self._headers, timeout=timeout
            ) as response:
                if response.status >= 300:
                    raise self._refusal(path, response.read_all())
                yield response
        except HttpError as error:
            raise Unreachable(f"no router answers at {self._base}: {error}") from None

    def _refusal(self, path: str, response: "Response") -> KVFabricError:
        status = response.status
        try:
            message = json.loads(response.body)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            return KVFabricError(f"{self._base}{path} answered {status}: {response.excerpt()}")
        if status == 401:
            message += " Set KVFABRIC_API_KEY."
        return UsageError(message) if status < 500 else KVFabricError(message)


class CacheClient:
    """Looks into and controls the cache of a running cluster.

    Each method takes the fields of its route, as in docs/controller.md, and returns the route's
    answer or raises KVFabricError. The key defaults to KVFABRIC_API_KEY. A call blocks until it is
    answered, and may be made from any thread, even one that runs an event loop.
    """

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None) -> None:
        self._router = RouterClient(url, api_key)

    def _ask(self, action: str, prompt: str | None, fields: Json) -> Json:
        fields = {"prompt": prompt, **fields}
        given = {name: value for name, value in fields.items() if value is not None}
        return self._router.ask(f"/cache/{action}", given)

    def lookup(self, prompt: str | None = None, **fields: Any) -> Json:
        """Say how much of a prompt is cached, and where."""
        return self._ask("lookup", prompt, fields)

    def list(self, **fields: Any) -> Json:
        """List the cached prefixes and the pins."""
        return self._ask("list", None, fields)

    def ingest(self, prompt: str | None = None, **fields: Any) -> Json:
        """Cache a prompt in a tier unless it is there already, and pin it if asked."""
        return self._ask("ingest", prompt, fields)

    def pin(self, prompt: str | None = None, **fields: Any) -> Json:
        """Cache a prompt in a tier, and keep it from being evicted there."""
        return self._ask("pin", prompt, fields)

    def unpin(self, prompt: str | None = None, **fields: Any) -> Json:
        """Remove pins, chosen by their name or their prompt."""
        return self._ask("unpin", prompt, fields)

    def compress(self, prompt: str | None = None, **fields: Any) -> Json:
        """Store a prompt's entries anew with another codec."""
        return self._ask("compress", prompt, fields)

    def move(self, prompt: str | None = None, **fields: Any) -> Json:
        """Move a prompt's entries to another worker or tier."""
        return self._ask("move", prompt, fields)

    def clear(self, prompt: str | None = None, **fields: Any) -> Json:
        """Remove entries, chosen by their prompt, tenant, model or age."""
        return self._ask("clear", prompt, fields)

    def explain(self, prompt: str | None = None, **fields: Any) -> Json:
        """Say why a prompt or a past `request_id` missed, or how an `other` prompt differs."""
        return self._ask("explain", prompt, fields)
