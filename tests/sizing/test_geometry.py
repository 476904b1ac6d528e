"""The state, FLOPs and weights of known models.

Paths in comments are of vLLM 0.35's source. `tests/engines/vllm/test_model_sizes.py` compares the
models that vLLM can build on a CPU with their KV specs.
"""

import json

import pytest
import transformers

from kvfabric.base.errors import UsageError
from kvfabric.sizing.models.families import FAMILIES, WRAPPERS, defaults_of
from kvfabric.sizing.models.geometry import geometry_of, uniform_geometry
from tests.model_configs import FULL, MODELS, SLIDING, config, save

T = 131_072
FP8 = "float8_e4m3fn"
V4_COMPRESSORS = 21 * 8 * (2048 + 512) * 4 + 20 * 128 * 1024 * 4

# fmt: off
BYTES = {
    # model_executor/layers/attention/attention.py
    "Llama-3-70B": 80 * T * 2 * 8 * 128 * 2,
    "Qwen2.5-7B": 28 * T * 2 * 4 * 128 * 2,
    "Mistral-7B": 32 * 4096 * 2 * 8 * 128 * 2,
    "gpt-oss-120b": 18 * (T + 128) * 2 * 8 * 64 * 2,
    "Falcon-7B": 32 * T * 2 * 64 * 2,
    "Falcon-40B": 60 * T * 2 * 8 * 64 * 2,
    # model_executor/layers/attention/chunked_local_attention.py
    "Llama-4-Scout": (12 * T + 36 * 8192) * 2 * 8 * 128 * 2,
    # model_executor/models/gemma4.py and gemma3n.py
    "Gemma-4-26B-A4B": (25 * 1024 * 8 * 256 + 5 * T * 2 * 512) * 2 * 2,
    "Gemma-4-E2B": (12 * 512 * 256 + 3 * T * 512) * 2 * 2,
    "Gemma-3n-E4B": (16 * 512 + 4 * T) * 2 * 2 * 256 * 2,
    # model_executor/models/mimo_v2.py
    "MiMo-V2-Flash": (9 * T * 4 + 39 * 128 * 8) * (192 + 128) * 2,
    # model_executor/layers/attention/mla_attention.py and model_executor/models/deepseek_v2.py
    "Kimi-K2": 61 * T * 576 * 2,
    "DeepSeek-V3.2": 61 * T * (576 * 2 + 132),
    "GLM-5, sharing indexers": T * (78 * 576 * 2 + 21 * 132),
    # models/deepseek_v4/attention.py and compressor.py
    "DeepSeek-V4-Flash":
        (43 * 128 + 21 * T // 4 + 20 * T // 128) * 512 * 2 + 21 * T // 4 * 132 + V4_COMPRESSORS,
    # model_executor/layers/mamba/mamba_utils.py, with the dtypes of model_executor/models/config.py
    "Qwen3-Next-80B-A3B": 12 * T * 2 * 2 * 256 * 2 + 36 * (3 * 8192 + 32 * 128 * 128) * 2,
    "Qwen3.5-9B": 8 * T * 2 * 4 * 256 * 2 + 24 * (3 * 8192 * 2 + 32 * 128 * 128 * 4),
    "Kimi-Linear-48B-A3B": 7 * T * 576 * 2 + 20 * (3 * 3 * 4096 * 2 + 32 * 128 * 128 * 4),
    "Nemotron-H-8B": 4 * T * 2 * 8 * 128 * 2 + 24 * (3 * 10240 * 2 + 128 * 64 * 128 * 4),
    "Falcon-H1-7B": 44 * (T * 2 * 2 * 128 + 3 * 3584 + 24 * 128 * 256) * 2,
    "LFM2-1.2B": (6 * T * 2 * 8 * 64 + 10 * 2 * 2048) * 2,
    "MiniMax-M1": (10 * T * 2 * 8 * 128 + 70 * 64 * 128 * 128) * 2,
    # mamba1_state_shape, which that file had in earlier releases
    "Jamba-Mini": (4 * T * 2 * 8 * 128 + 28 * 8192 * (3 + 16)) * 2,
    "Mamba-2.8B": 64 * 5120 * (3 + 16) * 2,
}
# fmt: on


@pytest.fixture
def read(tmp_path):
    def read(model, **changes):
        content = MODELS[model] if isinstance(model, str) else model
        return geometry_of(save(tmp_path, {**content, **changes}))

    return read


@pytest.mark.parametrize("name", BYTES)
def test_the_state_of_a_long_prompt(read, name):
    assert read(name).bytes_for(T) == BYTES[name]


@pytest.mark.parametrize("name", MODELS)
def test_bytes_per_token_is_what_a_long_prompt_grows_by(read, name):
    geometry = read(name)
    assert geometry.bytes_for(2 * T) - geometry.bytes_for(T) == T * geometry.bytes_per_token


@pytest.mark.parametrize(
    "model_type", [name for name in FAMILIES if name in transformers.CONFIG_MAPPING]
)
@pytest.mark.parametrize("given", [{}, {"hidden_size": 3840, "num_attention_heads": 480}])
def test_a_family_has_the_defaults_that_transformers_gives_it(read, tmp_path, model_type, given):
    if model_type == "nemotron_h":
        given = {"hybrid_override_pattern": "ME*-", **given}
    if model_type == "mamba2" and given:
        given = {"hidden_size": 2048, "num_heads": 64}
    transformers.AutoConfig.for_model(model_type, **given).save_pretrained(tmp_path / "saved")
    saved = geometry_of(str(tmp_path / "saved"))
    bare = read({"model_type": model_type, **given})
    assert (bare.states, bare.weights) == (saved.states, saved.weights)


@pytest.mark.parametrize(
    "wrapper", [name for name in WRAPPERS if name in transformers.CONFIG_MAPPING]
)
def test_a_multimodal_model_keeps_what_its_language_model_keeps(tmp_path, wrapper):
    whole = transformers.AutoConfig.for_model(wrapper)
    whole.save_pretrained(tmp_path / "whole")
    text = whole.get_text_config()
    text.use_bidirectional_attention = None  # PaliGemma sets it, and keeps KV all the same
    text.save_pretrained(tmp_path / "text")
    assert geometry_of(str(tmp_path / "whole")).states == geometry_of(str(tmp_path / "text")).states


def test_a_sparse_text_config_takes_its_wrappers_dtype_and_its_familys_defaults(read):
    text = {"num_hidden_layers": 34, "hidden_size": 2560, "sliding_window": 1024}
    geometry = read({"model_type": "gemma3", "text_config": text, "torch_dtype": "float32"})
    assert geometry.bytes_for(T) == (29 * 1024 + 5 * T) * 2 * 4 * 256 * 4
    assert geometry.assumed == ("num_attention_heads", "num_key_value_heads")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 20}),
        ("gemma3_text", {"sliding_window_pattern": 3}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ("gemma4_text", {"num_global_key_value_heads": 1, "num_hidden_layers": 8}),
        ("deepseek_v4", {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]}),
        ("glm_moe_dsa", {"num_hidden_layers": 4, "index_topk_pattern": "FSSF"}),
        ("lfm2", {"full_attn_idxs": [2, 5]}),
        ("nemotron_h", {"hybrid_override_pattern": "M-M*E"}),
        ("qwen3_next", {"full_attention_interval": 3}),
    ],
)
def test_old_keys_mean_what_transformers_rewrites_them_to(read, tmp_path, model_type, settings):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path / "saved")
    saved = geometry_of(str(tmp_path / "saved"))
    assert read({"model_type": model_type, **settings}).states == saved.states


@pytest.mark.parametrize(
    ("name", "total"),
    [
        ("Llama-3-70B", BYTES["Llama-3-70B"] // 2),
        ("Kimi-K2", BYTES["Kimi-K2"] // 2),
        ("Qwen3-Next-80B-A3B", BYTES["Qwen3-Next-80B-A3B"] - 12 * T * 2 * 2 * 256),
        # DS_MLA_STATE_CONTENT_BYTES in v1/kv_cache_interface.py
        ("DeepSeek-V3.2", 61 * T * (656 + 132)),
    ],
)
def test_fp8_shrinks_the_kv_but_neither_recurrent_state_nor_indexers(read, name, total):
    assert read(name).with_dtype(FP8).bytes_for(T) == total


@pytest.mark.parametrize(
    "quantization",
    [{"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, {"kv_cache_quant_algo": "FP8"}],
)
def test_a_checkpoint_may_ask_for_its_kv_in_fp8(read, quantization):
    assert read("Llama-3-70B", quantization_config=quantization).dtype == FP8


def test_modelopts_own_file_is_read_unless_the_config_has_a_quantization(read, tmp_path):
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    content = {"producer": {"name": "modelopt"}, "quantization": settings}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(content))
    geometry = read("Llama-3-70B")
    assert geometry.dtype == FP8
    assert geometry.weights.bytes == pytest.approx(72.7e9, rel=0.01)
    assert read("Llama-3-70B", quantization_config={"quant_method": "fp8"}).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("name", "tp", "per_gpu"),
    [
        ("Llama-3-70B", 4, BYTES["Llama-3-70B"] // 4),
        ("Llama-3-70B", 16, BYTES["Llama-3-70B"] // 8),
        ("DeepSeek-V3.2", 8, BYTES["DeepSeek-V3.2"]),
        ("DeepSeek-V4-Flash", 8, BYTES["DeepSeek-V4-Flash"]),
        ("Qwen3-Next-80B-A3B", 4, 12 * T * 2 * 256 * 2 + 36 * (3 * 2048 + 8 * 128 * 128) * 2),
    ],
)
def test_heads_are_split_over_gpus_until_each_has_one(read, name, tp, per_gpu):
    assert read(name).bytes_per_gpu(T, tp) == per_gpu


def over_tokens(rows_read):
    """Sum the rows that each of 20,000 queries reads, given how many tokens it may see."""
    return sum(rows_read(seen) for seen in range(1, 20_001))


@pytest.mark.parametrize(
    ("name", "flops_of_a_query"),
    [
        ("Llama-3-70B", lambda seen: 80 * 4 * 64 * 128 * seen),
        ("gpt-oss-120b", lambda seen: 18 * 4 * 64 * 64 * (seen + min(seen, 128))),
        ("Llama-4-Scout", lambda seen: 4 * 40 * 128 * (12 * seen + 36 * ((seen - 1) % 8192 + 1))),
        ("Gemma-3n-E4B", lambda seen: 4 * 8 * 256 * (7 * seen + 28 * min(seen, 512))),
        ("DeepSeek-V3", lambda seen: 61 * 2 * 128 * (192 + 128) * seen),
        ("DeepSeek-V3.2", lambda seen: 61 * 2 * (128 * 1088 * min(seen, 2048) + 64 * 128 * seen)),
        (
            "DeepSeek-V4-Flash",
            lambda seen: (
                4 * 64 * 512 * (43 * min(seen, 128) + 21 * min(seen / 4, 512) + 20 * seen / 128)
                + 21 * 2 * 64 * 128 * seen / 4
            ),
        ),
        ("Qwen3-Next-80B-A3B", lambda seen: 12 * 4 * 16 * 256 * seen),
        ("Mamba-2.8B", lambda seen: 0),
    ],
)
def test_attention_flops_are_the_sum_over_the_queries(read, name, flops_of_a_query):
    assert read(name).attention_flops(20_000) == pytest.approx(over_tokens(flops_of_a_query))


@pytest.mark.parametrize(
    ("name", "billions", "active_billions"),
    [
        ("Llama-3-70B", 70.6, 70.6),
        ("Llama-4-Scout", 109, 17),
        ("Mixtral-8x7B", 46.7, 12.9),
        ("DeepSeek-V3", 671, 37),
        ("DeepSeek-V4-Flash", 284, 13),
        ("Kimi-K2", 1040, 32),
        ("Kimi-Linear-48B-A3B", 48, 3),
        ("Qwen3-235B-A22B", 235, 22),
        ("Qwen3-Next-80B-A3B", 80, 3.3),
        ("gpt-oss-120b", 117, 5.1),
        ("Jamba-Mini", 52, 12),
        ("MiniMax-M1", 456, 45.9),
        ("MiMo-V2-Flash", 309, 15),
        ("Mamba-2.8B", 2.8, 2.8),
    ],
)
def test_the_weights_are_near_their_published_number(read, name, billions, active_billions):
    weights = read(name).weights
    assert weights.parameters == pytest.approx(billions * 1e9, rel=0.03)
    assert weights.active_parameters == pytest.approx(active_billions * 1e9, rel=0.1)
    assert weights.bytes == 2 * weights.parameters


INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32, "type": "int"}}},
}


@pytest.mark.parametrize(
    ("name", "quantization", "gigabytes"),
    [
        ("DeepSeek-V3", {"quant_method": "fp8"}, 673),
        ("gpt-oss-120b", {"quant_method": "mxfp4"}, 65.3),
        ("Llama-3-70B", {"quant_method": "awq", "bits": 4, "group_size": 128}, 39.8),
        ("Llama-3-70B", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, 42.7),
        ("Kimi-K2", {**INT4, "ignore": ["lm_head", "re:.*self_attn.*"]}, 594),
        ("Llama-3-70B", {**INT4, "ignore": ["re:.*self_attn.*"]}, 60.1),
        ("DeepSeek-V4-Flash", {"quant_method": "fp8", "expert_dtype": "fp4"}, 156),
    ],
)
def test_quantized_weights_take_fewer_bytes(read, name, quantization, gigabytes):
    weights = read(name, quantization_config=quantization).weights
    assert weights.bytes == pytest.approx(gigabytes * 1e9, rel=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization_config": {"quant_method": "new"}},
        {"quantization_config": {"quant_method": "modelopt", "quant_algo": "new"}},
        {"quantization_config": {"quant_method": "modelopt"}},
        {"vocab_size": None},
    ],
)
def test_weights_that_cannot_be_told_are_none_and_the_state_is_still_known(read, changes):
    geometry = read("Llama-3-70B", **changes)
    assert (geometry.weights, geometry.bytes_for(T)) == (None, BYTES["Llama-3-70B"])


def test_whole_numbers_may_be_written_with_a_point(read):
    ratios = [float(ratio) for ratio in MODELS["DeepSeek-V4-Flash"]["compress_ratios"]]
    geometry = read("DeepSeek-V4-Flash", num_hidden_layers=43.0, compress_ratios=ratios)
    assert geometry.bytes_for(T) == BYTES["DeepSeek-V4-Flash"]


def test_benchmarks_get_the_layers_with_kv_and_their_commonest_size(read):
    assert uniform_geometry(80, 8, 128).as_uniform() == (80, 4096)
    assert read("Gemma-4-E2B").as_uniform() == (15, 1024)
    assert read("DeepSeek-V3.2").as_uniform() == (61, 1152)
    with pytest.raises(UsageError, match="no KV"):
        read("Mamba-2.8B").as_uniform()


@pytest.mark.parametrize(
    ("model", "changes", "named"),
    [
        (config("new_model", 2, 64, 2, 2), {}, "new_model"),
        ({"model_type": "new_vl", "text_config": MODELS["Llama-3-70B"]}, {}, "new_vl"),
        ({"model_type": "llava", "text_config": {"model_type": "new_model"}}, {}, "new_model"),
        ({"model_type": "t5", "is_encoder_decoder": True}, {}, "an encoder and a decoder"),
        ("Llama-3-70B", {"kv_lora_rank": 512}, "kv_lora_rank"),
        ("Llama-3-70B", {"v_head_dim": 64}, "v_head_dim"),
        ("Llama-3-70B", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("Llama-3-70B", {"layer_types": [FULL, "linear_attention"] * 40}, "linear_attention"),
        ("Llama-3-70B", {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "NVFP4"),
        ("GPT-2", {"add_cross_attention": True}, "add_cross_attention"),
        ("DeepSeek-V3", {"sliding_window": 128}, "sliding_window"),
        ("DeepSeek-V4-Flash", {"compress_ratios": [16] * 43}, "16 in compress_ratios"),
        ("Gemma-4-E2B", {"per_layer_config": {"04": {"skip": ["attention"]}}}, "skip"),
        ("Kimi-Linear-48B-A3B", {"dsa_config": {"index_topk": 2048}}, "dsa_config"),
        ("MiniMax-M2", {"attn_type_list": [0] * 62}, "0 in attn_type_list"),
        ("Nemotron-H-8B", {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(read, model, changes, named):
    with pytest.raises(UsageError, match=f"{named}.*--layers, --kv-heads and --head-dim"):
        read(model, **changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": None}, "no model_type"),
        ({"model_type": ["llama"]}, "model_type is .* must be a name"),
        ({"model_type": "gemma3", "text_config": "yes"}, "text_config .* a JSON object"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_hidden_layers": "80"}, 'num_hidden_layers is "80"'),
        ({"num_hidden_layers": True}, "num_hidden_layers is true"),
        ({"num_hidden_layers": None}, "no num_hidden_layers"),
        ({"head_dim": 12.5}, "head_dim is 12.5"),
        ({"head_dim": float("nan")}, "head_dim is NaN"),
        ({"hidden_size": 8}, "at least num_attention_heads"),
        ({"num_key_value_heads": 7}, "must divide"),
        ({"sliding_window": -5}, "sliding_window is -5"),
        ({"layer_types": [FULL] * 3}, "lists 3 layers"),
        ({"layer_types": [SLIDING] * 80}, "no sliding_window"),
        ({"torch_dtype": "float17"}, 'torch_dtype is "float17"'),
        ({"is_causal": False}, "keeps no KV"),
    ],
)
def test_an_absurd_value_is_named(read, changes, cause):
    with pytest.raises(UsageError, match=cause):
        read("Llama-3-70B", **changes)


@pytest.mark.parametrize("name", MODELS)
def test_no_value_of_any_key_gives_an_error_of_another_type(read, name):
    keys = {*MODELS[name], *defaults_of(MODELS[name]["model_type"]), "layer_types"}
    for key in keys:
        for value in (None, 0, -1, "x", [[]], {"a": 1}):
            try:
                geometry = read(name, **{key: value})
            except UsageError as error:
                assert "cannot size" in str(error)
            else:
                assert geometry.bytes_for(T) > 0, (key, value)
