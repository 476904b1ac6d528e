"""The size of a model's KV, from its configuration alone."""

from typing import NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.base.hub import loading
from kvfabric.kv.layout import DTYPE_BYTES


class Geometry(NamedTuple):
    layers: int
    layer_token_bytes: int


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
        values = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_size
    dtype = str(config.dtype).removeprefix("torch.")
    return Geometry(config.num_hidden_layers, values * DTYPE_BYTES.get(dtype, 2))
