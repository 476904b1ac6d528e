"""Checked access to the settings in a model's `config.json`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from kvfabric.base.errors import UsageError

T = TypeVar("T")

# Families spell the same setting in several ways. The rest of this package uses the first.
_SPELLINGS = {
    "dtype": ("torch_dtype",),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "hidden_size": ("n_embd", "n_embed"),
    "num_attention_heads": ("n_head",),
    "head_dim": ("attention_head_dim",),
    "layer_types": ("layers_block_type",),
    "sliding_window_pattern": ("global_attn_every_n_layers",),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_expand": ("expand",),
    "mamba_n_heads": ("mamba_num_heads", "num_heads"),
    "mamba_n_groups": ("n_groups",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "top_k_experts", "moe_k"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": (
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
    ),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "tie_word_embeddings": ("tie_embedding",),
}
# A number beyond the limit for its key's ending is a mistake, and no model's.
_LIMITS = {"layers": 1 << 12, "heads": 1 << 12, "dim": 1 << 16, "hidden_size": 1 << 20}
_LIMIT = 1 << 32


@dataclasses.dataclass(frozen=True)
class Config:
    """One JSON object of a configuration, over its family's defaults. Any one thread may own it.

    Each getter checks the value, and raises a UsageError that names the key.
    """

    model: str
    given: Mapping[str, Any]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    keys_read: set[str] = dataclasses.field(default_factory=set)
    defaults_used: set[str] = dataclasses.field(default_factory=set)

    def get(self, key: str) -> Any:
        """Return a value unchecked. As in transformers, a null does not bring the default back."""
        spellings = self._spellings_given(key)
        self.keys_read.update(spellings)
        if spellings:
            return self.given[spellings[0]]
        for spelling in _spellings_of(key):
            if spelling in self.defaults:
                self.defaults_used.add(key)
                return self.defaults[spelling]
        return None

    def accept(self, *keys: str) -> None:
        """Count keys as understood, where they only repeat what other keys say."""
        self.keys_read.update(keys)

    def count(self, key: str, otherwise: int | None = None, *, least: int = 1) -> int:
        """Return a whole number. It may be missing or null only if `otherwise` is given."""
        value = self.get(key)
        if value is None:
            if otherwise is None:
                self.fail(f"its config.json gives no {key}")
            return otherwise
        most = next((most for end, most in _LIMITS.items() if key.endswith(end)), _LIMIT)
        if type(value) is not int or not least <= value <= most:
            self.reject(key, f"a whole number from {least} to {most:,}")
        return value

    def amount(self, key: str) -> int:
        """Return a whole number for which missing, null and 0 all mean none."""
        return self.count(key, 0, least=0)

    def flag(self, key: str) -> bool:
        """Return a setting that is off unless it is given."""
        value = self.get(key)
        if value not in (None, False, True):
            self.reject(key, "true or false")
        return bool(value)

    def choice(self, key: str, meanings: Mapping[str, T], otherwise: T) -> T:
        """Return the meaning of a setting that is one of a few names."""
        value = self.get(key)
        if value is None:
            return otherwise
        if not isinstance(value, str) or value not in meanings:
            self.reject(key, f"one of {', '.join(meanings)}")
        return meanings[value]

    def numbers(self, key: str) -> list[int] | None:
        """Return a list of whole numbers, such as the indices of some layers."""
        value = self.get(key)
        if value is None:
            return None
        if not isinstance(value, list) or any(type(item) is not int for item in value):
            self.reject(key, "a list of whole numbers")
        return value

    def entries(self, key: str, meanings: Mapping[Any, T]) -> list[T]:
        """Return the meaning of each item of a list or letter of a pattern. It may be missing."""
        value = self.get(key)
        if value is None:
            return []
        if not isinstance(value, list | str):
            self.reject(key, "a list")
        for item in value:
            if not isinstance(item, str | int) or item not in meanings:
                self.refuse(f"{shown(item)} in {key}")
        return [meanings[item] for item in value]

    def per_layer(self, key: str, meanings: Mapping[Any, T]) -> list[T]:
        """Do what `entries` does, for a list that must have one item for each layer."""
        entries = self.entries(key, meanings)
        layers = len(self.layer_indices())
        if entries and len(entries) != layers:
            self.fail(f"{key} lists {len(entries)} layers, but num_hidden_layers is {layers}")
        return entries

    def layer_indices(self) -> range:
        """Return the index of each of the decoder's layers."""
        return range(self.count("num_hidden_layers"))

    def section(self, key: str) -> "Config":
        """Return a nested object, which is empty if it is missing."""
        value = self.get(key)
        if value is not None and not isinstance(value, dict):
            self.reject(key, "a JSON object")
        return Config(self.model, value or {})

    def overridden(self, **values: Any) -> "Config":
        """Return this configuration with some values replaced, as they are for one layer."""
        return dataclasses.replace(self, given={**self.given, **values})

    def reject(self, key: str, wanted: str) -> NoReturn:
        """Raise the error for a malformed value."""
        spelling = next(iter(self._spellings_given(key)), key)
        self.fail(f"{spelling} is {shown(self.get(key))} in its config.json, but must be {wanted}")

    def refuse(self, what: str) -> NoReturn:
        """Raise the error for something that may be valid, but whose state is not modelled."""
        self.fail(
            f"kvfabric does not know the state of a model with {what}. If its layers are "
            "alike, give `kvfabric plan` --layers, --kv-heads and --head-dim in place of --model"
        )

    def fail(self, cause: str) -> NoReturn:
        """Raise a UsageError that names the model."""
        raise UsageError(f"cannot size {self.model}: {cause}.")

    def _spellings_given(self, key: str) -> list[str]:
        """List the spellings of a key that the file has, with those that are null last."""
        spellings = [name for name in _spellings_of(key) if name in self.given]
        return sorted(spellings, key=lambda name: self.given[name] is None)


def _spellings_of(key: str) -> tuple[str, ...]:
    return key, *_SPELLINGS.get(key, ())


def shown(value: Any) -> str:
    """Write a value for an error, as JSON and cut short."""
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
