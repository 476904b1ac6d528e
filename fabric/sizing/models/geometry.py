"""The size of what a model keeps for a sequence, from its configuration alone."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

from kvfabric.base.errors import UsageError, check_choice
from kvfabric.kv.layout import DTYPE_BYTES
from kvfabric.sizing.models.config import Config
from kvfabric.sizing.models.families import language_model_of, refuse_unread_keys
from kvfabric.sizing.models.quantization import has_fp8_kv
from kvfabric.sizing.models.reading import read_config
from kvfabric.sizing.models.states import Kind, State, TokenState
from kvfabric.sizing.models.weights import Weights, estimate_weights

__all__ = ["Geometry", "Weights", "geometry_of", "uniform_geometry"]

# A configuration that says fp8 speaks of its weights. vLLM computes such a model in 16 bits.
_KV_DTYPES = {
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "bfloat16",
    "auto": "float16",
}
_MAIN_SIZES = "num_hidden_layers", "num_attention_heads", "num_key_value_heads"


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The states that a model's layers keep for a sequence. It is immutable, for any thread."""

    states: Mapping[State, int]
    """The number of layers that keep each state. One layer may keep several."""
    dtype: str
    """The dtype of the KV. Recurrent state and indexers have their own."""
    weights: Weights | None = None
    assumed: tuple[str, ...] = ()
    """The configuration lacks these main sizes, so its family's defaults stand in."""
    why_no_weights: str = ""

    def with_dtype(self, name: str) -> "Geometry":
        """Return the same model with its KV in another dtype, which is named as in torch."""
        check_choice("dtype", name, DTYPE_BYTES)
        return dataclasses.replace(self, dtype=name)

    def bytes_for(self, tokens: int) -> int:
        """Return the size of all the state of one sequence of that many tokens."""
        return self.bytes_per_gpu(tokens, 1)

    def bytes_per_gpu(self, tokens: int, tp: int) -> int:
        """Return what each of `tp` tensor-parallel GPUs holds of one sequence.

        Heads are split, but each GPU holds at least one. So a latent is on every GPU.
        """
        return sum(
            layers * state.bytes_for(tokens, self.value_bytes, tp)
            for state, layers in self.states.items()
        )

    @property
    def value_bytes(self) -> int:
        """Return the size of one value of the KV."""
        return DTYPE_BYTES[self.dtype]

    @property
    def bytes_per_token(self) -> float:
        """Return what one more token adds to a prompt that has filled all windows."""
        return sum(size for state, size in self._bytes_of_a_token() if not state.window)

    @property
    def bytes_per_early_token(self) -> float:
        """Return what one more token adds to a prompt that has filled no window yet."""
        return sum(size for _, size in self._bytes_of_a_token())

    @property
    def needs_checkpoints(self) -> bool:
        """Tell whether some layer keeps a window or a state, and so cannot resume anywhere."""
        return any(not isinstance(state, TokenState) or state.window for state in self.states)

    def attention_flops(self, tokens: int) -> float:
        """Return the FLOPs of attention's score and value products, in a causal prefill."""
        return sum(layers * state.flops(tokens) for state, layers in self._token_states())

    def as_uniform(self) -> tuple[int, int]:
        """Return the number of layers with KV, and the commonest size of a token's KV in one.

        This is for benchmarks, whose layers are all alike.
        """
        layers_by_size: Counter[int] = Counter()
        for state, layers in self._token_states():
            if state.kind not in (Kind.SHARED, Kind.INDEXER, Kind.COMPRESSED):
                layers_by_size[state.row_bytes(self.value_bytes)] += layers
        if not layers_by_size:
            raise UsageError("the model has no attention layers, and so no KV")
        commonest, _ = layers_by_size.most_common(1)[0]
        return layers_by_size.total(), commonest

    def _token_states(self) -> list[tuple[TokenState, int]]:
        states = self.states.items()
        return [(state, layers) for state, layers in states if isinstance(state, TokenState)]

    def _bytes_of_a_token(self) -> list[tuple[TokenState, float]]:
        return [
            (state, layers * state.row_bytes(self.value_bytes) / state.tokens_per_row)
            for state, layers in self._token_states()
        ]


def uniform_geometry(layers: int, kv_heads: int, head_dim: int) -> Geometry:
    """Describe layers of full attention in float16, with as many query heads as KV heads."""
    state = TokenState(
        kind=Kind.FULL,
        kv_heads=kv_heads,
        head_values=2 * head_dim,
        pair_flops=4 * kv_heads * head_dim,
    )
    return Geometry({state: layers}, "float16")


def geometry_of(model: str) -> Geometry:
    """Read the geometry of a hub name, a folder or a `config.json`.

    A configuration that is malformed or not understood is a UsageError that names the cause.
    """
    family, config = language_model_of(read_config(model))
    mixers = family.mixers(config)
    refuse_unread_keys(config)
    states = Counter(state for mixer in mixers for state in mixer.states)
    assumed = tuple(key for key in _MAIN_SIZES if key in config.defaults_used)
    in_mixers = sum(mixer.parameters for mixer in mixers)
    try:
        weights = estimate_weights(config, in_mixers, family.feed_forward(config))
    except UsageError as error:  # the state's size does not depend on whatever is wrong
        return Geometry(states, _kv_dtype_of(config), None, assumed, str(error))
    return Geometry(states, _kv_dtype_of(config), weights, assumed)


def _kv_dtype_of(config: Config) -> str:
    own = config.choice("dtype", _KV_DTYPES, "float16")
    return "float8_e4m3fn" if has_fp8_kv(config) else own
