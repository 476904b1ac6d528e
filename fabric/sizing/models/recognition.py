"""Finding the family of a configuration, and refusing one that is not understood."""

import dataclasses
import re

from kvfabric.sizing.models.config import Config, shown
from kvfabric.sizing.models.families import FAMILIES, WRAPPERS, Family

_TEXT_SECTIONS = "text_config", "llm_config"
# A wrapper's own value of these holds, unless the language model has one.
_INHERITED = "dtype", "quantization_config", "tie_word_embeddings", "vision_config", "audio_config"

# Each of these keys changes what layers keep, in some family.
_SHAPES_STATE = re.compile(
    r"""
      (num_)?kv_heads | n_kv_heads | n_head_kv | num_.*key_value_heads.* | multi_query.*
    | kv_channels | .*head_dim | kv_lora_rank | use_mla
    | (use_|interleaved_)?sliding_windows?(_size|_pattern|_layers)? | (attn_|attention_)?window_size
    | attention_chunk_size | swa_.*(heads|size)
    | layer_types | layers_block_type | attn_type_list | attn_layer_(indices|period)
    | full_attn_idxs | full_attention_interval | hybrid_.*pattern
    | per_layer_config | block_configs | num_loops | loop_num | total_ut_steps
    | .*kv_shar.* | .*shared?_kv.* | kv_reuse.* | use_cla | attention_k_eq_v
    | index_topk.* | indexer_types | dsa_config | (sparse_attention|sparse|nsa)_config
    | .*compress_(ratios?|rates?|rate_.*)
    | mamba_d_state | ssm_state_size | ssm_cfg | linear_attn_config | linear_num_.*heads
    | add_cross_attention | cross_attention_layers
    """,
    re.VERBOSE,
)


def language_model_of(whole: Config) -> tuple[Family, Config]:
    """Return the family of a model's decoder, and the decoder's settings over its defaults."""
    model_type = _model_type_of(whole)
    if whole.flag("is_encoder_decoder"):
        whole.refuse(f"an encoder and a decoder (model_type {shown(model_type)})")
    if whole.get("use_bidirectional_attention") in (True, "all") or whole.get("is_causal") is False:
        whole.fail("its attention is bidirectional, so it keeps no KV")
    text = whole
    if model_type in WRAPPERS:
        text = _unwrapped(whole)
        model_type = _model_type_of(text, WRAPPERS[model_type])
        model_type = WRAPPERS.get(model_type, model_type)
    if model_type not in FAMILIES:
        text.refuse(f"model_type {shown(model_type)}")
    family = FAMILIES[model_type]
    return family, dataclasses.replace(text, defaults=family.defaults)


def refuse_unread_keys(config: Config) -> None:
    """Refuse a key that would change the state, but that the family's description did not read."""
    if config.get("use_sliding_window") is False:
        config.accept("sliding_window")
    for key, value in config.given.items():
        if value and key not in config.keys_read and _SHAPES_STATE.fullmatch(key[:100]):
            config.refuse(f"this model_type and {shown(key)}: {shown(value)}")


def _model_type_of(config: Config, otherwise: str | None = None) -> str:
    model_type = config.get("model_type") or otherwise
    if model_type is None:
        config.fail("its config.json gives no model_type")
    if not isinstance(model_type, str):
        config.reject("model_type", "a name")
    return model_type


def _unwrapped(whole: Config) -> Config:
    """Return the language model of a multimodal model, with what it takes from its wrapper."""
    sections = [whole.section(key) for key in _TEXT_SECTIONS if whole.get(key)]
    if not sections:
        if whole.get("num_hidden_layers") is None:
            whole.fail("its config.json gives no text_config")
        return whole  # Qwen2-VL and others once kept the language model's keys at the top
    text = sections[0]
    inherited = {
        key: whole.get(key)
        for key in _INHERITED
        if text.get(key) is None and whole.get(key) is not None
    }
    return text.overridden(**inherited)
