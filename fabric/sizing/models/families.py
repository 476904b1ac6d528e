"""Finding the family of a configuration, and refusing one that is not understood.

A published configuration often leaves out whatever equals its family's default, so transformers is
asked for those. A family that it does not know has none, and its configuration must be complete.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvfabric.sizing.models import decoders, feed_forward, hybrids
from kvfabric.sizing.models.config import Config, shown
from kvfabric.sizing.models.feed_forward import FeedForward
from kvfabric.sizing.models.states import Mixer


class Family(NamedTuple):
    """How to read the configurations of one `model_type`."""

    mixers: Callable[[Config], list[Mixer]]
    feed_forward: Callable[[Config], FeedForward] = feed_forward.gated


_MODEL_TYPES = {
    # All layers are alike.
    Family(decoders.uniform): """
        cohere ernie4_5 ernie4_5_moe exaone flex_olmo gemma glm glm4 glm4_moe glm4v_text
        glm4v_moe_text granite granitemoe granitemoeshared hunyuan_v1_dense hy_v3 hyperclovax
        internlm2 internlm3 iquestcoder llama ministral ministral3 mistral mixtral olmo olmo2 olmoe
        param2moe phi3 phimoe qwen3_moe qwen3_vl_text qwen3_vl_moe_text sarvam_moe seed_oss stablelm
    """,
    Family(decoders.uniform, feed_forward.plain): """
        apertus arcee bloom gpt2 gpt_neox gptj jais2 nemotron opt phi starcoder2
    """,
    Family(decoders.multi_query, feed_forward.plain): "falcon gpt_bigcode",
    Family(hybrids.minimax_m2): "minimax_m2",
    # Some layers may have a window.
    Family(decoders.qwen): "mimo qwen2 qwen2_vl_text qwen2_5_vl_text qwen3",
    Family(decoders.listed): "qwen2_moe smollm3",
    Family(decoders.interleaved): """
        afmoe cohere2 exaone4 exaone_moe gemma2 gemma3_text gpt_oss olmo3 vaultgemma
    """,
    Family(decoders.full_first): "cwm granite_swa granitemoe_swa",
    Family(decoders.gemma3n, feed_forward.gemma): "gemma3n_text",
    Family(decoders.gemma4, feed_forward.gemma): "gemma4_text gemma4_unified_text",
    Family(decoders.llama4): "llama4_text",
    Family(decoders.mimo_v2): "mimo_v2 mimo_v2_flash",
    # Attention is latent or compressed.
    Family(decoders.deepseek): """
        axk1 deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa kimi_k2 mistral4
        sarvam_mla
    """,
    Family(decoders.deepseek_v4): "deepseek_v4",
    # Some or all layers are recurrent.
    Family(hybrids.falcon_h1): "falcon_h1",
    Family(hybrids.granite_hybrid): "bamba",
    Family(hybrids.granite_hybrid, feed_forward.granite_hybrid): "granitemoehybrid",
    Family(hybrids.jamba): "jamba",
    Family(hybrids.kimi_linear): "kimi_linear",
    Family(hybrids.lfm2, feed_forward.lfm2): "lfm2",
    Family(hybrids.lfm2): "lfm2_moe",
    Family(hybrids.mamba, feed_forward.absent): "falcon_mamba mamba",
    Family(hybrids.mamba2, feed_forward.absent): "mamba2",
    Family(hybrids.minimax): "minimax minimax_m1 minimax_text_01",
    Family(hybrids.nemotron_h, feed_forward.nemotron_h): "nemotron_h",
    Family(hybrids.olmo_hybrid): "olmo_hybrid",
    Family(hybrids.qwen3_5): "qwen3_5_text qwen3_5_moe_text",
    Family(hybrids.qwen3_next): "qwen3_next",
}
FAMILIES = {name: family for family, names in _MODEL_TYPES.items() for name in names.split()}

WRAPPERS = """
    aya_vision blip-2 cohere2_vision exaone4_5 gemma3 gemma3n gemma4 gemma4_unified glm46v glm4v
    glm4v_moe idefics3 internvl internvl_chat kimi_k25 kimi_vl lfm2_vl llama4 llava llava_next
    llava_next_video llava_onevision minicpmv4_6 minicpmv4_7 mistral3 paligemma qianfan_ocr
    qwen2_5_vl qwen2_audio qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm
""".split()  # noqa: SIM905
"""Multimodal types that add no state. Each has its usual language model, unless it names one."""

_DEFAULTS_FROM = {
    "internvl_chat": "internvl",
    "kimi_k2": "deepseek_v3",
    "kimi_vl": "deepseek_v3",
    "mimo": "qwen2",
}
"""Types that come with code of their own, and follow a type that transformers has."""

_DEFAULTS_IN_CODE: Mapping[str, Mapping[str, int]] = {
    "sliding_window_pattern": {
        **dict.fromkeys(["gemma2", "gpt_oss", "vaultgemma"], 2),
        **dict.fromkeys(["cohere2", "olmo3"], 4),
        "gemma3n_text": 5,
        **dict.fromkeys(["gemma3_text", "gemma4_text", "gemma4_unified_text"], 6),
    },
    "first_k_dense_replace": dict.fromkeys(
        ["axk1", "glm4_moe_lite", "hy_v3", "kimi_linear", "mimo_v2_flash"], 1
    ),
    "n_shared_experts": {"llama4_text": 1},
}
"""transformers has no field for these. Its code builds them into a list of layers, or the model."""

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
        if text.get("model_type"):
            model_type = _model_type_of(text)
        if model_type in WRAPPERS:
            model_type = _usual_language_model(model_type, text)
    if model_type not in FAMILIES:
        text.refuse(f"model_type {shown(model_type)}")
    return FAMILIES[model_type], dataclasses.replace(text, defaults=defaults_of(model_type))


@functools.cache
def defaults_of(model_type: str) -> Mapping[str, Any]:
    """Return the settings that a family has where its configuration is silent.

    They are those of the class. An instance would add what it derives from its own sizes.
    """
    config_class = _class_of(model_type)
    fields = dataclasses.fields(config_class) if config_class else ()
    defaults = {f.name: f.default for f in fields if f.default not in (None, dataclasses.MISSING)}
    in_code = _DEFAULTS_IN_CODE.items()
    return defaults | {key: values[model_type] for key, values in in_code if model_type in values}


def _class_of(model_type: str) -> Any:
    """Return the class that `AutoConfig` has for a type, or None. No model's own code is run."""
    from transformers import CONFIG_MAPPING  # This takes seconds, so it waits until it is needed.

    name = _DEFAULTS_FROM.get(model_type, model_type)
    return CONFIG_MAPPING[name] if name in CONFIG_MAPPING else None  # noqa: SIM401


def _usual_language_model(wrapper: str, text: Config) -> str:
    config_class = _class_of(wrapper)
    if config_class is None:
        text.fail("its config.json gives no model_type in text_config")
    return str(config_class().get_text_config().model_type)


def refuse_unread_keys(config: Config) -> None:
    """Refuse a key that would change the state, but that the family's description did not read."""
    if config.get("use_sliding_window") is False:
        config.accept("sliding_window")
    for key, value in config.given.items():
        if value and key not in config.keys_read and _SHAPES_STATE.fullmatch(key[:100]):
            config.refuse(f"this model_type and {shown(key)}: {shown(value)}")


def _model_type_of(config: Config) -> str:
    model_type = config.get("model_type")
    if not model_type:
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
