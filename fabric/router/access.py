"""API keys. Each names a tenant, and an admin key controls the whole cluster."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import msgspec
from starlette.requests import Request

from kvfabric.base.errors import UsageError
from kvfabric.base.files import read_toml
from kvfabric.router.errors import ApiError
from kvfabric.router.upstream import headers_for

SHORTEST_KEY = 16
ADMIN = "admin"
LAUNCHER_KEY = "KVFABRIC_LAUNCHER_KEY"
"""The variable in which `up` gives its router an admin key of its own."""


class Caller(NamedTuple):
    tenant: str | None
    is_admin: bool


class _KeyFile(msgspec.Struct, forbid_unknown_fields=True):
    admin: str | list[str] = []
    tenants: dict[str, str | list[str]] = {}


def _digest(key: str) -> bytes:
    """Looked up in place of the key, so that timing tells nothing of it."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Access:
    """Without keys, everyone is an admin, and there are no tenants."""

    def __init__(self, path: str | None) -> None:
        self._callers: dict[bytes, Caller] = {}
        if path is None:
            return
        try:
            file = msgspec.convert(read_toml(Path(path)), _KeyFile)
        except msgspec.ValidationError as error:
            raise UsageError(f"{path} is not a file of API keys: {error}") from None
        if not all(name.strip() and name != ADMIN for name in file.tenants):
            raise UsageError(f"in {path}, a tenant needs a name, and one other than {ADMIN!r}")
        for name, keys in {**file.tenants, ADMIN: file.admin}.items():
            for key in [keys] if isinstance(keys, str) else keys:
                if len(key) < SHORTEST_KEY or _digest(key) in self._callers:
                    raise UsageError(
                        f"in {path}, a key of {name!r} is used twice or has fewer than "
                        f"{SHORTEST_KEY} characters"
                    )
                self._callers[_digest(key)] = Caller(name, name == ADMIN)
        if not self._callers:
            raise UsageError(f"{path} holds no API key")
        if launchers := os.environ.get(LAUNCHER_KEY):
            self._callers[_digest(launchers)] = Caller(ADMIN, True)

    def caller(self, request: Request) -> Caller:
        # A page elsewhere must not make a visitor's browser act on the cluster.
        if request.method == "POST" and request.headers.get("sec-fetch-site") == "cross-site":
            raise ApiError(403, "A request from another site's page is refused.")
        if not self._callers:
            return Caller(None, True)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
        if caller := self._callers.get(_digest(key)):
            return caller
        raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def admin(self, request: Request) -> Caller:
        if not (caller := self.caller(request)).is_admin:
            raise ApiError(403, "This needs an admin key.", code="insufficient_permissions")
        return caller

    def headers_for_engine(self, request: Request) -> dict[str, str]:
        """Our clients' keys stop here. vLLM gets its own, if it has one."""
        headers = headers_for(request.headers)
        if self._callers:
            headers.pop("authorization", None)
            if key := os.environ.get("VLLM_API_KEY"):
                headers["authorization"] = f"Bearer {key}"
        return headers
