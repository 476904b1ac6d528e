"""What one recurrent layer keeps. The shapes are those of vLLM's `MambaStateShapeCalculator`."""

import math

from kvfabric.sizing.models.config import Config
from kvfabric.sizing.models.states import FixedState, Kind, Mixer, Shards

# vLLM runs a model in 16 bits unless told otherwise, and --kv-cache-dtype does not reach these.
_VALUE_BYTES = 2
_STATE_DTYPES = {"auto": _VALUE_BYTES, "float16": 2, "bfloat16": 2, "float32": 4}


def state_bytes_of(config: Config, key: str) -> int:
    """Return the size of a value of the recurrent state, in a family where a key sets its dtype."""
    return config.choice(key, _STATE_DTYPES, _VALUE_BYTES)


def mamba1(config: Config, channels: int) -> Mixer:
    """Describe a Mamba layer, which keeps a state and its last few inputs for each channel."""
    hidden = config.count("hidden_size")
    state_size = config.count("mamba_d_state")
    inputs_kept = config.count("mamba_d_conv") - 1
    step_rank = math.ceil(hidden / 16)
    return _mixer(
        channels * (3 * hidden + 2 * step_rank + 3 * state_size),
        Shards(channels, (inputs_kept + state_size) * _VALUE_BYTES),
    )


def mamba2(config: Config, channels: int, state_bytes: int = _VALUE_BYTES) -> Mixer:
    """Describe a Mamba-2 layer, whose convolution also covers B and C of each group."""
    heads = config.count("mamba_n_heads")
    groups = config.count("mamba_n_groups")
    state_size = config.count("mamba_d_state")
    input_bytes = (config.count("mamba_d_conv") - 1) * _VALUE_BYTES
    return _mixer(
        config.count("hidden_size") * (3 * channels + 2 * groups * state_size + heads),
        Shards(channels, input_bytes + state_size * state_bytes),
        Shards(groups, 2 * state_size * input_bytes),
    )


def gated_delta_net(config: Config, state_bytes: int = _VALUE_BYTES) -> Mixer:
    """Describe a Gated DeltaNet layer, which keeps a matrix for each head of values."""
    k_heads = config.count("linear_num_key_heads")
    v_heads = config.count("linear_num_value_heads")
    k_dim = config.count("linear_key_head_dim")
    v_dim = config.count("linear_value_head_dim")
    input_bytes = (config.count("linear_conv_kernel_dim") - 1) * _VALUE_BYTES
    return _mixer(
        config.count("hidden_size") * (2 * k_heads * k_dim + 3 * v_heads * v_dim),
        Shards(k_heads, 2 * k_dim * input_bytes),
        Shards(v_heads, v_dim * (input_bytes + k_dim * state_bytes)),
    )


def kimi_delta(config: Config) -> Mixer:
    """Describe a layer of Kimi Delta Attention, whose matrices are in float32."""
    linear = config.section("linear_attn_config")
    heads = linear.count("num_heads", config.count("linear_num_heads"))
    head_dim = linear.count("head_dim", config.count("linear_head_dim"))
    kernel = linear.count("short_conv_kernel_size", config.count("linear_conv_kernel_dim"))
    inputs = 3 * (kernel - 1) * _VALUE_BYTES
    return _mixer(
        4 * config.count("hidden_size") * heads * head_dim,
        Shards(heads, head_dim * (inputs + head_dim * _STATE_DTYPES["float32"])),
    )


def lightning(config: Config, head_dim: int) -> Mixer:
    """Describe a layer of MiniMax's lightning attention, which keeps a matrix for each head."""
    heads = config.count("num_attention_heads")
    return _mixer(
        5 * config.count("hidden_size") * heads * head_dim,
        Shards(heads, head_dim * head_dim * _VALUE_BYTES),
    )


def short_conv(config: Config) -> Mixer:
    """Describe a convolution layer of LFM2, which keeps only its last few inputs."""
    hidden = config.count("hidden_size")
    channels = config.count("conv_dim", hidden)
    inputs_kept = config.count("conv_L_cache") - 1
    return _mixer(4 * hidden * channels, Shards(channels, inputs_kept * _VALUE_BYTES))


def _mixer(parameters: int, *tensors: Shards) -> Mixer:
    return Mixer((FixedState(Kind.RECURRENT, tensors),), parameters)
