"""A KV-cache transfer fabric for LLM serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvfabric.base.errors import HandoffError, KVFabricError
    from kvfabric.canonical import canonicalize
    from kvfabric.handoff.agent import KVAgent
    from kvfabric.handoff.groups import KVGroup
    from kvfabric.handoff.leases import OfferOutcome
    from kvfabric.handoff.load import KVLoad
    from kvfabric.handoff.offer import KVOffer
    from kvfabric.router.admin.client import CacheClient

__all__ = [
    "CacheClient",
    "HandoffError",
    "KVAgent",
    "KVFabricError",
    "KVGroup",
    "KVLoad",
    "KVOffer",
    "OfferOutcome",
    "canonicalize",
]
_HOMES = {
    "CacheClient": "router.admin.client",
    "HandoffError": "base.errors",
    "KVAgent": "handoff.agent",
    "KVFabricError": "base.errors",
    "KVGroup": "handoff.groups",
    "KVLoad": "handoff.load",
    "KVOffer": "handoff.offer",
    "OfferOutcome": "handoff.leases",
    "canonicalize": "canonical",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvfabric' has no attribute {name!r}")
    return getattr(import_module(f"kvfabric.{_HOMES[name]}"), name)
