"""Finding out who has sent a request, and refusing those whom its route is not for."""

import hashlib
import logging
import os
import time
from pathlib import Path

import msgspec

from kvfabric.base.errors import UsageError
from kvfabric.base.files import read_toml
from kvfabric.router.errors import ApiError
from kvfabric.router.http import origins
from kvfabric.router.http.callers import (
    ADMIN,
    CHALLENGE,
    STRANGER,
    Audience,
    Caller,
    Role,
    derived_admin_key,
)
from kvfabric.router.http.exchange import Exchange

log = logging.getLogger(__name__)

SHORTEST_KEY = 16
RELOAD_S = 1.0
"""A change of the file of keys is in force after at most this long."""
# No other reaches an engine. With `X-data-parallel-rank`, a client would choose its worker.
_HEADERS_FOR_ENGINE = (
    "authorization", "x-request-id", "traceparent", "tracestate", "x-session-id", "x-vllm-priority",
)  # fmt: skip
_NEEDS_THE_SECRET = (
    "This needs an admin key. Only a program on the router's machine that calls it at localhost, "
    "through no proxy, does without. `kvfabric key` derives one from the cluster's secret."
)


class _KeyFile(msgspec.Struct, forbid_unknown_fields=True):
    admin: str | list[str] = []
    metrics: str | list[str] = []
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

    owners = {Caller(Role.TENANT, name): given for name, given in file.tenants.items()}
    owners |= {Caller(Role.ADMIN, ADMIN): file.admin, Caller(Role.SCRAPER): file.metrics}
    callers: dict[bytes, Caller] = {}
    for caller, given in owners.items():
        whose = f"in {path}, a key of {caller.tenant or 'metrics'!r}"
        # HTTP drops the spaces around a header's value.
        for key in map(str.strip, [given] if isinstance(given, str) else given):
            if len(key) < SHORTEST_KEY or _digest(key) in callers:
                raise UsageError(
                    f"{whose} is used twice or has fewer than {SHORTEST_KEY} characters"
                )
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{whose} is not printable ASCII, so no header can carry it")
            callers[_digest(key)] = caller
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


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": CHALLENGE})


class Access:
    """Admits callers. It belongs to the event loop.

    The key that is derived from the cluster's secret is always an admin's. Without a file of keys
    there are no tenants, anyone may send prompts, and this machine's own programs are admins too.
    """

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._admin = Caller(Role.ADMIN, None if path is None else ADMIN)
        key = derived_admin_key()
        self._own_keys = {_digest(key): self._admin} if key else {}
        self._callers = self._own_keys
        self.tenants: set[str] = set()
        """These have a key now. With a file of keys, `admin` is always one."""
        self._file_version: object = None
        self._next_look = time.monotonic() + RELOAD_S
        if path is not None:
            self._load(path)

    def _load(self, path: str) -> None:
        self._file_version = _version_of(path)
        self._callers = _read_keys(path) | self._own_keys
        self.tenants = {ADMIN, *(each.tenant for each in self._callers.values() if each.tenant)}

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

    def admit(self, exchange: Exchange, audience: Audience) -> Caller:
        """Return who sent the request. Raises ApiError if they are not of the audience."""
        if audience is Audience.ANYONE:
            return STRANGER
        roles: tuple[Role, ...] = audience.value
        is_open = Role.STRANGER in roles
        # A link on another site may lead to an open route, whose answer that site cannot read.
        if (exchange.method == "POST" or not is_open) and origins.is_from_foreign_page(exchange):
            raise ApiError(403, "A request from another site's page is refused.")
        if self._path is not None and time.monotonic() >= self._next_look:
            self._reload_if_changed(self._path)
        key = _key_of(exchange)
        caller = self._callers.get(_digest(key)) if key else None
        if caller is None:
            return self._admit_without_key(exchange, is_open=is_open)
        if caller.role not in roles:
            needed = "an admin key" if Role.TENANT not in roles else "a tenant's key"
            if Role.SCRAPER in roles:
                needed += ", or the key for the metrics"
            raise ApiError(403, f"This needs {needed}.", code="insufficient_permissions")
        return caller

    def _admit_without_key(self, exchange: Exchange, *, is_open: bool) -> Caller:
        if self._path is not None:
            raise _unauthorized("The API key is missing or wrong.")
        if origins.is_from_rebound_page(exchange):
            raise ApiError(403, "A page that calls loopback by another name is refused.")
        if is_open:
            return STRANGER
        if origins.is_local(exchange):
            return self._admin
        wrong = "The key is wrong, or is another secret's. " if _key_of(exchange) else ""
        raise _unauthorized(wrong + _NEEDS_THE_SECRET)

    def headers_for_engine(self, exchange: Exchange) -> dict[str, str]:
        """Return the headers to pass on. A key of ours is replaced by vLLM's own, if it has one."""
        theirs = exchange.headers
        headers = {name: theirs[name] for name in _HEADERS_FOR_ENGINE if name in theirs}
        if exchange.caller is not STRANGER and _digest(_key_of(exchange)) in self._callers:
            headers.pop("authorization", None)
            engine_key = os.environ.get("VLLM_API_KEY")
            if engine_key:
                headers["authorization"] = f"Bearer {engine_key}"
        return headers
