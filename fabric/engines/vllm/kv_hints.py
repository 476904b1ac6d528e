"""What a request asks of the tiers: our router's `retention`, and vLLM's own KV hints.

vLLM's hints name leases, which are our sessions. They mean here what they mean in its CPU tier.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvfabric.cache.store.retention import Effect, Wish
from kvfabric.control.routing import Retention
from kvfabric.engines.vllm.params import our_params
from kvfabric.engines.vllm.patches import hints
from kvfabric.engines.vllm.patches.install import is_on
from kvfabric.engines.vllm.patches.versions import has_release
from kvfabric.kv.keys import Scope


@dataclass
class Asked:
    """What one request asks for. It belongs to vLLM's scheduler thread."""

    retentions: list[Retention] = field(default_factory=list)
    """These count from the request's end."""
    effect: Effect = Effect.OWN_TIME
    releases: list[Wish] = field(default_factory=list)
    """These count from its arrival."""
    is_unsaved: bool = False
    """vLLM's tier would store the request's KV, and drop it at the end. We never store it."""
    owner: tuple[str | None, str | None] = None, None
    """Its tenant and its salt."""
    message_id: str | None = None

    def wishes(self) -> list[Wish]:
        """Date the retentions now."""
        return [Wish.of(each, self.effect) for each in self.retentions]

    def give_way_to(self, later: "Asked") -> None:
        """Retain nothing that a later request releases. The `n` choices of one share a message."""
        if later.owner == self.owner and later.message_id != self.message_id:
            released = {wish.session for wish in later.releases}
            self.retentions = [each for each in self.retentions if each.session not in released]


def asked_by(request: Any, scope: Scope) -> Asked:
    """Read a request's hints, and ignore those that are malformed."""
    asked = Asked(owner=(scope.tenant, scope.salt))
    envelope = getattr(request, "kv_hints", None)
    if envelope is not None and has_release(hints.SINCE) and is_on(hints.PATCH):
        from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

        actions = parse_cpu_actions(envelope, request.session_id)
        asked.message_id = envelope.message_id
        asked.is_unsaved = actions.invalidate_request
        # A lease gathers the KV of all its requests, and is never shortened.
        asked.effect = Effect.EXTEND
        asked.retentions = [Retention(ttl, lease) for lease, ttl in actions.retains.items()]
        invalidated = dict.fromkeys(actions.invalidations, Effect.DELETE)
        effects = dict.fromkeys(actions.releases, Effect.OWN_TIME) | invalidated
        asked.releases = [Wish.of(Retention(0, lease), each) for lease, each in effects.items()]
    if (retention := _our_retention(request)) is not None:
        asked.retentions, asked.effect = [retention], Effect.OWN_TIME
    return asked


def _our_retention(request: Any) -> Retention | None:
    told = our_params(request).get("retention")
    try:
        return None if told is None else msgspec.convert(told, Retention)
    except msgspec.ValidationError:
        return None
