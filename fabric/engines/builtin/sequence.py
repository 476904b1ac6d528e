"""One request as the engine sees it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from kvfabric.cache.loading import Loading
from kvfabric.control.messages import Ready, Sampling
from kvfabric.engines.builtin.runner import BLOCK_TOKENS
from kvfabric.kv.keys import Key, Scope, block_keys
from kvfabric.kv.pool import Blocks


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    scope: Scope
    prompt_length: int
    sampling: Sampling | None = None
    """None for a sequence that is only prefilled."""
    on_ready: Callable[[Ready], None] | None = None
    on_token: Callable[[int], None] = lambda token: None

    blocks: Blocks | None = None
    computed: int = 0
    """Tokens whose KV is in the blocks."""
    loading: Loading | None = None
    """What follows those tokens, on its way from the cache's tiers."""
    prompt_tokens_run: int = 0
    preemptions: int = 0
    finish: Literal["stop", "length"] | None = None
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    _keys: list[Key] = field(default_factory=list)

    @cached_property
    def root(self) -> Key:
        return self.scope.root()

    @property
    def next_token(self) -> int:
        """The first that the model has to run."""
        return self.loading.stop if self.loading else self.computed

    @property
    def is_decoding(self) -> bool:
        return bool(self.sampling) and not self.loading and self.computed == len(self.tokens) - 1

    def keys(self, tokens: int) -> list[Key]:
        """The keys of the blocks that the first `tokens` fill."""
        known = len(self._keys) * BLOCK_TOKENS
        if tokens - known >= BLOCK_TOKENS:
            parent = self._keys[-1] if self._keys else self.root
            self._keys += block_keys(parent, self.tokens[known:tokens], BLOCK_TOKENS)
        return self._keys[: tokens // BLOCK_TOKENS]

    def reusable_keys(self) -> list[Key]:
        # To sample, the last token must run, and it may not write to a shared block.
        return self.keys(len(self.tokens) - (self.sampling is not None))
