"""An estimate of a model's weights. Norms, biases and multi-token prediction are left out."""

from typing import NamedTuple

from kvfabric.sizing.models.config import Config
from kvfabric.sizing.models.feed_forward import FeedForward
from kvfabric.sizing.models.quantization import UNQUANTIZED_BITS, weight_bits


class Weights(NamedTuple):
    """The size of a model's weights, to within about a tenth."""

    parameters: int
    active_parameters: int
    """A token of text is multiplied by this many. A lookup of its embedding does not count."""
    bytes: int
    """They take this much memory once loaded, over all GPUs."""


def estimate_weights(config: Config, in_mixers: int, feed_forward: FeedForward) -> Weights:
    """Add a model's embeddings and encoders to the weights of its layers."""
    head = config.count("vocab_size") * config.count("hidden_size")
    embeddings = 0 if config.flag("tie_word_embeddings") else head
    encoders = sum(_encoder(config.section(key)) for key in ("vision_config", "audio_config"))
    unquantized = head + embeddings + encoders + feed_forward.lookups
    dense = in_mixers + feed_forward.dense
    bits = weight_bits(config)
    # A checkpoint that spares its attention quantizes its experts, or else its MLPs.
    mlps = feed_forward.experts or feed_forward.dense
    others = dense + feed_forward.experts - mlps
    total_bits = unquantized * UNQUANTIZED_BITS + others * bits.others + mlps * bits.mlps
    return Weights(
        parameters=unquantized + dense + feed_forward.experts,
        active_parameters=head + dense + feed_forward.active_experts,
        bytes=int(total_bits / 8),
    )


def _encoder(encoder: Config) -> int:
    """Count an encoder of images or sound as a plain transformer, or as 0 if it is not one."""
    layers = encoder.amount("depth") or encoder.amount("num_hidden_layers")
    width = encoder.amount("embed_dim") or encoder.amount("hidden_size")
    return 12 * layers * width * width
