"""How many bits a checkpoint's `quantization_config` gives to weights and to the KV."""

import re
import statistics
from typing import NamedTuple

from kvfabric.sizing.models.config import Config, shown

UNQUANTIZED_BITS = 16.0  # vLLM loads a float32 checkpoint in 16 bits too
_MXFP4_BITS = 4 + 8 / 32
_NVFP4_BITS = 4 + 8 / 16
_SKIP_LISTS = "ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers"
# This matches a skip list's entry for all the attention of a language model's layer.
_ATTENTION = re.compile(r"(?!.*(vis|audio|mtp)).*self_attn(\W*|.*q(_b)?_proj\W*)")


class Bits(NamedTuple):
    """The bits of one weight, with its share of the scales. Embeddings are not quantized."""

    mlps: float
    """The routed experts, in a model that has any."""
    others: float


def weight_bits(config: Config) -> Bits:
    """Return the size of the weights, or raise a UsageError if the method is not understood."""
    quantization = config.section("quantization_config")
    if not quantization.given:
        return Bits(UNQUANTIZED_BITS, UNQUANTIZED_BITS)
    if quantization.get("quant_method") == "mxfp4":
        return Bits(_MXFP4_BITS, UNQUANTIZED_BITS)
    if _unnested(quantization).get("quant_algo") == "MIXED_PRECISION":
        return _mixed_bits(_unnested(quantization))
    bits = _bits_of(quantization)
    has_fp4_experts = "fp4" in (config.get("expert_dtype"), quantization.get("expert_dtype"))
    return Bits(
        mlps=_MXFP4_BITS if has_fp4_experts else bits,
        others=UNQUANTIZED_BITS if _skips_attention(quantization) else bits,
    )


def has_fp8_kv(config: Config) -> bool:
    """Tell whether the checkpoint asks for KV in fp8, which vLLM then uses by default."""
    quantization = _unnested(config.section("quantization_config"))
    for key in ("kv_cache_scheme", "kv_cache_quant_algo"):
        scheme = quantization.get(key)
        if not scheme:
            continue
        if isinstance(scheme, dict):
            is_fp8 = scheme.get("num_bits") == 8 and scheme.get("type") == "float"
        else:
            is_fp8 = scheme in ("FP8", "fp8")
        if not is_fp8:
            config.refuse(f"{key} {shown(scheme)}")
        return True
    return False


def _unnested(quantization: Config) -> Config:
    """ModelOpt may put its settings one level further down."""
    nested = quantization.section("quantization")
    return nested if nested.given else quantization


def _bits_of(quantization: Config) -> float:
    method = quantization.get("quant_method") or quantization.section("producer").get("name")
    if method in ("fp8", "fbgemm_fp8"):
        return 8
    if method in ("awq", "gptq", "auto-round"):
        return _with_scales(quantization, "bits")
    if method == "bitsandbytes":
        if not quantization.flag("load_in_4bit"):
            return 8
        scale_bits = 8 if quantization.flag("bnb_4bit_use_double_quant") else 32
        return 4 + scale_bits / 64
    if method == "compressed-tensors":
        groups = quantization.section("config_groups")
        weights = [groups.section(name).section("weights") for name in groups.given]
        sizes = {_with_scales(each, "num_bits") for each in weights}
        if len(sizes) == 1:
            return sizes.pop()
    if method == "modelopt":
        return _modelopt_bits(_unnested(quantization))
    quantization.fail(f"the weights of quant_method {shown(method)} are not understood")


def _modelopt_bits(scheme: Config) -> float:
    algorithm = scheme.get("quant_algo")
    if algorithm not in ("FP8", "NVFP4", "W4A16_NVFP4"):
        scheme.fail(f"the weights of quant_algo {shown(algorithm)} are not understood")
    return 8 if algorithm == "FP8" else _NVFP4_BITS


def _mixed_bits(quantization: Config) -> Bits:
    """ModelOpt lists each quantized layer with its own algorithm. Their sizes count as equal."""
    layers = quantization.section("quantized_layers")
    if not layers.given:
        quantization.fail("its quant_algo is MIXED_PRECISION, but it has no quantized_layers")
    bits = {name: _modelopt_bits(layers.section(name)) for name in layers.given}
    experts = [name for name in bits if ".experts" in name]
    mlps = set(experts or (name for name in bits if ".mlp." in name))
    groups = [bits[name] for name in mlps], [bits[name] for name in bits.keys() - mlps]
    return Bits(*(statistics.fmean(each or [UNQUANTIZED_BITS]) for each in groups))


def _with_scales(scheme: Config, key: str) -> float:
    group = scheme.count("group_size", -1, least=-1)  # -1 means one scale for a whole channel
    scale_bits = 8 if scheme.get("type") == "float" else 16
    return scheme.count(key) + (scale_bits / group if group > 0 else 0)


def _skips_attention(quantization: Config) -> bool:
    """Tell whether attention is left alone, as in checkpoints that quantize only their experts."""
    lists = [_unnested(quantization).get(key) for key in _SKIP_LISTS]
    names = [name for names in lists if isinstance(names, list) for name in names]
    return any(_ATTENTION.fullmatch(str(name)[:200]) for name in names)
