"""Where a request's sliding windows and recurrent states are kept, for the tiers and for peers.

vLLM frees their blocks as a prefill goes on, before the connector hears of the next step. So a
checkpoint is taken as the step that writes it is scheduled, and is used once that step has run.
"""

from typing import Any

from kvfabric.cache.format.chunks import Form
from kvfabric.engines.vllm.pool.blocks import BlockHolder, CachedCheckpoint
from kvfabric.worker.adapter import HeldBlocks

BUSY_POOL = 0.8
"""In a pool that is fuller than this, only a prompt's end and its shared prefix are saved."""
LISTED_IN_FIRST_WINDOW = 4
"""Each checkpoint there names all blocks before it, so more would take quadratic time."""


class Checkpoints:
    """Takes one request's checkpoints. It belongs to vLLM's scheduler thread.

    Like vLLM's own prefix cache, it keeps the prompt's end and the end of a prefix that the prompt
    shares with an earlier one. Windows are also saved at the form's `checkpoint_interval`.
    """

    def __init__(
        self, request: Any, holder: BlockHolder, form: Form, config: Any, *, saves: bool
    ) -> None:
        self._request = request
        self._holder = holder
        self._form = form
        self._lookahead = config.num_hash_lookahead_tokens
        self._retention = config.cache_config.prefix_cache_retention_interval
        self._saves = saves
        self._passed = 0
        """Every checkpoint up to this token has been taken, or missed."""
        self._unsaved: list[HeldBlocks] = []
        self._cached: dict[int, CachedCheckpoint] = {}
        self.useful_tokens = 0
        """Chunks beyond this token are not worth saving, since no checkpoint will follow them."""

    def on_scheduled(self, output: Any) -> None:
        """Take the checkpoints that the request will have after the step that was scheduled."""
        request, chunk = self._request, self._form.chunk_tokens
        start, last = request.num_computed_tokens, request.num_prompt_tokens - self._lookahead
        # The same prompt runs its last token again, and a longer one goes on from the very end.
        ends = min(last, request.num_prompt_tokens - 1), last, request.shared_prefix_boundary
        if self._saves and start <= last - last % chunk:
            self.useful_tokens = max(self.useful_tokens, last - last % chunk)
        stop = min(start + output.num_scheduled_tokens[request.request_id], last)
        to_save = {end - end % chunk for end in ends}
        interval = self._form.checkpoint_interval
        if self._holder.usage < BUSY_POOL:
            to_save.update(self._multiples(interval, stop))
        to_list = {*ends, start, stop, *self._multiples(self._retention or interval, stop)}
        stride = chunk * -(-self._longest_window // (chunk * LISTED_IN_FIRST_WINDOW))
        to_list.update(self._multiples(stride, min(stop, self._longest_window)))
        self._take(to_save, to_list, stop, self._holder.exported_states(output, request.request_id))

    def on_finished(self, written: int) -> None:
        """Take the last checkpoint among the `written` tokens, if vLLM still has its blocks."""
        self._holder.cache_last_state(self._request)
        self._take({written - written % self._form.chunk_tokens}, {written}, written, {})

    @property
    def _longest_window(self) -> int:
        """Up to this token no block has left a window, so vLLM can resume anywhere."""
        return max(window.tokens if window else 0 for _, window in self._form.checkpointed)

    def _multiples(self, interval: int, stop: int) -> range:
        if not interval:
            return range(0)
        return range(self._passed - self._passed % interval + interval, stop + 1, interval)

    def _take(
        self, to_save: set[int], to_list: set[int], stop: int, exported: dict[int, Any]
    ) -> None:
        block = self._holder.block_tokens
        to_list = {tokens - tokens % block for tokens in to_list}
        if any(window is None for _, window in self._form.checkpointed):
            to_save |= to_list  # States are few. A chunk is one block then.
        for tokens in sorted(to_save | to_list):
            if not self._passed < tokens <= stop:
                continue
            checkpoint = self._holder.checkpoint_of(self._request, tokens, exported)
            if checkpoint is None:
                continue
            if checkpoint.is_intact():
                self._cached[tokens] = checkpoint
            if self._saves and tokens in to_save:
                self._unsaved.append(self._holder.hold_checkpoint(checkpoint))
                self.useful_tokens = max(self.useful_tokens, tokens)
        self._passed = max(self._passed, stop)

    def take_unsaved(self, written: int) -> list[HeldBlocks]:
        """Return the checkpoints to save within the `written` tokens. The caller releases them."""
        due = [held for held in self._unsaved if held.tokens <= written]
        del self._unsaved[: len(due)]
        return due

    def cached(self, written: int) -> list[CachedCheckpoint]:
        """Return the checkpoints within the `written` tokens that vLLM's prefix cache has."""
        return [each for tokens, each in self._cached.items() if tokens <= written]

    def drop(self) -> None:
        """Give up what has not been used, and hold no more: the pool may be short of blocks."""
        for held in self._unsaved:
            held.release()
        self._unsaved = []
        self._cached = {}
        self._passed = 0
        self._saves = False
