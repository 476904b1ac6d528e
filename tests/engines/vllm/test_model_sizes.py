"""The sizes that `kvfabric plan` gives, against the KV specs of models that vLLM builds.

The models are built on the meta device, and never run.
"""

import math
import os
from unittest import mock

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateDtypeCalculator,
    MambaStateShapeCalculator,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.kv_cache_interface import MambaSpec

from kvfabric.sizing.models.geometry import geometry_of
from kvfabric.sizing.models.states import Kind
from tests.model_configs import MODELS, save

# vLLM has dropped the first three, and the others import torchvision and CUTLASS.
UNBUILDABLE = {"Jamba-Mini", "Mamba-2.8B", "MiniMax-M1", "Qwen3.5-9B", "Kimi-Linear-48B-A3B"}
# These settings change no size. vLLM reads them, or needs them so on a CPU.
FOR_VLLM = {
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * 35},
    "kimi_k2": {"architectures": ["DeepseekV3ForCausalLM"], "auto_map": {}},
    "lfm2": {"block_dim": 2048, "block_ffn_dim_multiplier": 1.0},
    "mimo_v2_flash": {"layernorm_epsilon": 1e-5},
    "minimax_m2": {"scoring_func": "sigmoid"},
    "olmo_hybrid": {"linear_allow_neg_eigval": False},
}
LAYERS = 8


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Return a function that gives a folder's KV specs and its number of weights."""
    pytest.importorskip("vllm", minversion="0.35")
    from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    # A CPU has no CUDA events and no sparse kernel. Building a model only asks for them.
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: None)
    choose_backend = CpuPlatform.get_attn_backend_cls

    def dense_backend_as_sparse(selected_backend, attn_selector_config, **more):
        dense = attn_selector_config._replace(use_sparse=False)
        name = choose_backend(selected_backend, dense, **more)
        if attn_selector_config.use_sparse:
            monkeypatch.setattr(resolve_obj_by_qualname(name).get_impl_cls(), "is_sparse", True)
        return name

    monkeypatch.setattr(CpuPlatform, "get_attn_backend_cls", staticmethod(dense_backend_as_sparse))

    def build(folder):
        config = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            enable_prefix_caching=False,
            max_model_len=1024,
        ).create_engine_config()
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
            with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
                model = initialize_model(config)
            layers = get_kv_cache_layer_configs(config)
        return layers.values(), sum(weight.numel() for weight in model.parameters())

    selector._cached_get_attn_backend.cache_clear()
    with mock.patch.dict(os.environ):  # vLLM sets variables, which later servers would inherit
        yield build
    selector._cached_get_attn_backend.cache_clear()
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def for_vllm(content):
    """Name a model's class, and cut it down to a few layers unless its keys count them."""
    model_type = content["model_type"]
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    content = {**content, "architectures": [architecture], **FOR_VLLM.get(model_type, {})}
    lists_layers = any(isinstance(value, list) and len(value) > 1 for value in content.values())
    if "num_hidden_layers" in content and not lists_layers:
        content["num_hidden_layers"] = LAYERS
    return content


def tokens_kept(layer, tokens):
    settings = layer.manager_config.params
    windows = [getattr(settings, name, None) for name in ("sliding_window", "attention_chunk_size")]
    return min(filter(None, [tokens, *windows]))


def in_rows(layer, tokens):
    spec = layer.spec
    if isinstance(spec, MambaSpec):
        return spec.state_content_size_bytes
    rows = tokens_kept(layer, tokens) // spec.tokens_per_state
    return rows * spec.num_heads * spec.state_content_size_bytes


def in_pages(layer, tokens):
    spec = layer.spec
    if isinstance(spec, MambaSpec):
        return spec.page_size_bytes
    return math.ceil(tokens_kept(layer, tokens) / spec.block_size) * spec.page_size_bytes


@pytest.mark.parametrize("name", [name for name in MODELS if name not in UNBUILDABLE])
def test_the_sizes_are_those_of_the_model_that_vllm_builds(name, build, tmp_path):
    folder = save(tmp_path / "model", for_vllm(MODELS[name]))
    layers, parameters = build(folder)
    geometry = geometry_of(folder)
    if name == "DeepSeek-V4-Flash":  # the CPU's backend keeps its KV only in fp8
        geometry = geometry.with_dtype("float8_e4m3fn")

    for tokens in (200, 5000, 131_072):
        rows = sum(in_rows(layer, tokens) for layer in layers)
        # vLLM widens Cohere's window by one token.
        assert geometry.bytes_for(tokens) == pytest.approx(rows, rel=0.0005)
    for tokens in (2048, 8192, 131_072):
        pages = sum(in_pages(layer, tokens) for layer in layers)
        print(f"{name}, {tokens:,} tokens: {geometry.bytes_for(tokens) / pages - 1:+.2%}")
        assert geometry.bytes_for(tokens) == pytest.approx(pages, rel=0.05)
    assert geometry.weights.parameters == pytest.approx(parameters, rel=0.03)


@pytest.mark.parametrize("tp", [2, 8, 16])
def test_mamba_2_is_split_over_gpus_as_vllm_splits_it(tp, tmp_path):
    shapes = MambaStateShapeCalculator.mamba2_state_shape(
        tp, intermediate_size=8192, n_groups=8, num_heads=128, head_dim=64, state_size=128,
        conv_kernel=4,
    )  # fmt: skip
    geometry = geometry_of(save(tmp_path, MODELS["Mamba-Codestral-7B"]))
    assert geometry.bytes_per_gpu(1000, tp) == 64 * 2 * sum(map(math.prod, shapes))


@pytest.mark.parametrize("tp", [1, 8])
@pytest.mark.parametrize(
    ("name", "mixer", "sizes", "dtypes_asked"),
    [
        ("Qwen3.5-9B", "gated_delta_net", (16, 32, 128, 128, 4), ("auto", "float32")),
        ("Kimi-Linear-48B-A3B", "kda", (32, 128), ("auto", "auto")),
    ],
)
def test_a_recurrent_layer_that_a_cpu_cannot_build_has_vllms_shapes(
    name, mixer, sizes, dtypes_asked, tp, tmp_path
):
    shapes = getattr(MambaStateShapeCalculator, f"{mixer}_state_shape")(tp, *sizes)
    dtypes_of = getattr(MambaStateDtypeCalculator, f"{mixer}_state_dtype")
    tensors = zip(shapes, dtypes_of(torch.bfloat16, *dtypes_asked), strict=True)
    states = geometry_of(save(tmp_path, MODELS[name])).states
    (state,) = [state for state in states if state.kind is Kind.RECURRENT]
    expected = sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
    assert state.bytes_for(1000, 2, tp) == expected
