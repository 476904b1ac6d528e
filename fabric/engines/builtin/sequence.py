"""One request as the engine sees it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from kvfabric.cache.service.worker_cache import RequestSaving
from kvfabric.control.routing import Retention, Sampling
from kvfabric.engines.builtin.runner import BLOCK_TOKENS
from kvfabric.kv.keys import Key, Scope, block_keys
from kvfabric.kv.pool import Blocks


@dataclass(eq=False)
class Sequence:
    """A prompt and the tokens generated after it. It belongs to the engine's event loop."""

    tokens: list[int]
    scope: Scope
    prompt_length: int
    sampling: Sampling | None = None
    """None for a sequence that is only prefilled."""
    retention: Retention | None = None
    on_layer: Callable[[int, int], None] | None = None
    """The model's thread calls this with a layer and a count, once it has queued those writes."""
    on_step: Callable[[int], None] = lambda computed: None
    on_token: Callable[[int], None] = lambda token: None

    blocks: Blocks | None = None
    computed: int = 0
    """The tokens whose KV is in the blocks."""
    saving: RequestSaving | None = None
    saved: int = 0
    """The tokens that have been given to the cache's tiers during its prefill."""
    prompt_tokens_run: int = 0
    preemptions: int = 0
    finish: Literal["stop", "length"] | None = None
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    _keys: list[Key] = field(default_factory=list)

    @cached_property
    def root(self) -> Key:
        """The key that the first block's key is chained to."""
        return self.scope.root()

    @property
    def is_decoding(self) -> bool:
        """True if its next step runs one token and samples another."""
        return bool(self.sampling) and self.computed == len(self.tokens) - 1

    def keys(self, tokens: int) -> list[Key]:
        """Return the keys of the blocks that the first `tokens` fill."""
        known = len(self._keys) * BLOCK_TOKENS
        if tokens - known >= BLOCK_TOKENS:
            parent = self._keys[-1] if self._keys else self.root
            self._keys += block_keys(parent, self.tokens[known:tokens], BLOCK_TOKENS)
        return self._keys[: tokens // BLOCK_TOKENS]

    def reusable_keys(self) -> list[Key]:
        """Return the keys of the blocks that it may take from the prefix cache."""
        # To sample, the last token must run, and it may not write to a shared block.
        return self.keys(len(self.tokens) - (self.sampling is not None))
