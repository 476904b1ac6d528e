"""Keeping the KV that vLLM's requests compute, once it has been written.

The `Keeper` saves it to the tiers, and has a `Lister` list it for the routers. It holds no block of
a prefix that the tiers have already.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from kvfabric.cache.save import Ending
from kvfabric.cache.service.worker_cache import RequestSaving
from kvfabric.engines.vllm.adapter import VllmAdapter
from kvfabric.engines.vllm.identity.scope import has_tokens
from kvfabric.engines.vllm.kv_hints import Asked, asked_by
from kvfabric.engines.vllm.listing import Lister
from kvfabric.engines.vllm.pool.checkpoints import Checkpoints
from kvfabric.engines.vllm.step_fence import StepFence
from kvfabric.kv.keys import Scope
from kvfabric.worker.adapter import HeldBlocks


@dataclass
class _Kept:
    """Says how far one request's KV has been kept."""

    saves: bool
    asked: Asked
    checkpoints: Checkpoints | None
    saving: RequestSaving | None = None
    has_saved: bool = False
    saved_tokens: int | None = None
    """The tokens from here on have not been given to the tiers. It is set at the first step."""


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

    def on_new_request(self, request: Any, scope: Scope) -> None:
        """Begin to follow a request, and release the sessions that it says are over."""
        has_tiers = bool(self._worker.cache.tiers)
        asked = asked_by(request, scope) if has_tiers else Asked()
        if asked.releases:
            self._release_sessions(scope, asked)
        saves = has_tiers and has_tokens(request) and not asked.is_unsaved
        checkpoints = None
        if self._holder.windows and self._adapter.shares_prefixes and (saves or self._lists):
            form, config = self._worker.cache.form, self._adapter.config
            checkpoints = Checkpoints(request, self._holder, form, config, saves=saves)
        self._kept[request.request_id] = _Kept(saves, asked, checkpoints)

    def _release_sessions(self, scope: Scope, asked: Asked) -> None:
        for kept in self._kept.values():
            kept.asked.give_way_to(asked)
        self._worker.loop.post(self._worker.cache.release, scope, asked.releases)

    def on_scheduled(self, request: Any, scope: Scope, written: int, output: Any) -> None:
        """Save what a prefill has written, and prepare for what its next step will."""
        kept = self._kept[request.request_id]
        if kept.saved_tokens is None:
            kept.saved_tokens = self._worker.tokens_to_save(request.num_computed_tokens)
            if kept.saves and kept.saved_tokens:
                # A cache in another process then knows, by this step's end, if it has the hit.
                kept.saving = self._worker.cache.begin_saving(scope)
                kept.saving.extend(request._all_token_ids, kept.saved_tokens)
        if kept.checkpoints is not None and request.num_computed_tokens < request.num_prompt_tokens:
            kept.checkpoints.on_scheduled(output)
        self._save(request, kept, scope, self._final_tokens(request, scope, written), None)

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
        """Save, retain and list what a request leaves behind, and hold it if the worker asked."""
        kept = self._kept.pop(request.request_id)
        final = self._final_tokens(request, scope, written)
        if written and kept.checkpoints is not None:
            kept.checkpoints.on_finished(final)
        wishes = kept.asked.wishes() if has_tokens(request) else []
        self._save(request, kept, scope, final, Ending(request.num_prompt_tokens, wishes))
        if written:
            self._lister.on_finished(request, scope, final, kept.checkpoints)
        if kept.checkpoints is not None:
            kept.checkpoints.drop()

    def _final_tokens(self, request: Any, scope: Scope, written: int) -> int:
        """Count the tokens that have a key, and whose KV no drafter will write again."""
        unchanging = written - self._adapter.reprefillable_tokens
        return max(min(unchanging, int(request.num_tokens) - scope.lookahead), 0)

    def _save(
        self, request: Any, kept: _Kept, scope: Scope, final: int, ending: Ending | None
    ) -> None:
        """Have the whole chunks that have not been saved written to the tiers."""
        stop = self._worker.tokens_to_save(final) if kept.saves else 0
        checkpoints = []
        if kept.checkpoints is not None:
            stop = min(stop, kept.checkpoints.useful_tokens)
            checkpoints = kept.checkpoints.take_unsaved(stop)
        start = kept.saved_tokens or 0
        is_due = (stop or ending.wishes) if ending else stop > start
        if not (is_due or checkpoints):
            return
        is_first, kept.has_saved = not kept.has_saved, True
        if kept.saving is None:
            kept.saving = self._worker.cache.begin_saving(scope)
        # A turn that is cut short, or is not saved, retains what the tiers hold of its prompt.
        named = max(stop, request.num_prompt_tokens if ending and ending.wishes else 0)
        kept.saving.extend(request._all_token_ids, named)
        if is_first or ending:  # A tier may lack the prefix hit, or have skipped earlier chunks.
            start = min(start, kept.saving.stored_tokens())
        held = self._holder.hold_chunks(request, start, stop) if start < stop else None
        save = partial(self._worker.save, kept.saving, held, start, checkpoints, ending)
        self._fence.after_steps(save, partial(_release, [held, *checkpoints]))
        kept.saved_tokens = max(start, stop)


def _release(holds: list[HeldBlocks | None]) -> None:
    for held in filter(None, holds):
        held.release()
