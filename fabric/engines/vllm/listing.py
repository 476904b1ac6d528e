"""Listing the blocks that a finished request leaves in vLLM's pool."""

from functools import partial
from typing import Any

from kvfabric.base.errors import KVFabricError
from kvfabric.engines.vllm.adapter import VllmAdapter
from kvfabric.engines.vllm.params import own_prefill_id
from kvfabric.engines.vllm.pool.checkpoints import Checkpoints
from kvfabric.engines.vllm.pool.index import Tail
from kvfabric.engines.vllm.step_fence import StepFence
from kvfabric.kv.keys import Scope, token_range


class Lister:
    """Lists blocks for the routers, and holds them for the worker. It belongs to vLLM's thread."""

    def __init__(self, adapter: VllmAdapter, fence: StepFence) -> None:
        self._adapter = adapter
        self._worker = adapter.worker
        self._holder = adapter.holder
        self._fence = fence
        self._lists = adapter.lists_prefixes

    def on_finished(self, request: Any, scope: Scope, final: int, own: Checkpoints | None) -> None:
        """List the request's first `final` tokens, and its `own` checkpoints among them."""
        result = self._adapter.own_prefills.pop(own_prefill_id(request), None)
        if not (self._lists or result):
            return
        rows_of = partial(self._holder.rows_of, self._holder.blocks_of(request))
        size = self._holder.block_tokens
        count = final // size
        checkpoints = own.cached(final) if own else []
        if self._lists:
            index = self._adapter.index
            # A checkpoint is listed under the key of its last row, so that must be looked at too.
            most = min([count, *(each.tokens // size for each in checkpoints)])
            first, parent = index.listed_prefix(scope, rows_of, most)
            tokens = token_range(request._all_token_ids, first * size, final + scope.lookahead)
            tail = Tail(scope, first, parent, tokens, rows_of(first, count), checkpoints)
            self._fence.after_steps(partial(self._worker.loop.post, index.add, tail))
        if result is None or not result.set_running_or_notify_cancel():
            return
        if self._holder.windows:
            held = self._holder.hold_prefix(rows_of(0, count), checkpoints)
        else:  # These blocks are there even if vLLM caches no prefixes.
            held = self._holder.hold_chunks(request, 0, count * size)

        def fail() -> None:
            held.release()
            result.set_exception(KVFabricError("vLLM's cache was reset after the prefill"))

        self._fence.after_steps(partial(result.set_result, held), fail)
