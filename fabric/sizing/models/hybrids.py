"""Which layers are recurrent and which have attention, in the families with recurrent layers.

Each function returns a mixer for each layer.
"""

from kvfabric.sizing.models import attention, recurrent
from kvfabric.sizing.models.config import Config
from kvfabric.sizing.models.decoders import all_but_every
from kvfabric.sizing.models.states import Mixer

_IS_RECURRENT = {
    "linear_attention": True,
    "mamba": True,
    "full_attention": False,
    "attention": False,
}
_NEMOTRON_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def qwen3_next(config: Config) -> list[Mixer]:
    """Describe Qwen3-Next, where most layers are Gated DeltaNet."""
    return _delta_net_hybrid(config, recurrent.gated_delta_net(config))


def qwen3_5(config: Config) -> list[Mixer]:
    """Describe Qwen3.5, which is like Qwen3-Next, but names the dtype of its state."""
    state_bytes = recurrent.state_bytes_of(config, "mamba_ssm_dtype")
    return _delta_net_hybrid(config, recurrent.gated_delta_net(config, state_bytes))


def olmo_hybrid(config: Config) -> list[Mixer]:
    """Describe OLMo Hybrid, whose Gated DeltaNet takes missing sizes from its attention."""
    heads = config.count("num_attention_heads")
    k_heads = config.count("linear_num_key_heads", heads)
    k_dim = config.count("linear_key_head_dim", 3 * config.count("hidden_size") // 4 // k_heads)
    linear = config.overridden(
        linear_num_key_heads=k_heads,
        linear_num_value_heads=config.count("linear_num_value_heads", heads),
        linear_key_head_dim=k_dim,
        linear_value_head_dim=config.count("linear_value_head_dim", 2 * k_dim),
    )
    return _delta_net_hybrid(config, recurrent.gated_delta_net(linear))


def kimi_linear(config: Config) -> list[Mixer]:
    """Describe Kimi Linear, which mixes Kimi Delta Attention with latent attention."""
    numbered = config.section("linear_attn_config").numbers("kda_layers")
    if numbered is None:
        by_default = [index == 0 or index % 4 > 0 for index in config.layer_indices()]
    else:
        by_default = [index + 1 in numbered for index in config.layer_indices()]
    return _mix(config, by_default, recurrent.kimi_delta(config), attention.latent(config))


def minimax(config: Config) -> list[Mixer]:
    """Describe MiniMax-Text-01 or M1, which mix lightning attention with full attention."""
    alternating = [index % 2 > 0 for index in config.layer_indices()]
    by_default = config.per_layer("attn_type_list", {0: True, 1: False}) or alternating
    lightning = recurrent.lightning(config, attention.head_dim_of(config))
    return _mix(config, by_default, lightning, attention.grouped(config))


def minimax_m2(config: Config) -> list[Mixer]:
    """Describe MiniMax-M2, which still lists its layers, although all have full attention."""
    config.per_layer("attn_type_list", {1: None})
    return [attention.grouped(config) for _ in config.layer_indices()]


def lfm2(config: Config) -> list[Mixer]:
    """Describe LFM2, where most layers are short convolutions."""
    attending = config.numbers("full_attn_idxs")
    by_default = [
        attending is not None and index not in attending for index in config.layer_indices()
    ]
    names = {"conv": True, "full_attention": False}
    return _mix(config, by_default, recurrent.short_conv(config), attention.grouped(config), names)


def jamba(config: Config) -> list[Mixer]:
    """Describe Jamba, which has one attention layer in each period of Mamba layers."""
    period = config.count("attn_layer_period")
    offset = config.amount("attn_layer_offset")
    if offset >= period:
        config.reject("attn_layer_offset", "less than attn_layer_period")
    by_default = [index % period != offset for index in config.layer_indices()]
    linear = recurrent.mamba1(config, _expanded(config))
    return _mix(config, by_default, linear, attention.grouped(config))


def granite_hybrid(config: Config) -> list[Mixer]:
    """Describe Granite 4 or Bamba, whose layers are Mamba-2 unless they are listed as attention."""
    attending = config.numbers("attn_layer_indices") or []
    by_default = [index not in attending for index in config.layer_indices()]
    linear = recurrent.mamba2(config, _expanded(config))
    return _mix(config, by_default, linear, attention.grouped(config))


def falcon_h1(config: Config) -> list[Mixer]:
    """Describe Falcon-H1, where each layer runs attention and Mamba-2 side by side."""
    config.per_layer("layer_types", {"hybrid": None})
    channels = config.count("mamba_d_ssm", _expanded(config))
    both = attention.grouped(config) + recurrent.mamba2(config, channels)
    return [both for _ in config.layer_indices()]


def nemotron_h(config: Config) -> list[Mixer]:
    """Describe Nemotron-H, where a layer is Mamba-2, attention or a stateless MLP."""
    channels = config.count("mamba_n_heads") * config.count("mamba_head_dim")
    state_bytes = recurrent.state_bytes_of(config, "mamba_ssm_cache_dtype")
    mixers = {"M": recurrent.mamba2(config, channels, state_bytes), "*": attention.grouped(config)}
    return [mixers.get(letter, Mixer()) for letter in nemotron_h_pattern(config)]


def nemotron_h_pattern(config: Config) -> list[str]:
    """Return a letter for each layer. As in transformers, `num_hidden_layers` has no say."""
    letters = {letter: letter for letter in _NEMOTRON_LETTERS.values()}
    by_letter = config.entries("hybrid_override_pattern", letters)
    pattern = config.entries("layer_types", _NEMOTRON_LETTERS) or by_letter
    if not pattern:
        config.fail("its config.json gives neither hybrid_override_pattern nor layers_block_type")
    return pattern


def mamba(config: Config) -> list[Mixer]:
    """Describe Mamba or Falcon Mamba, which have no attention."""
    config.per_layer("layer_types", {"mamba": None, "linear_attention": None})
    channels = config.count("intermediate_size", _expanded(config))
    return [recurrent.mamba1(config, channels) for _ in config.layer_indices()]


def mamba2(config: Config) -> list[Mixer]:
    """Describe Mamba-2, which has no attention."""
    config.accept("head_dim")
    config.per_layer("layer_types", {"mamba": None, "linear_attention": None})
    return [recurrent.mamba2(config, _expanded(config)) for _ in config.layer_indices()]


def _expanded(config: Config) -> int:
    return config.count("mamba_expand") * config.count("hidden_size")


def _delta_net_hybrid(config: Config, linear: Mixer) -> list[Mixer]:
    by_default = all_but_every(config, config.count("full_attention_interval", 4))
    return _mix(config, by_default, linear, attention.grouped(config))


def _mix(
    config: Config,
    by_default: list[bool],
    linear: Mixer,
    attending: Mixer,
    names: dict[str, bool] = _IS_RECURRENT,
) -> list[Mixer]:
    """Give `linear` to the layers that `layer_types`, or else `by_default`, marks as recurrent."""
    marks = config.per_layer("layer_types", names) or by_default
    return [linear if is_recurrent else attending for is_recurrent in marks]
