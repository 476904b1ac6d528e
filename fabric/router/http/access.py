"""API keys. Each names a tenant, and an admin key controls the whole cluster."""

import hashlib
import logging
import os
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvfabric.base.errors import UsageError
from kvfabric.base.files import read_toml
from kvfabric.router.errors import ApiError
from kvfabric.router.http.exchange import Exchange

log = logging.getLogger(__name__)

SHORTEST_KEY = 16
RELOAD_S = 1.0
"""A change of the file of keys is in force after at most this long."""
ADMIN = "admin"
LAUNCHER_KEY = "KVFABRIC_LAUNCHER_KEY"
"""The variable in which `up` gives its router an admin key of its own."""
# No other reaches an engine. With `X-data-parallel-rank`, a client would choose its worker.
_HEADERS_FOR_ENGINE = (
    "authorization", "x-request-id", "traceparent", "tracestate", "x-session-id", "x-vllm-priority",
)  # fmt: skip


class Caller(NamedTuple):
    """Who sent a request, as its API key shows."""

    tenant: str | None
    is_admin: bool


class _KeyFile(msgspec.Struct, forbid_unknown_fields=True):
    admin: str | list[str] = []
    tenants: dict[str, str | list[str]] = {}


def _digest(key: str) -> bytes:
    """Keys are looked up by their hashes, so that the time it takes tells nothing of them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _read_keys(path: str) -> dict[bytes, Caller]:
    """Return the owner of each key in the file, by the key's digest."""
    try:
        file = msgspec.convert(read_toml(Path(path)), _KeyFile)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a file of API keys: {error}") from None
    if any(not name.strip() or name == ADMIN for name in file.tenants):
        raise UsageError(f"in {path}, a tenant needs a name, and one other than {ADMIN!r}")

    callers: dict[bytes, Caller] = {}
    for name, given in {**file.tenants, ADMIN: file.admin}.items():
        keys = [given] if isinstance(given, str) else given
        for key in keys:
            if len(key) < SHORTEST_KEY or _digest(key) in callers:
                raise UsageError(
                    f"in {path}, a key of {name!r} is used twice or has fewer than "
                    f"{SHORTEST_KEY} characters"
                )
            callers[_digest(key)] = Caller(name, is_admin=name == ADMIN)
    if not callers:
        raise UsageError(f"{path} holds no API key")
    return callers


def _version_of(path: str) -> object:
    """Return something that changes when the file is written, or a link to it is swapped."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _key_of(exchange: Exchange) -> str:
    """Return the key as OpenAI's clients send it, or else as Anthropic's do."""
    scheme, _, key = exchange.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return key.strip()
    return exchange.headers.get("x-api-key", "")


class Access:
    """Checks API keys. Without a file of keys, everyone is an admin and there are no tenants."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._callers: dict[bytes, Caller] = {}
        self._file_version: object = None
        self._next_look = time.monotonic() + RELOAD_S
        if path is not None:
            self._load(path)

    def _load(self, path: str) -> None:
        self._file_version = _version_of(path)
        self._callers = _read_keys(path)
        launcher_key = os.environ.get(LAUNCHER_KEY)
        if launcher_key:
            self._callers[_digest(launcher_key)] = Caller(ADMIN, is_admin=True)

    def _reload_if_changed(self, path: str) -> None:
        self._next_look = time.monotonic() + RELOAD_S
        if _version_of(path) == self._file_version:
            return
        try:
            self._load(path)
        except UsageError as error:
            log.error("keeping the API keys that were in force: %s", error)
        else:
            log.info("read the API keys anew")

    def caller(self, exchange: Exchange) -> Caller:
        """Return who sent the request. Raises ApiError if they may not use the router."""
        # A page elsewhere must not make a visitor's browser act on the cluster.
        if exchange.method == "POST" and exchange.headers.get("sec-fetch-site") == "cross-site":
            raise ApiError(403, "A request from another site's page is refused.")
        if self._path is None:
            return Caller(None, is_admin=True)
        if time.monotonic() >= self._next_look:
            self._reload_if_changed(self._path)
        caller = self._callers.get(_digest(_key_of(exchange)))
        if caller is None:
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return caller

    def require_admin(self, exchange: Exchange) -> None:
        """Raise ApiError unless an admin sent the request."""
        if not self.caller(exchange).is_admin:
            raise ApiError(403, "This needs an admin key.", code="insufficient_permissions")

    def headers_for_engine(self, exchange: Exchange) -> dict[str, str]:
        """Return the headers to pass on. A key of ours is replaced by vLLM's own, if it has one."""
        theirs = exchange.headers
        headers = {name: theirs[name] for name in _HEADERS_FOR_ENGINE if name in theirs}
        if self._callers:
            headers.pop("authorization", None)
            engine_key = os.environ.get("VLLM_API_KEY")
            if engine_key:
                headers["authorization"] = f"Bearer {engine_key}"
        return headers
