"""The size of a model's KV, from its configuration alone."""

from typing import NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.base.huggingface import loading
from kvfabric.kv.layout import DTYPE_BYTES

_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class Geometry(NamedTuple):
    layers: int
    """Those that keep KV. Recurrent state, which does not grow with the prompt, is left out."""
    values: int
    """For one token in one layer."""
    value_bytes: int
    windows: tuple[int, ...] = ()
    """For each of the layers that keeps only its last tokens: how many."""

    def bytes_for(self, tokens: int) -> int:
        kept = (self.layers - len(self.windows)) * tokens + sum(
            min(w, tokens) for w in self.windows
        )
        return kept * self.values * self.value_bytes


def geometry_of(model: str) -> Geometry:
    """In the model's own dtype, or in 16 bits if it names none."""
    with loading(model, "configuration"):
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
    if not (heads := getattr(config, "num_attention_heads", None)):
        raise UsageError(f"{model} has no attention heads, and so no KV")
    if latent := getattr(config, "kv_lora_rank", None):
        values = latent + config.qk_rope_head_dim
    else:
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        shared = getattr(config, "multi_query", False) and not getattr(
            config, "new_decoder_architecture", False
        )
        named = getattr(config, "num_key_value_heads", None) or getattr(
            config, "num_kv_heads", None
        )
        values = 2 * (1 if shared else named or heads) * head_size
    slides = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    every = ["sliding_attention" if slides else "full_attention"] * config.num_hidden_layers
    kinds = [
        k
        for k in getattr(config, "layer_types", None) or every
        if k.endswith("attention") and "linear" not in k
    ]
    windows = tuple(getattr(config, _WINDOWS[kind]) for kind in kinds if kind in _WINDOWS)
    dtype = str(config.dtype).removeprefix("torch.")
    return Geometry(len(kinds), values, DTYPE_BYTES.get(dtype, 2), windows)
