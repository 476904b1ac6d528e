"""Configurations in the shape of well-known models, cut down to the keys that decide sizes.

A key that is left out has the default of its family in transformers.
"""

import json

FULL, SLIDING = "full_attention", "sliding_attention"


def config(model_type, layers, hidden, heads, kv_heads, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "torch_dtype": "bfloat16",
        **more,
    }


def save(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(content))
    return str(folder)


# fmt: off
MODELS = {
    "Llama-3-70B": config("llama", 80, 8192, 64, 8, intermediate_size=28672, vocab_size=128256),
    "Llama-4-Scout": config("llama4_text", 48, 5120, 40, 8, no_rope_layers=[]),
    "Mistral-7B": config("mistral", 32, 4096, 32, 8, sliding_window=4096),
    "Mixtral-8x7B": config("mixtral", 32, 4096, 32, 8),
    "Qwen2.5-7B": config(
        "qwen2", 28, 3584, 28, 4, intermediate_size=18944, sliding_window=4096,
        use_sliding_window=False,
    ),
    "Qwen3-32B": config("qwen3", 64, 5120, 64, 8, intermediate_size=25600),
    "Qwen3-235B-A22B": config(
        "qwen3_moe", 94, 4096, 64, 4, head_dim=128, moe_intermediate_size=1536,
    ),
    "Qwen3-Next-80B-A3B": config("qwen3_next", 48, 2048, 16, 2, full_attention_interval=4),
    "Qwen3.5-9B": config("qwen3_5_text", 32, 4096, 16, 4, mamba_ssm_dtype="float32"),
    "Gemma-2-9B": config("gemma2", 42, 3584, 16, 8, intermediate_size=14336),
    "Gemma-3-27B": config(
        "gemma3_text", 62, 5376, 32, 16, head_dim=128, intermediate_size=21504,
        sliding_window=1024,
    ),
    "Gemma-3n-E4B": config("gemma3n_text", 35, 2048, 8, 2),
    "Gemma-4-26B-A4B": config(
        "gemma4_text", 30, 2816, 16, 8, sliding_window=1024, attention_k_eq_v=True,
        num_global_key_value_heads=2, global_head_dim=512, hidden_size_per_layer_input=0,
        intermediate_size=2112, enable_moe_block=True, num_experts=128, top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "Gemma-4-E2B": config(
        "gemma4_text", 35, 1536, 8, 1, layer_types=([SLIDING] * 4 + [FULL]) * 7,
        num_kv_shared_layers=20, intermediate_size=6144, use_double_wide_mlp=True,
    ),
    "gpt-oss-120b": config("gpt_oss", 36, 2880, 64, 8),
    "DeepSeek-V2-Lite": config(
        "deepseek_v2", 27, 2048, 16, 16, q_lora_rank=None, first_k_dense_replace=1,
        num_experts_per_tok=6, moe_intermediate_size=1408, intermediate_size=10944,
    ),
    "DeepSeek-V3": config("deepseek_v3", 61, 7168, 128, 128),
    "DeepSeek-V3.2": config("deepseek_v32", 61, 7168, 128, 128),
    "DeepSeek-V4-Flash": config(
        "deepseek_v4", 43, 4096, 64, 1, compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
    ),
    "Kimi-K2": config(
        "kimi_k2", 61, 7168, 64, 64, n_routed_experts=384, first_k_dense_replace=1,
        vocab_size=163840, auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    ),
    "Kimi-Linear-48B-A3B": config(
        "kimi_linear", 27, 2304, 32, 32, kv_lora_rank=512, qk_nope_head_dim=128,
        qk_rope_head_dim=64, v_head_dim=128, mla_use_nope=True,
        linear_attn_config={
            "full_attn_layers": [4, 8, 12, 16, 20, 24, 27],
            "kda_layers": [layer for layer in range(1, 27) if layer % 4],
            "num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4,
        },
    ),
    "GLM-4-9B": config("glm4", 40, 4096, 32, 2),
    "GLM-4.5-Air": config("glm4_moe", 46, 4096, 96, 8, head_dim=128),
    "GLM-4.7-Flash": config("glm4_moe_lite", 47, 2048, 20, 20, first_k_dense_replace=1),
    "GLM-5": config("glm_moe_dsa", 78, 6144, 64, 64),
    "GLM-5, sharing indexers": config("glm_moe_dsa", 78, 6144, 64, 64, index_topk_freq=4),
    "MiniMax-M1": config(
        "minimax_m1", 80, 6144, 64, 8, head_dim=128, attn_type_list=([0] * 7 + [1]) * 10,
        intermediate_size=9216, num_local_experts=32, num_experts_per_tok=2, vocab_size=200064,
    ),
    "MiniMax-M2": config("minimax_m2", 62, 3072, 48, 8, rotary_dim=64),
    "MiMo-V2-Flash": config(
        "mimo_v2_flash", 48, 4096, 64, 4, head_dim=192, v_head_dim=128, swa_head_dim=192,
        swa_v_head_dim=128, swa_num_attention_heads=64, swa_num_key_value_heads=8,
        sliding_window=128, sliding_window_size=128, attention_chunk_size=128,
        hybrid_layer_pattern=[0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7,
        moe_layer_freq=[0] + [1] * 47,
    ),
    "Phi-3-mini": config("phi3", 32, 3072, 32, 32, sliding_window=2047),
    "Falcon-7B": {"model_type": "falcon", "multi_query": True},
    "Falcon-40B": {
        "model_type": "falcon", "num_hidden_layers": 60, "hidden_size": 8192,
        "num_attention_heads": 128, "num_kv_heads": 8, "new_decoder_architecture": True,
    },
    "Falcon-H1-7B": config(
        "falcon_h1", 44, 3072, 12, 2, head_dim=128, mamba_d_ssm=3072, mamba_n_heads=24,
        mamba_d_head=128, intermediate_size=12288,
    ),
    "Granite-4.0-H-Small": config(
        "granitemoehybrid", 40, 4096, 32, 8, mamba_d_state=128, num_local_experts=72,
        num_experts_per_tok=10, intermediate_size=768, shared_intermediate_size=1536,
        layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, vocab_size=100352,
    ),
    "Jamba-Mini": config("jamba", 32, 4096, 32, 8),
    "Nemotron-H-8B": config(
        "nemotron_h", 52, 4096, 32, 8,
        hybrid_override_pattern="M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-",
    ),
    "LFM2-1.2B": config(
        "lfm2", 16, 2048, 32, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14], block_ff_dim=12288,
        conv_dim=2048,
    ),
    "Command-R7B": config("cohere2", 32, 4096, 32, 8, intermediate_size=14336),
    "CWM-32B": config("cwm", 64, 6144, 48, 8),
    "OLMo-3-7B": config("olmo3", 32, 4096, 32, 32, vocab_size=100278),
    "OLMo-Hybrid-7B": config("olmo_hybrid", 32, 3840, 30, 30),
    "GPT-2": {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12},
    "GPT-NeoX-20B": {"model_type": "gpt_neox"},
    "Mamba-2.8B": {"model_type": "mamba", "num_hidden_layers": 64, "hidden_size": 2560},
    "Mamba-Codestral-7B": {"model_type": "mamba2"},
}
# fmt: on
