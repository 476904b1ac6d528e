"""Keeping the KV that vLLM's requests compute, once it has been written.

The `Keeper` saves it to the tiers, and has a `Lister` list it for the routers.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from kvfabric.engines.vllm.adapter import VllmAdapter
from kvfabric.engines.vllm.identity.scope import has_tokens, our_params
from kvfabric.engines.vllm.listing import Lister
from kvfabric.engines.vllm.pool.checkpoints import Checkpoints
from kvfabric.engines.vllm.step_fence import StepFence
from kvfabric.kv.keys import Scope
from kvfabric.worker.adapter import HeldBlocks


@dataclass
class _Kept:
    """Says how far one request's KV has been kept."""

    saves: bool
    checkpoints: Checkpoints | None
    saved_tokens: int = 0


class Keeper:
    """Saves, lists and holds KV once it has been written. It belongs to vLLM's scheduler thread.

    Its methods take the count of a request's tokens whose steps have given their output.
    """

    def __init__(self, adapter: VllmAdapter, fence: StepFence) -> None:
        self._adapter = adapter
        self._worker = adapter.worker
        self._holder = adapter.holder
        self._fence = fence
        self._lists = adapter.lists_prefixes
        self._lister = Lister(adapter, fence)
        self._kept: dict[str, _Kept] = {}

    def on_new_request(self, request: Any) -> None:
        """Begin to follow a request."""
        has_tiers = bool(self._worker.cache.tiers)
        saves = has_tiers and has_tokens(request) and not our_params(request).get("unsaved")
        checkpoints = None
        if self._holder.windows and self._adapter.shares_prefixes and (saves or self._lists):
            form, config = self._worker.cache.form, self._adapter.config
            checkpoints = Checkpoints(request, self._holder, form, config, saves=saves)
        self._kept[request.request_id] = _Kept(saves, checkpoints)

    def on_scheduled(self, request: Any, scope: Scope, written: int, output: Any) -> None:
        """Save what a prefill has written, and prepare for what its next step will."""
        kept = self._kept[request.request_id]
        if kept.checkpoints is not None and request.num_computed_tokens < request.num_prompt_tokens:
            kept.checkpoints.on_scheduled(output)
        self._save(request, kept, scope, self._final_tokens(request, scope, written))

    def on_preempted(self, request_id: str) -> None:
        """Give up what was taken of a request that will be computed anew."""
        kept = self._kept.get(request_id)
        if kept is not None and kept.checkpoints is not None:
            kept.checkpoints.drop()

    def give_up(self) -> None:
        """Release all that waits for a step, so that vLLM can empty its pool without one."""
        for request_id in self._kept:
            self.on_preempted(request_id)
        self._fence.abandon()

    def on_finished(self, request: Any, scope: Scope, written: int) -> None:
        """Save and list what a request leaves behind, and hold it if the worker asked for it."""
        kept = self._kept.pop(request.request_id)
        if written:
            final = self._final_tokens(request, scope, written)
            if kept.checkpoints is not None:
                kept.checkpoints.on_finished(final)
            kept.saved_tokens = 0  # A tier that was behind may have skipped earlier chunks.
            self._save(request, kept, scope, final)
            self._lister.on_finished(request, scope, final, kept.checkpoints)
        if kept.checkpoints is not None:
            kept.checkpoints.drop()

    def _final_tokens(self, request: Any, scope: Scope, written: int) -> int:
        """Count the tokens that have a key, and whose KV no drafter will write again."""
        unchanging = written - self._adapter.reprefillable_tokens
        return max(min(unchanging, int(request.num_tokens) - scope.lookahead), 0)

    def _save(self, request: Any, kept: _Kept, scope: Scope, final: int) -> None:
        """Have the whole chunks that have not been saved written to the tiers."""
        start, stop = kept.saved_tokens, self._worker.tokens_to_save(final)
        checkpoints = []
        if kept.checkpoints is not None:
            stop = min(stop, kept.checkpoints.useful_tokens)
            checkpoints = kept.checkpoints.take_unsaved(stop)
        if not kept.saves or (stop <= start and not checkpoints):
            return
        held = self._holder.hold_chunks(request, start, stop)
        tokens = request.all_token_ids[: stop + scope.lookahead]
        save = partial(self._worker.save, scope, tokens, held, start, checkpoints)
        self._fence.after_steps(save, partial(_release, [held, *checkpoints]))
        kept.saved_tokens = stop


def _release(holds: list[HeldBlocks]) -> None:
    for held in holds:
        held.release()
