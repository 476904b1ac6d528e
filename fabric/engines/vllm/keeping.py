"""Keeping the KV that vLLM's requests compute, once it has been written.

The `Keeper` saves it to the tiers, lists it for the routers, and holds it for the worker. On a GPU
a step's output reaches the scheduler before its drafter has run, so with a drafter all that waits
at a `StepFence`.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from kvfabric.base.errors import KVFabricError
from kvfabric.engines.vllm.adapter import VllmAdapter
from kvfabric.engines.vllm.identity.scope import has_tokens, our_params, own_prefill_id
from kvfabric.engines.vllm.pool.checkpoints import Checkpoints
from kvfabric.kv.keys import Scope
from kvfabric.transports.events import Fence, fence_now
from kvfabric.worker.adapter import HeldBlocks

Action = Callable[[], object]


class _Deferred(NamedTuple):
    mark: int
    then: Action
    otherwise: Action | None


class StepFence:
    """Runs actions once all ranks have finished the earlier steps. It belongs to vLLM's thread.

    The next step carries a mark. Each rank answers it when its device has got that far. Unless the
    fence `is_needed`, a step's output proves as much, and so an action runs at once.
    """

    def __init__(self, ranks: int, *, is_needed: bool) -> None:
        self._ranks = ranks
        self._is_needed = is_needed
        self._next_mark = 0
        self._waiting: deque[_Deferred] = deque()
        self._answers: Counter[int] = Counter()

    @property
    def is_waiting(self) -> bool:
        """True if vLLM must keep stepping, since only its steps carry marks and answers."""
        return bool(self._waiting)

    def after_steps(self, then: Action, otherwise: Action | None = None) -> None:
        """Run `then` when the steps that have given their output are complete, drafter and all."""
        if self._is_needed:
            self._waiting.append(_Deferred(self._next_mark, then, otherwise))
        else:
            then()

    def take_mark(self) -> int | None:
        """Return the mark for the step that is being sent, if anything waits for one."""
        if not self._waiting or self._waiting[-1].mark < self._next_mark:
            return None
        self._next_mark += 1
        return self._next_mark - 1

    def on_answer(self, mark: int) -> None:
        """Take in one rank's answer to a mark."""
        self._answers[mark] += 1
        if self._answers[mark] == self._ranks:
            del self._answers[mark]
            while self._waiting and self._waiting[0].mark <= mark:
                self._waiting.popleft().then()

    def abandon(self) -> None:
        """Run the `otherwise` of everything that waits."""
        while self._waiting:
            otherwise = self._waiting.popleft().otherwise
            if otherwise is not None:
                otherwise()


class RankMarks:
    """Answers a `StepFence`'s marks for one rank. It belongs to the thread that runs the model."""

    def __init__(self) -> None:
        self._unpassed: deque[tuple[int, Fence]] = deque()

    def add(self, mark: int, earlier_steps: Any) -> None:
        """Take a step's mark, with the event that follows all the steps before it."""
        self._unpassed.append((mark, fence_now(earlier_steps, None)))

    def take_passed(self) -> list[int]:
        """Return the marks that the device has passed since the last call."""
        passed = []
        while self._unpassed and self._unpassed[0][1].is_passed():
            passed.append(self._unpassed.popleft()[0])
        return passed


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
            self._list_and_hold(request, kept, scope, final)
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

    def _list_and_hold(self, request: Any, kept: _Kept, scope: Scope, final: int) -> None:
        result = self._adapter.own_prefills.pop(own_prefill_id(request), None)
        if not (self._lists or result):
            return
        rows = self._holder.rows_of(request, final)
        checkpoints = kept.checkpoints.cached(final) if kept.checkpoints else []
        if self._lists:
            tokens = list(request.all_token_ids[: final + scope.lookahead])
            add = self._adapter.index.add
            self._fence.after_steps(
                partial(self._worker.loop.post, add, scope, tokens, rows, checkpoints)
            )
        if result is None or not result.set_running_or_notify_cancel():
            return
        if self._holder.windows:
            held = self._holder.hold_prefix(rows, checkpoints)
        else:  # These blocks are there even if vLLM caches no prefixes.
            held = self._holder.hold_chunks(request, 0, len(rows) * self._holder.block_tokens)

        def fail() -> None:
            held.release()
            result.set_exception(KVFabricError("vLLM's cache was reset after the prefill"))

        self._fence.after_steps(partial(result.set_result, held), fail)


def _release(holds: list[HeldBlocks]) -> None:
    for held in holds:
        held.release()
