"""The configurations of tests/model_configs.py as vLLM needs them, and families that only it has.

Models are cut to a few layers and experts, and windows to less than the tests' prompts.
"""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.model_configs import FULL, MODELS, SLIDING

LAYERS = 6
WINDOW = 128
_YARN = {
    "max_position_embeddings": 163840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000,
        "factor": 40,
        "original_max_position_embeddings": 4096,
    },
}

# fmt: off
_CHANGES = {
    "Llama-4-Scout": {"attention_chunk_size": 192},
    "Gemma-3n-E4B": {"activation_sparsity_pattern": [0.0] * 15, "num_hidden_layers": 15,
                     "num_kv_shared_layers": 5},
    "Gemma-4-E2B": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "DeepSeek-V2-Lite": {"n_group": 1, "topk_group": 1, **_YARN},
    "DeepSeek-V3": _YARN,
    "DeepSeek-V3.2": _YARN,
    "Kimi-K2": {"architectures": ["DeepseekV3ForCausalLM"], "auto_map": {}, **_YARN},
    "Kimi-Linear-48B-A3B": {
        "num_hidden_layers": 4,
        "linear_attn_config": MODELS["Kimi-Linear-48B-A3B"]["linear_attn_config"]
        | {"full_attn_layers": [4], "kda_layers": [1, 2, 3]},
    },
    "MiMo-V2-Flash": {"layernorm_epsilon": 1e-5},
    "MiniMax-M2": {"scoring_func": "sigmoid"},
    "Nemotron-H-8B": {"hybrid_override_pattern": "M-M*-M"},
    "LFM2-1.2B": {"block_dim": 2048, "block_ffn_dim_multiplier": 1.0, "full_attn_idxs": [2, 5]},
    "GPT-2": {"n_layer": 2},
}

_SPARSE = "indexed_attention"


def _new(architecture, model_type, **more):
    common = {"num_hidden_layers": 4, "dtype": "bfloat16"}
    return {"architectures": [architecture], "model_type": model_type, **common, **more}


ONLY_IN_VLLM = {
    "DeepSeek-V4.1": _new(
        "DeepseekV41ForCausalLM", "deepseek_v41", hidden_size=4096, num_attention_heads=64,
        num_key_value_heads=1, head_dim=512, qk_rope_head_dim=64, q_lora_rank=1024, o_groups=8,
        o_lora_rank=1024, index_head_dim=128, index_n_heads=32, index_topk=512, sliding_window=128,
        compress_ratios=[0, 2, 2, 1], kv_source_layer_ids=[1, 3], index_source_layer_ids=[1, 3],
        hc_eps=1e-6, hc_mult=4, hc_sinkhorn_iters=20, n_routed_experts=256, n_shared_experts=1,
        num_experts_per_tok=6, moe_intermediate_size=2048, rms_norm_eps=1e-6, vocab_size=129280,
        hidden_act="silu", norm_topk_prob=True, swiglu_limit=10.0, num_hash_layers=0,
        compress_rope_theta=160000, rope_theta=10000, **_YARN,
    ),
    "GLM-5-Next": _new(
        "Glm5NextForCausalLM", "glm5_next_text", mhc=True, mla_use_nope=True,
        indexer_rope_interleave=True, scoring_func="sigmoid", topk_method="noaux_tc",
    ),
    "HY-V4": _new("HYV4ForCausalLM", "hy_v4"),
    "HY-V4-Flash": _new(
        "HYV4FlashForCausalLM", "hy_v4_flash", layer_types=[SLIDING, _SPARSE] * 2,
        sliding_window=WINDOW,
    ),
    "Inkling": _new(
        "InklingForCausalLM", "inkling_text", local_layer_ids=[0, 1, 2], sliding_window_size=WINDOW,
        use_embed_norm=True, use_gate_bias=True, use_global_scale=True, norm_after_topk=True,
        gate_activation="sigmoid", q_bias=False, o_bias=False, final_logit_softcapping=None,
    ),
    "MiniMax-M3": _new(
        "MiniMaxM3SparseForCausalLM", "minimax_m3_vl_text",
        layer_types=[FULL, *["minimax_m3_sparse"] * 3],
    ),
    "Qwen4-Exp": _new(
        "Qwen4ExpForCausalLM", "qwen4_exp_text", indexer_n_heads=4, indexer_kv_heads=1,
        indexer_head_dim=128, indexer_budget=2048, indexer_compress_ratio=4,
        partial_rotary_factor=0.25, output_gate_type="sigmoid",
    ),
    "Step-5": _new(
        "Step5ForCausalLM", "step5", num_attention_heads=64, num_attention_groups=4, head_dim=192,
        hidden_size=4096, layer_types=[FULL, SLIDING] * 2, sliding_window=WINDOW, sparse_config={},
        max_position_embeddings=131072,
    ),
    "Zaya": _new("ZayaForCausalLM", "zaya"),
    "HRM-Text": _new("HrmTextForCausalLM", "hrm_text", num_hidden_layers=1),
}
# fmt: on

UNBUILDABLE = {
    "Jamba-Mini": "JambaForCausalLM",
    "Mamba-2.8B": "MambaForCausalLM",
    "MiniMax-M1": "MiniMaxM1ForCausalLM",
}
"""vLLM has dropped these."""


def _for_vllm(name, content):
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(content["model_type"])
    changes = _CHANGES.get(name, {})
    is_short = content["model_type"] in _SHORT.split()
    layers = changes.get("num_hidden_layers", 2 if is_short else LAYERS)
    cut = {"architectures": [architecture]} | {
        key: value[:layers] if isinstance(value, list) else value for key, value in content.items()
    }
    cut |= {"num_hidden_layers": layers, **changes}
    if content.get("sliding_window") or content["model_type"].startswith(_WITH_WINDOWS):
        cut["sliding_window"] = WINDOW
    return cut


# Two layers show all that these have.
_SHORT = """llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 gpt_oss deepseek_v2 deepseek_v3
    kimi_k2 glm4 glm4_moe glm4_moe_lite minimax_m2 phi3 falcon gpt2 gpt_neox mamba2"""
_WITH_WINDOWS = "gemma", "cohere2", "cwm", "olmo3"
FAMILIES = {
    name: _for_vllm(name, content) for name, content in MODELS.items() if name not in UNBUILDABLE
} | ONLY_IN_VLLM
