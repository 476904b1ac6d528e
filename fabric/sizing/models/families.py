"""The families that are known, by `model_type`, with the defaults that transformers gives them.

A published configuration often leaves out whatever equals its family's default.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvfabric.sizing.models import decoders, feed_forward, hybrids
from kvfabric.sizing.models.config import Config
from kvfabric.sizing.models.feed_forward import FeedForward
from kvfabric.sizing.models.states import Mixer

Defaults = Mapping[str, Any]


class Family(NamedTuple):
    """How to read the configurations of one `model_type`."""

    mixers: Callable[[Config], list[Mixer]]
    defaults: Defaults
    feed_forward: Callable[[Config], FeedForward] = feed_forward.gated


def _sizes(
    layers: int,
    hidden: int,
    heads: int | None,
    kv_heads: int | None,
    mlp: int | None,
    vocabulary: int,
    **more: Any,
) -> Defaults:
    """Name the sizes that all families have. None stands for one that follows from the others."""
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
    }
    return {key: size for key, size in sizes.items() if size} | more


def _experts(
    experts: int, chosen: int | None, width: int = 0, shared: int = 0, dense_layers: int = 0
) -> Defaults:
    return {
        "num_experts": experts,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
        "first_k_dense_replace": dense_layers,
    }


def _latent(q_rank: int, kv_rank: int, nope: int, rope: int, v_head_dim: int) -> Defaults:
    return {
        "q_lora_rank": q_rank,
        "kv_lora_rank": kv_rank,
        "qk_nope_head_dim": nope,
        "qk_rope_head_dim": rope,
        "v_head_dim": v_head_dim,
    }


def _indexer(heads: int, top_k: int) -> Defaults:
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": top_k}


def _windows(window: int, period: int) -> Defaults:
    return {"sliding_window": window, "sliding_window_pattern": period}


def _mamba(state_size: int, groups: int = 1) -> Defaults:
    return {
        "mamba_d_state": state_size,
        "mamba_n_groups": groups,
        "mamba_n_heads": 128,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
    }


_TIED: Defaults = {"tie_word_embeddings": True}
_GEMMA: Defaults = {"head_dim": 256, **_TIED}
_GEMMA4: Defaults = {"global_head_dim": 512, **_GEMMA}
_LAYER_INPUTS: Defaults = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
_QWEN: Defaults = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_DELTA_NET_LAYERS: Defaults = {"full_attention_interval": 4, "linear_conv_kernel_dim": 4}
_DELTA_NET: Defaults = {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    **_DELTA_NET_LAYERS,
}
_DEEPSEEK_V3 = _sizes(
    61, 7168, 128, None, 18432, 129280, **_latent(1536, 512, 128, 64, 128),
    **_experts(256, 8, 2048, 1, 3),
)  # fmt: skip
_plain = feed_forward.plain

# The columns of `_sizes` are layers, hidden size, heads, KV heads, MLP width and vocabulary.
# fmt: off
FAMILIES: Mapping[str, Family] = {
    # All layers are alike.
    "apertus": Family(decoders.uniform, _sizes(32, 4096, 32, None, 14336, 131072), _plain),
    "arcee": Family(decoders.uniform, _sizes(32, 2560, 32, None, 18432, 32000), _plain),
    "bloom": Family(decoders.uniform, _sizes(2, 64, 8, None, None, 250880, **_TIED), _plain),
    "cohere": Family(decoders.uniform, _sizes(40, 8192, 64, None, 22528, 256000, **_TIED)),
    "ernie4_5": Family(decoders.uniform, _sizes(
        18, 1024, 16, 2, 3072, 103424, head_dim=128, **_TIED)),
    "ernie4_5_moe": Family(decoders.uniform, _sizes(
        28, 2560, 20, 4, 12288, 103424, **_experts(64, 6, 1536, 2, 1), **_TIED)),
    "exaone": Family(decoders.uniform, _sizes(32, 4096, 32, 8, 14336, 102400)),
    "falcon": Family(decoders.multi_query, _sizes(
        32, 4544, 71, None, None, 65024, multi_query=True, **_TIED), _plain),
    "flex_olmo": Family(decoders.uniform, _sizes(
        32, 4096, 32, None, 11008, 100352, **_experts(7, 5))),
    "gemma": Family(decoders.uniform, _sizes(28, 3072, 16, 16, 24576, 256000, **_GEMMA)),
    "glm": Family(decoders.uniform, _sizes(40, 4096, 32, 2, 13696, 151552, head_dim=128)),
    "glm4": Family(decoders.uniform, _sizes(40, 4096, 32, 2, 13696, 151552, head_dim=128)),
    "glm4_moe": Family(decoders.uniform, _sizes(
        46, 4096, 96, 8, 10944, 151552, **_experts(128, 8, 1408, 1, 1))),
    "glm4v_text": Family(decoders.uniform, _sizes(40, 4096, 32, 2, 13696, 151552)),
    "glm4v_moe_text": Family(decoders.uniform, _sizes(
        46, 4096, 96, 8, 10944, 151424, **_experts(128, 8, 1408, 1, 1))),
    "gpt2": Family(decoders.uniform, _sizes(12, 768, 12, None, None, 50257, **_TIED), _plain),
    "gpt_bigcode": Family(decoders.multi_query, _sizes(
        12, 768, 12, None, None, 50257, multi_query=True, **_TIED), _plain),
    "gpt_neox": Family(decoders.uniform, _sizes(44, 6144, 64, None, 24576, 50432), _plain),
    "gptj": Family(decoders.uniform, _sizes(28, 4096, 16, None, None, 50400), _plain),
    "granite": Family(decoders.uniform, _sizes(32, 4096, 32, None, 11008, 32000)),
    "granitemoe": Family(decoders.uniform, _sizes(
        32, 4096, 32, None, 11008, 32000, **_experts(8, 2))),
    "granitemoeshared": Family(decoders.uniform, _sizes(
        32, 4096, 32, None, 11008, 32000, **_experts(8, 2))),
    "hunyuan_v1_dense": Family(decoders.uniform, _sizes(32, 4096, 32, None, 11008, 290943)),
    "hy_v3": Family(decoders.uniform, _sizes(
        80, 4096, 64, 8, 13312, 120832, head_dim=128, **_experts(192, 8, 1536, 1, 1))),
    "hyperclovax": Family(decoders.uniform, _sizes(32, 4096, 32, None, 11008, 32000)),
    "internlm2": Family(decoders.uniform, {}),
    "internlm3": Family(decoders.uniform, _sizes(48, 4096, 32, 2, 10240, 128512, head_dim=128)),
    "iquestcoder": Family(decoders.uniform, _sizes(80, 5120, 40, 8, 27648, 76800, head_dim=128)),
    "jais2": Family(decoders.uniform, _sizes(32, 3328, 26, None, 26624, 150272), _plain),
    "llama": Family(decoders.uniform, _sizes(32, 4096, 32, None, 11008, 32000)),
    "mimo": Family(decoders.qwen, _sizes(32, 4096, 32, 32, 22016, 151936, **_QWEN)),
    "minimax_m2": Family(hybrids.minimax_m2, _sizes(
        62, 3072, 48, 8, 1536, 200064, head_dim=128, **_experts(256, 8))),
    "ministral": Family(decoders.uniform, _sizes(
        32, 4096, 32, 8, 14336, 32000, sliding_window=4096)),
    "ministral3": Family(decoders.uniform, _sizes(34, 4096, 32, 8, 14336, 131072, head_dim=128)),
    "mistral": Family(decoders.uniform, _sizes(32, 4096, 32, 8, 14336, 32000, sliding_window=4096)),
    "mixtral": Family(decoders.uniform, _sizes(32, 4096, 32, 8, 14336, 32000, **_experts(8, 2))),
    "nemotron": Family(decoders.uniform, _sizes(32, 6144, 48, None, 24576, 256000), _plain),
    "olmo": Family(decoders.uniform, _sizes(32, 4096, 32, None, 11008, 50304)),
    "olmo2": Family(decoders.uniform, _sizes(32, 4096, 32, None, 11008, 50304)),
    "olmoe": Family(decoders.uniform, _sizes(16, 2048, 16, None, 2048, 50304, **_experts(64, 8))),
    "opt": Family(decoders.uniform, _sizes(12, 768, 12, None, 3072, 50272, **_TIED), _plain),
    "param2moe": Family(decoders.uniform, _sizes(
        21, 2048, 32, 8, 9216, 128000, head_dim=64, **_experts(64, 6, 2048, 2, 1), **_TIED)),
    "phi": Family(decoders.uniform, _sizes(24, 2048, 32, None, 8192, 51200), _plain),
    "phi3": Family(decoders.uniform, _sizes(32, 3072, 32, None, 8192, 32064)),
    "phimoe": Family(decoders.uniform, _sizes(32, 4096, 32, 8, 6400, 32064, **_experts(16, 2))),
    "qwen2": Family(decoders.qwen, _sizes(32, 4096, 32, 32, 22016, 151936, **_QWEN)),
    "qwen2_moe": Family(decoders.listed, _sizes(
        24, 2048, 16, 16, 5632, 151936, shared_expert_intermediate_size=5632,
        **_experts(60, 4, 1408), **_QWEN)),
    "qwen2_vl_text": Family(decoders.qwen, _sizes(
        80, 8192, 64, 8, 29568, 152064, **{**_QWEN, "max_window_layers": 80})),
    "qwen3": Family(decoders.qwen, _sizes(32, 4096, 32, 32, 22016, 151936, head_dim=128, **_QWEN)),
    "qwen3_moe": Family(decoders.uniform, _sizes(
        24, 2048, 32, 4, 6144, 151936, **_experts(128, 8, 768), **_QWEN)),
    "qwen3_vl_text": Family(decoders.uniform, _sizes(
        32, 4096, 32, 32, 22016, 151936, head_dim=128)),
    "qwen3_vl_moe_text": Family(decoders.uniform, _sizes(
        24, 2048, 16, 16, 5632, 151936, **_experts(60, 4, 1408), **_TIED)),
    "sarvam_moe": Family(decoders.uniform, _sizes(
        19, 4096, 64, 4, 8192, 262144, head_dim=64, **_experts(128, 6, 1024, 1, 1))),
    "seed_oss": Family(decoders.uniform, _sizes(64, 4096, 80, 8, 27648, 155136, head_dim=128)),
    "smollm3": Family(decoders.listed, _sizes(
        36, 2048, 16, 4, 11008, 128256, use_sliding_window=False, **_TIED)),
    "stablelm": Family(decoders.uniform, _sizes(32, 2560, 32, 32, 6912, 50304)),
    "starcoder2": Family(decoders.uniform, _sizes(30, 3072, 24, 2, 12288, 49152, **_TIED), _plain),

    # Some layers have a window.
    "afmoe": Family(decoders.interleaved, _sizes(
        32, 2048, 16, None, 6144, 200192, head_dim=128, **_windows(1024, 4),
        **_experts(64, 6, 1408, 2, 1))),
    "cohere2": Family(decoders.interleaved, _sizes(
        40, 8192, 64, None, 22528, 256000, **_windows(4096, 4), **_TIED)),
    "cwm": Family(decoders.full_first, _sizes(
        64, 6144, 48, 8, 21504, 128256, head_dim=128, sliding_window=8192)),
    "exaone4": Family(decoders.interleaved, _sizes(
        32, 4096, 32, 32, 16384, 102400, **_windows(4096, 4))),
    "exaone_moe": Family(decoders.interleaved, _sizes(
        32, 4096, 32, 32, 16384, 102400, **_windows(4096, 4), **_experts(64, 8, 1024, 1, 1))),
    "gemma2": Family(decoders.interleaved, _sizes(
        26, 2304, 8, 4, 9216, 256000, **_windows(4096, 2), **_GEMMA)),
    "gemma3_text": Family(decoders.interleaved, _sizes(
        26, 2304, 8, 4, 9216, 262208, **_windows(4096, 6), **_GEMMA)),
    "gemma3n_text": Family(decoders.gemma3n, _sizes(
        35, 2048, 8, 2, 16384, 262400, num_kv_shared_layers=15, **_windows(512, 5), **_GEMMA,
        **_LAYER_INPUTS), feed_forward.gemma),
    "gemma4_text": Family(decoders.gemma4, _sizes(
        30, 2304, 8, 4, 9216, 262144, **_windows(512, 6), **_GEMMA4, **_LAYER_INPUTS),
        feed_forward.gemma),
    "gemma4_unified_text": Family(decoders.gemma4, _sizes(
        30, 2304, 8, 4, 9216, 262144, **_windows(1024, 6), **_GEMMA4), feed_forward.gemma),
    "gpt_oss": Family(decoders.interleaved, _sizes(
        36, 2880, 64, 8, 2880, 201088, head_dim=64, **_windows(128, 2), **_experts(128, 4))),
    "granite_swa": Family(decoders.full_first, _sizes(
        24, 2560, 20, 4, 8192, 100352, sliding_window=128, **_TIED)),
    "granitemoe_swa": Family(decoders.full_first, _sizes(
        32, 4096, 32, None, 11008, 32000, sliding_window=128, **_experts(8, 2))),
    "llama4_text": Family(decoders.llama4, _sizes(
        48, 5120, 40, 8, 8192, 202048, head_dim=128, attention_chunk_size=8192,
        no_rope_layer_interval=4, intermediate_size_mlp=16384, **_experts(16, 1, shared=1))),
    "mimo_v2": Family(decoders.mimo_v2, {}),
    "mimo_v2_flash": Family(decoders.mimo_v2, _sizes(
        48, 4096, 64, 4, 16384, 152576, head_dim=192, v_head_dim=128, sliding_window=129,
        **_experts(256, 8, 2048, dense_layers=1))),
    "olmo3": Family(decoders.interleaved, _sizes(
        32, 4096, 32, None, 11008, 50304, **_windows(4096, 4))),
    "vaultgemma": Family(decoders.interleaved, _sizes(
        26, 2304, 8, 4, 9216, 256000, **_windows(4096, 2), **_GEMMA)),

    # Attention is latent or compressed.
    "axk1": Family(decoders.deepseek, _sizes(
        61, 7168, 64, None, 18432, 163840, **_latent(1536, 512, 128, 64, 128),
        **_experts(192, 8, 2048, 1, 1))),
    "deepseek_v2": Family(decoders.deepseek, _sizes(
        32, 4096, 32, None, 11008, 102400, **_latent(1536, 512, 128, 64, 128),
        **_experts(64, None, 1407, 2))),
    "deepseek_v3": Family(decoders.deepseek, _DEEPSEEK_V3),
    "deepseek_v32": Family(decoders.deepseek, {**_DEEPSEEK_V3, **_indexer(64, 2048)}),
    "deepseek_v4": Family(decoders.deepseek_v4, _sizes(
        43, 4096, 64, None, None, 129280, head_dim=512, qk_rope_head_dim=64, sliding_window=128,
        q_lora_rank=1024, o_lora_rank=1024, o_groups=8, **_indexer(64, 512),
        **_experts(256, 6, 2048, 1))),
    "glm4_moe_lite": Family(decoders.deepseek, _sizes(
        47, 2048, 20, None, 10240, 154880, **_latent(768, 512, 192, 64, 256),
        **_experts(64, 4, 1536, 1, 1))),
    "glm_moe_dsa": Family(decoders.deepseek, _sizes(
        78, 6144, 64, None, 12288, 154880, **_latent(2048, 512, 192, 64, 256),
        **_indexer(32, 2048), **_experts(256, 8, 2048, 1, 3))),
    "kimi_k2": Family(decoders.deepseek, _DEEPSEEK_V3),
    "mistral4": Family(decoders.deepseek, _sizes(
        36, 4096, 32, None, 12288, 131072, **_latent(1024, 256, 64, 64, 128),
        **_experts(128, 4, 2048, 1))),
    "sarvam_mla": Family(decoders.deepseek, _sizes(
        32, 4096, 64, None, 16384, 262144, **_latent(0, 512, 128, 64, 128),
        **_experts(128, 8, 2048, 1, 1))),

    # Some or all layers are recurrent.
    "bamba": Family(hybrids.granite_hybrid, _sizes(32, 4096, 32, 8, 14336, 128000, **_mamba(256))),
    "falcon_h1": Family(hybrids.falcon_h1, _sizes(
        32, 4096, 32, 8, 14336, 128000, mamba_d_ssm=1024, **_mamba(256))),
    "falcon_mamba": Family(hybrids.mamba, _sizes(
        32, 768, None, None, None, 50280, **_mamba(16), **_TIED), feed_forward.absent),
    "granitemoehybrid": Family(hybrids.granite_hybrid, _sizes(
        32, 4096, 32, None, 11008, 32000, shared_expert_intermediate_size=1024, **_mamba(256),
        **_experts(8, 2)), feed_forward.granite_hybrid),
    "jamba": Family(hybrids.jamba, _sizes(
        32, 4096, 32, 8, 14336, 65536, attn_layer_period=8, attn_layer_offset=4,
        expert_layer_period=2, **_mamba(16), **_experts(16, 2))),
    "kimi_linear": Family(hybrids.kimi_linear, _sizes(
        27, 2304, 32, None, 9216, 163840, linear_num_heads=32, linear_head_dim=128,
        linear_conv_kernel_dim=4, **_latent(0, 512, 128, 64, 128), **_experts(256, 8, 1024, 1, 1))),
    "lfm2": Family(hybrids.lfm2, _sizes(
        32, 2560, 32, 8, 12288, 65536, conv_L_cache=3, block_auto_adjust_ff_dim=True, **_TIED),
        feed_forward.lfm2),
    "lfm2_moe": Family(hybrids.lfm2, _sizes(
        32, 2048, 32, 8, 7168, 65536, conv_L_cache=3, **_experts(32, 4, 1792, 0, 2), **_TIED)),
    "mamba": Family(hybrids.mamba, _sizes(
        32, 768, None, None, None, 50280, **_mamba(16), **_TIED), feed_forward.absent),
    "mamba2": Family(hybrids.mamba2, _sizes(
        64, 4096, None, None, None, 32768, **_mamba(128, 8)), feed_forward.absent),
    "minimax": Family(hybrids.minimax, _sizes(32, 4096, 32, 8, 14336, 32000, **_experts(8, 2))),
    "minimax_m1": Family(hybrids.minimax, {}),
    "minimax_text_01": Family(hybrids.minimax, {}),
    "nemotron_h": Family(hybrids.nemotron_h, _sizes(
        4, 4096, 32, 8, 21504, 131072, head_dim=128, mamba_head_dim=64,
        mamba_ssm_cache_dtype="float32", shared_expert_intermediate_size=7688, **_mamba(128, 8),
        **_experts(8, 2, 7688)), feed_forward.nemotron_h),
    "olmo_hybrid": Family(hybrids.olmo_hybrid, _sizes(
        32, 3840, 30, None, 11008, 100352, **_DELTA_NET_LAYERS)),
    "qwen3_5_text": Family(hybrids.qwen3_5, _sizes(32, 4096, 16, 4, 12288, 248320, **_DELTA_NET)),
    "qwen3_5_moe_text": Family(hybrids.qwen3_5, _sizes(
        40, 2048, 16, 2, None, 248320, shared_expert_intermediate_size=512, **_DELTA_NET,
        **_experts(256, 8, 512))),
    "qwen3_next": Family(hybrids.qwen3_next, _sizes(
        48, 2048, 16, 2, 5632, 151936, shared_expert_intermediate_size=512, **_DELTA_NET,
        **_experts(512, 10, 512))),
}
# fmt: on

WRAPPERS: Mapping[str, str] = {
    "aya_vision": "cohere2",
    "blip-2": "opt",
    "cohere2_vision": "cohere2",
    "exaone4_5": "exaone4",
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm46v": "glm4v_text",
    "glm4v": "glm4v_text",
    "glm4v_moe": "glm4v_moe_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "internvl_chat": "qwen2",
    "kimi_k25": "deepseek_v3",
    "kimi_vl": "deepseek_v3",
    "lfm2_vl": "lfm2",
    "llama4": "llama4_text",
    "llava": "llama",
    "llava_next": "llama",
    "llava_next_video": "llama",
    "llava_onevision": "qwen2",
    "minicpmv4_6": "qwen3_5_text",
    "minicpmv4_7": "qwen3_5_text",
    "mistral3": "mistral",
    "paligemma": "gemma",
    "qianfan_ocr": "qwen3",
    "qwen2_5_vl": "qwen2_vl_text",
    "qwen2_5_vl_text": "qwen2_vl_text",
    "qwen2_audio": "qwen2",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}
"""These multimodal types add no state. Each has its usual language model, unless it names one."""
