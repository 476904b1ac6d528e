"""What a rank learns from its model's own modules, since no config or KV spec says it."""

from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from kvfabric.base.errors import UsageError
from kvfabric.engines.vllm.pool.groups import LayerGroup

# A model's constructor decides these from the context's length or the generation config.
_DECIDED_IN_WORKERS = "attn_temperature_tuning", "use_long_rope"


class Modules:
    """Asks the modules that keep KV, and the modules that own them. A drafter's are among them."""

    def __init__(self, config: Any, groups: list[LayerGroup]) -> None:
        self._groups = {name: group for group in groups for name in group.layers}
        self._settings = config.model_config.hf_text_config
        self._ranks: int = config.parallel_config.tensor_parallel_size
        self._layers: dict[str, Any] = config.compilation_config.static_forward_context
        # vLLM shows a connector no model, but it lists every module that it builds, for reloading.
        ours = {id(layer) for layer in self._layers.values()}
        self._owners = {
            id(child): module
            for module in list(LAYERWISE_INFO)
            for child in module.children()
            if id(child) in ours
        }

    def is_generic(self, name: str) -> bool:
        """Tell whether the layer is vLLM's common attention, and not a model's own cache."""
        return isinstance(self._layers.get(name), Attention)

    def shards_of(self, name: str) -> int | None:
        """Return into how many different shards the ranks split a layer, or None if unknown."""
        spec = self._groups[name].spec
        if isinstance(spec, MambaSpec):
            return 1 if spec.tp_replicated else self._ranks
        if spec.max_tp_shards:
            return int(min(self._ranks, spec.max_tp_shards))
        if isinstance(spec, MLAAttentionSpec):  # All heads attend to the same latent.
            return 1
        if self._groups[name].kind == "uncached" and self._compressed_shards(name) == {1}:
            return 1  # It holds the tokens that will become one row, which every rank must have.
        if spec.num_heads > 1 or self._ranks == 1:
            return self._ranks
        # With one head on each rank, only the model knows whether neighbours have the same one.
        heads = self._total_heads(name)
        return heads if heads and self._ranks % heads == 0 else None

    def _compressed_shards(self, name: str) -> set[int | None]:
        """Return the shards of the compressed caches that have the same owner as that layer."""
        owner = self._owner_of(name)
        return {
            self.shards_of(other)
            for other, group in self._groups.items()
            if group.kind == "full" and group.spec.tokens_per_state > 1
            if owner is not None and self._owner_of(other) is owner
        }

    def _owner_of(self, name: str) -> Any:
        return self._owners.get(id(self._layers.get(name)))

    def _total_heads(self, name: str) -> int | None:
        # A model's own cache, such as an indexer's, need not have the heads of its owner.
        asked: Any = self._owner_of(name) if self.is_generic(name) else self._layers.get(name)
        if hasattr(asked, "total_num_kv_heads"):
            return int(asked.total_num_kv_heads)
        parts = asked.modules() if asked is not None else ()
        counts = {getattr(part, "total_num_kv_heads", None) for part in parts} - {None}
        return counts.pop() if len(counts) == 1 else None

    def decided_settings(self) -> dict[str, bool]:
        """Return the settings that change the KV, and that the model has chosen by itself."""
        parts = [part for owner in self._owners.values() for part in owner.modules()]
        values = {
            name: [bool(getattr(part, name)) for part in parts if hasattr(part, name)]
            for name in _DECIDED_IN_WORKERS
        }
        for name, each in values.items():
            if not (each or parts) and hasattr(self._settings, name):
                raise UsageError(
                    f"KVFabricConnector cannot tell the model's {name}, which changes its KV, "
                    "because vLLM does not list its modules. Upgrade kvfabric."
                )
        return {name: any(each) for name, each in values.items() if each}
