"""Synchronous clients of a running router, for the command line and for users' scripts."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.router.http.callers import CHALLENGE, derived_admin_key

if TYPE_CHECKING:
    import httpx

DEFAULT_URL = "http://127.0.0.1:8000"
LONGEST_WAIT_S = 3600.0
CONNECT_TIMEOUT_S = 5.0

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
        raise UsageError(f"{without_login(url)!r} is not an HTTP address")
    return base.rstrip("/").removesuffix("/v1")


def without_login(url: str) -> str:
    """Return a URL as it may be shown: without its user and password, whatever they hold."""
    return re.sub(r"(?s)^(\w+://)?.*@", r"\1", url)


def key_headers(url: str, api_key: str | None = None) -> dict[str, str]:
    """Return the header that carries the key, which defaults to KVFABRIC_API_KEY."""
    key = (api_key or os.environ.get("KVFABRIC_API_KEY", "")).strip()
    if not key.isprintable() or not key.isascii():
        raise UsageError("the API key has characters that a header cannot carry")
    if not key:
        return {}
    # A login in the URL is for a proxy, and takes the usual header.
    return {"x-api-key": key} if "@" in url else {"Authorization": f"Bearer {key}"}


class RouterClient:
    """Calls a router's routes from any thread. A request that is at fault raises UsageError.

    Given no key, it derives the admin's from the cluster's secret. It sends that only once the
    server has asked for a key as a router does, so a mistyped URL gives it to no other program.
    """

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None) -> None:
        self._base = base_of(url)
        self._shown = without_login(self._base)
        self._key_headers = key_headers(url, api_key)

    def ask(self, path: str, body: Json | None = None, timeout: float = LONGEST_WAIT_S) -> Json:
        """POST the body to a route, or GET it if there is none, and return its answer."""
        with self._open(path, body, timeout) as response:
            content = response.read()
        try:
            answer = json.loads(content)
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or (path == "/status" and "workers" not in answer):
            raise KVFabricError(f"the server at {self._shown} is not a kvfabric router")
        return answer

    def status(self, timeout: float = 10.0) -> Json:
        """Return the answer of `/status`."""
        return self.ask("/status", timeout=timeout)

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """Ask for a streamed completion, and yield its chunks."""
        with self._open(path, {**body, "stream": True}, LONGEST_WAIT_S) as response:
            rest = b""
            for data in response.iter_bytes():  # `iter_lines` would also split within a token.
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        try:
                            chunk = json.loads(line.removeprefix(b"data: "))
                        except ValueError:
                            raise KVFabricError(
                                f"an event from {self._shown} is not JSON"
                            ) from None
                        if "error" in chunk:
                            raise KVFabricError(chunk["error"]["message"])
                        yield chunk

    @contextlib.contextmanager
    def _open(self, path: str, body: Json | None, timeout: float) -> Iterator["httpx.Response"]:
        """Send one request, on a connection of its own. A redirect is not followed."""
        # Every command imports this module, and most need not wait for these to load.
        import ssl

        import httpx

        try:
            address = httpx.URL(self._base)
            while True:
                sent_key = self._key_headers
                with httpx.stream(
                    "GET" if body is None else "POST",
                    self._shown + path,  # httpx logs this URL.
                    auth=(address.username, address.password) if address.userinfo else None,
                    content=None if body is None else json.dumps(body),
                    headers={"Content-Type": "application/json", **sent_key},
                    timeout=httpx.Timeout(timeout, connect=CONNECT_TIMEOUT_S),
                    # A proxy in the environment is meant for the internet, and would get our key.
                    trust_env=False,
                    # These are the system's authorities, which take long to load.
                    verify=address.scheme == "https" and ssl.create_default_context(),
                ) as response:
                    if response.is_success:
                        yield response
                        return
                    is_asked = response.headers.get("www-authenticate") == CHALLENGE
                    key = derived_admin_key() if is_asked and not sent_key else None
                    if key is None:
                        raise self._refusal(path, response.status_code, response.read())
                    self._key_headers = key_headers(self._base, key)
        except (httpx.InvalidURL, UnicodeError):  # The error's own text may quote a password.
            raise Unreachable(f"no router answers at {self._shown}: it is not an address") from None
        except httpx.HTTPError as error:
            raise Unreachable(f"no router answers at {self._shown}: {describe(error)}") from None

    def _refusal(self, path: str, status: int, content: bytes) -> KVFabricError:
        try:
            message = json.loads(content)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            excerpt = content[:300].decode(errors="replace")
            return KVFabricError(f"{self._shown}{path} answered {status}: {excerpt}")
        if status == 401:
            message += (
                " Set KVFABRIC_API_KEY, or else give the cluster's secret with --secret-file."
            )
        return UsageError(message) if status < 500 else KVFabricError(message)


class CacheClient:
    """Looks into and controls the cache of a running cluster.

    Each method takes the fields of its route, as in docs/controller.md, and returns the route's
    answer or raises KVFabricError. The key defaults to KVFABRIC_API_KEY, and else to the admin key
    of the cluster's secret. A call blocks until it is answered, and may be made from any thread,
    even one that runs an event loop.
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

    def prefetch(self, prompt: str | None = None, **fields: Any) -> Json:
        """Bring a prompt, a `session_id` or a past `request_id` into a pool, or another tier."""
        return self._ask("prefetch", prompt, fields)

    def release(self, prompt: str | None = None, **fields: Any) -> Json:
        """End the retention and the pins of a prompt, a `session_id` or a past `request_id`."""
        return self._ask("release", prompt, fields)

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
        """Say why a prompt, `request_id` or `session_id` missed, or how an `other` differs."""
        return self._ask("explain", prompt, fields)
