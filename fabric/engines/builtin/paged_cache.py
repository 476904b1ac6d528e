"""A transformers cache whose storage is the paged pool, so each model keeps its own attention."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer


class PagedLayer(DynamicLayer):
    """Stores the step's K and V in the pool, and gives attention the sequences from there.

    `pool` is (slots, heads, key size + value size). `slots` is (batch, longest sequence), with
    the step's own tokens last.
    """

    def __init__(
        self, pool: torch.Tensor, slots: torch.Tensor, new: int, on_written: Callable[[], None]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pool, self._slots, self._new = pool, slots, new
        self._on_written = on_written

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.cat([key_states, value_states], dim=-1).transpose(1, 2)
        self._pool[self._slots[:, -self._new :]] = rows.to(self._pool.dtype)
        self._on_written()
        whole = self._pool.index_select(0, self._slots.flatten())
        whole = whole.unflatten(0, self._slots.shape).transpose(1, 2)
        key_size = key_states.shape[-1]
        return whole[..., :key_size], whole[..., key_size:]

    def get_seq_length(self) -> int:
        return self._slots.shape[1] - self._new


def paged_cache(
    pool: torch.Tensor, slots: torch.Tensor, new: int, on_layer: Callable[[int], None]
) -> Cache:
    def layer(index: int) -> PagedLayer:
        return PagedLayer(pool[index], slots, new, lambda: on_layer(index + 1))

    return Cache(layers=[layer(index) for index in range(len(pool))])
