"""The size of a model's KV, from its configuration alone."""

from typing import Any, NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.base.huggingface import loading
from kvfabric.kv.layout import DTYPE_BYTES

_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class Geometry(NamedTuple):
    """The numbers that decide how many bytes of KV a model keeps for a prompt."""

    layers: int
    """This counts the layers that keep KV. Recurrent state, which does not grow, is left out."""
    values: int
    """One token has this many values in one layer, keys and values together."""
    value_bytes: int
    windows: tuple[int, ...] = ()
    """This gives the window, in tokens, of each layer that keeps only its last tokens."""

    def bytes_for(self, tokens: int) -> int:
        """Return the size of the KV for a prompt of that many tokens, over all layers."""
        in_full_layers = (self.layers - len(self.windows)) * tokens
        in_windows = sum(min(window, tokens) for window in self.windows)
        return (in_full_layers + in_windows) * self.values * self.value_bytes


def geometry_of(model: str) -> Geometry:
    """Read a model's geometry, in its own dtype or else in 16 bits. No weights are loaded."""
    with loading(model, "configuration"):
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
    if not getattr(config, "num_attention_heads", None):
        raise UsageError(f"{model} has no attention heads, and so no KV")
    kinds = _attention_layer_types(config)
    windows = tuple(getattr(config, _WINDOWS[kind]) for kind in kinds if kind in _WINDOWS)
    dtype = str(config.dtype).removeprefix("torch.")
    return Geometry(len(kinds), _values_per_token(config), DTYPE_BYTES.get(dtype, 2), windows)


def _values_per_token(config: Any) -> int:
    if getattr(config, "kv_lora_rank", None):  # MLA keeps one latent vector for all heads
        return int(config.kv_lora_rank + config.qk_rope_head_dim)
    head_size = getattr(config, "head_dim", None)
    head_size = head_size or config.hidden_size // config.num_attention_heads
    return int(2 * _kv_heads(config) * head_size)


def _kv_heads(config: Any) -> int:
    # Falcon's newer models say `multi_query` although they have several KV heads.
    is_multi_query = getattr(config, "multi_query", False)
    if is_multi_query and not getattr(config, "new_decoder_architecture", False):
        return 1
    return int(
        getattr(config, "num_key_value_heads", None)
        or getattr(config, "num_kv_heads", None)
        or config.num_attention_heads
    )


def _attention_layer_types(config: Any) -> list[str]:
    """List the type of each layer that keeps KV, as transformers names them."""
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        has_window = getattr(config, "sliding_window", None)
        slides = has_window and getattr(config, "use_sliding_window", True)
        kinds = ["sliding_attention" if slides else "full_attention"] * config.num_hidden_layers
    return [kind for kind in kinds if kind.endswith("attention") and "linear" not in kind]
