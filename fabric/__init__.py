"""A KV-cache transfer fabric for LLM serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvfabric.base.errors import KVFabricError
    from kvfabric.canonical import canonicalize
    from kvfabric.router.http.client import CacheClient

__all__ = ["CacheClient", "KVFabricError", "canonicalize"]
_HOMES = {
    "CacheClient": "router.http.client",
    "KVFabricError": "base.errors",
    "canonicalize": "canonical",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvfabric' has no attribute {name!r}")
    return getattr(import_module(f"kvfabric.{_HOMES[name]}"), name)
