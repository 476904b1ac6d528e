"""How many weights a model has in its MLPs and experts. Each function sums over all layers."""

from typing import NamedTuple

from kvfabric.sizing.models.config import Config
from kvfabric.sizing.models.hybrids import nemotron_h_pattern


class FeedForward(NamedTuple):
    """Counts of weights, apart by whether a token passes through all of them."""

    dense: int = 0
    experts: int = 0
    active_experts: int = 0
    lookups: int = 0
    """Tables of embeddings that single layers have."""


def gated(config: Config) -> FeedForward:
    """Count MLPs of three matrices, as in Llama, and any experts that take their place."""
    layers = len(config.layer_indices())
    sparse_layers = _sparse_layers(config)
    counts = _experts(config, sparse_layers) if sparse_layers else FeedForward()
    if sparse_layers == layers:
        return counts
    width = config.amount("intermediate_size_mlp") or config.count("intermediate_size")
    dense = (layers - sparse_layers) * 3 * config.count("hidden_size") * width
    return counts._replace(dense=counts.dense + dense)


def plain(config: Config) -> FeedForward:
    """Count MLPs of two matrices, as in GPT-2."""
    hidden = config.count("hidden_size")
    width = config.count("intermediate_size", 4 * hidden)
    return FeedForward(len(config.layer_indices()) * 2 * hidden * width)


def absent(config: Config) -> FeedForward:
    """Count nothing, for a model like Mamba that has no MLPs."""
    return FeedForward()


def granite_hybrid(config: Config) -> FeedForward:
    """Count Granite 4, where a model without experts keeps only the shared one."""
    if config.amount("num_experts"):
        return gated(config)
    width = config.count("shared_expert_intermediate_size")
    return gated(config.overridden(intermediate_size=width))


def lfm2(config: Config) -> FeedForward:
    """Count LFM2, which states the width of an ungated MLP of about the same size."""
    width = config.amount("block_ff_dim") or config.count("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
    return gated(config.overridden(intermediate_size=width))


def gemma(config: Config) -> FeedForward:
    """Count Gemma 3n or 4, which have embeddings for each layer, and experts beside the MLPs."""
    hidden = config.count("hidden_size")
    layers = len(config.layer_indices())
    if isinstance(config.get("intermediate_size"), list):
        widths = config.numbers("intermediate_size") or []
    else:
        widths = [config.count("intermediate_size")] * layers
    if config.flag("use_double_wide_mlp"):
        widths = widths + widths[layers - config.amount("num_kv_shared_layers") :]
    inputs = layers * config.amount("hidden_size_per_layer_input")
    counts = _experts(config, layers) if config.flag("enable_moe_block") else FeedForward()
    return counts._replace(
        dense=counts.dense + 3 * hidden * (sum(widths) + inputs),
        lookups=inputs * config.amount("vocab_size_per_layer_input"),
    )


def nemotron_h(config: Config) -> FeedForward:
    """Count Nemotron-H, whose MLPs and experts have two matrices, and are layers of their own."""
    pattern = nemotron_h_pattern(config)
    counts = _experts(config, pattern.count("E"), 2) if "E" in pattern else FeedForward()
    dense = pattern.count("-") * 2 * config.count("hidden_size") * config.count("intermediate_size")
    return counts._replace(dense=counts.dense + dense)


def _experts(config: Config, layers: int, matrices: int = 3) -> FeedForward:
    """Count the routers, the shared experts and the routed experts of that many layers."""
    hidden = config.count("hidden_size")
    experts = config.count("num_experts")
    chosen = min(config.count("num_experts_per_tok"), experts)
    width = config.amount("moe_intermediate_size") or config.count("intermediate_size")
    shared_width = config.amount("shared_expert_intermediate_size")
    shared_width = shared_width or config.amount("n_shared_experts") * width
    latent = config.amount("moe_latent_size")
    one_of_each_layer = layers * matrices * (latent or hidden) * width
    return FeedForward(
        dense=layers * hidden * (experts + matrices * shared_width + 2 * latent),
        experts=experts * one_of_each_layer,
        active_experts=chosen * one_of_each_layer,
    )


def _sparse_layers(config: Config) -> int:
    """Count the layers that have experts, from whichever key the family uses to place them."""
    if not config.amount("num_experts"):
        return 0
    meanings = {"dense": False, "sparse": True, "moe": True, "hash_moe": True}
    listed = config.per_layer("mlp_layer_types", meanings)
    if listed:
        return sum(listed)
    if isinstance(config.get("moe_layer_freq"), list):
        return sum(config.per_layer("moe_layer_freq", {0: False, 1: True}))
    indices = config.numbers("moe_layers")
    if indices is not None:
        return len(set(indices) & set(config.layer_indices()))
    step = config.count("decoder_sparse_step", config.count("expert_layer_period", 1))
    first = max(config.amount("first_k_dense_replace"), step - 1)
    dense = config.numbers("mlp_only_layers") or []
    return sum(index not in dense for index in config.layer_indices()[first::step])
