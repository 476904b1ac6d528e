"""The scope of a vLLM engine's KV, as its weights change and its caches are reset."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec

from kvfabric.engines.vllm.identity.lora import LoraVersions
from kvfabric.engines.vllm.identity.media import Media
from kvfabric.engines.vllm.identity.scope import loaded_at, salt_in_xargs, scope_of, sharing_of
from kvfabric.engines.vllm.identity.tags import new_tag, salted, set_salt, tag_hashes
from kvfabric.engines.vllm.metadata import RankHandshake
from kvfabric.engines.vllm.patches.kv_events import are_published
from kvfabric.kv.identity.updates import WeightUpdates
from kvfabric.kv.identity.weights import private_revision
from kvfabric.kv.keys import Scope
from kvfabric.worker.options import WorkerOptions

log = logging.getLogger(__name__)


class EngineScope:
    """Names the weights that the engine has now. It belongs to vLLM's scheduler thread."""

    def __init__(
        self,
        config: Any,
        settings: WorkerOptions,
        ranks: list[RankHandshake],
        *,
        is_only_connector: bool,
    ) -> None:
        self._named = named = settings.weights_revision
        self.has_router = settings.router is not None
        decided: dict[str, bool] = {}
        for rank in ranks:  # A pipeline stage may have none of the layers that use a setting.
            decided |= {name: decided.get(name) or value for name, value in rank.decided.items()}
        self._first_scope = scope_of(config, named, decided)
        self.scope = self._first_scope
        """The scope of all that is cached: in the pool, in the tiers, and for peers."""
        self.handoff_scope = self._first_scope
        """A reset leaves this one alone, since a handoff's KV is not from before the reset."""
        self.tag = b""
        """Keeps the blocks of these weights apart from earlier ones in vLLM's pool."""
        # Another connector may go by the salt, and vLLM keeps routed experts by the last 64 bits.
        is_salt_needed = not is_only_connector or config.aux_output_config.enabled
        self.tags_hashes = are_published(config) and not is_salt_needed
        """If this is false, tags go into the salt."""
        self.loras = LoraVersions(config.lora_config, tags_all=self.tags_hashes)
        self.media = Media(config, loaded_at(config))
        self.on_new_scope: list[Callable[[Scope], None]] = []
        self._updates = WeightUpdates()
        self._new_scope: Scope | None = None
        """The scope that was last taken on, until a request comes for it."""

    def stamp(self, request: Any) -> "Stamp":
        """Note the weights that a request arrives under, before vLLM looks for its blocks."""
        self._new_scope = None
        return Stamp(self, request)

    def on_reset(self) -> None:
        """Leave behind all that the tiers and the peers hold."""
        if self._new_scope is None:
            log.info(
                "the cache was reset. What is cached from now on is not shared beyond this process."
            )
            revision = private_revision(self._first_scope.revision)
            self._take_on(msgspec.structs.replace(self._first_scope, revision=revision))

    def on_update(self, cause: str) -> None:
        """Record that the weights may be about to change, to something that nobody has named."""
        if self._updates.version is not None or not self.tag:
            log.warning(
                "the weights may have changed, because of %s. Their KV is not shared beyond this "
                "process, nor handed over. To share it, start vLLM with "
                "KVFABRIC_WEIGHTS_REVISION, and give each update a new weight_version.",
                cause,
            )
        self._updates.on_change()
        self._follow_update()

    def on_version(self, version: str) -> None:
        """Record vLLM's `weight_version`. Runs reuse those, so it needs the user's name too."""
        if version == self._updates.version:
            return
        if self._named is None or not self._updates.is_new(version):
            self.on_update(f"the weight_version {version!r}")
            return
        log.info("the weights are now shared as version %r of %r", version, self._named)
        self._updates.on_version(version)
        self._follow_update()

    def _follow_update(self) -> None:
        self.tag = new_tag()
        self.handoff_scope = self._updates.scope(self._first_scope, self._named)
        self._take_on(self.handoff_scope)

    def _take_on(self, scope: Scope) -> None:
        self.scope = self._new_scope = scope
        for tell in self.on_new_scope:
            tell(scope)


class Stamp:
    """Says which weights one request arrived under. It belongs to vLLM's scheduler thread."""

    def __init__(self, weights: EngineScope, request: Any) -> None:
        self._weights = weights
        self._request = request
        if request.cache_salt is None and salt_in_xargs(request):
            set_salt(request, salt_in_xargs(request))
        self._own_salt = request.cache_salt
        self._engine_scope = weights.scope
        self._lora = request.lora_request
        self._lora_version = weights.loras.current(self._lora) if self._lora else None
        adapter = None
        if self._lora_version is not None:
            adapter = self._lora_version.content or private_revision()
        shared = sharing_of(request, has_router=weights.has_router).scope(weights.scope)
        media = weights.media.names(request)
        self.scope = msgspec.structs.replace(shared, adapter=adapter, media=media)
        self.handoff_scope = msgspec.structs.replace(
            self.scope, revision=weights.handoff_scope.revision
        )
        self.tag_for_pool()

    @property
    def may_read_files(self) -> bool:
        """True if vLLM might read the request's adapter in the course of a step."""
        return self._lora is not None and self._weights.loras.may_read_files(self._lora)

    def is_current(self) -> bool:
        """Tell whether the weights are still those that the request arrived under."""
        lora_version = self._weights.loras.current(self._lora) if self._lora else None
        return lora_version is self._lora_version and self._weights.scope is self._engine_scope

    def names_its_kv(self) -> bool:
        """Tell whether the request's KV may be kept under `scope`."""
        is_known = self._lora_version is None or self._lora_version.content is not None
        return is_known and self.is_current()

    def tag_for_pool(self) -> bool:
        """Keep a request that has no blocks from hitting those of other weights in vLLM's pool.

        vLLM's hashes leave the weights out, and it may not have been told to reset its pool, or
        may have failed to. Return True if the request's hashes have changed.
        """
        weights = self._weights
        tag = weights.tag + (weights.loras.tag_of(self._lora) if self._lora else b"")
        if weights.tags_hashes:
            return tag_hashes(self._request, tag)
        return set_salt(self._request, salted(self._own_salt, tag))
