"""The connector in vLLM's scheduler: it turns vLLM's hooks into the steps of each `KVRequest`."""

from array import array
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum
from typing import Any

from vllm.v1.request import RequestStatus

from kvfabric.base.errors import UsageError
from kvfabric.base.event_loop import EventLoop
from kvfabric.control.records import FallbackCause, Receipt
from kvfabric.control.routing import Fetch
from kvfabric.engines.vllm.adapter import VllmAdapter
from kvfabric.engines.vllm.identity.scope import has_tokens
from kvfabric.engines.vllm.identity.weights import EngineScope, Stamp
from kvfabric.engines.vllm.keeping import Keeper
from kvfabric.engines.vllm.metadata import RankHandshake, StepOrders
from kvfabric.engines.vllm.offers import Offers
from kvfabric.engines.vllm.params import (
    has_prefiller,
    job_id,
    our_params,
    own_prefill_id,
    peer_of,
    prefiller_of,
)
from kvfabric.engines.vllm.patches import kv_events
from kvfabric.engines.vllm.patches.continuation import is_continued
from kvfabric.engines.vllm.patches.install import is_on
from kvfabric.engines.vllm.patches.parking import Parking
from kvfabric.engines.vllm.server.sleep import Sleep
from kvfabric.engines.vllm.server.stats import Stats
from kvfabric.engines.vllm.step_fence import StepFence
from kvfabric.kv.keys import token_range
from kvfabric.worker.options import WorkerOptions
from kvfabric.worker.request import KVRequest, Named, Source, TierSource

_Phase = Enum("_Phase", ["LOADING", "PREFILLING", "DECODING"])


@dataclass
class _Tracked:
    """One of vLLM's requests, from its arrival to its end."""

    request: Any
    prompt: "array[int]"
    kv: KVRequest
    stamp: Stamp
    ticket: Hashable
    leader: "_Tracked | None"
    """The `n` choices of a request share a ticket. One loads, and the others hit its blocks."""
    has_receipt: bool
    """False for the choices that follow a leader, whose hits are only its load."""
    source: Source | None = None
    """Where vLLM has been told that its next tokens will come from."""
    phase: _Phase = _Phase.LOADING
    hit_tokens: int | None = None
    """vLLM found these cached when it last let the request run. It is None while that waits."""
    done_loading: "Future[None] | None" = None
    """Its followers wait for this, until the request has been scheduled or has ended."""

    def wake_followers(self) -> None:
        """Let the choices go on that wait for this one's load."""
        done, self.done_loading = self.done_loading, None
        if done is not None:
            done.set_result(None)

    def awaited_leader(self) -> "Future[None] | None":
        """Return what the request waits for, if it follows a leader that has yet to load."""
        leader = self.leader
        if leader is not None:
            is_loading = leader.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            if is_loading or leader.kv.awaits_another_worker:
                leader.done_loading = leader.done_loading or Future()
                return leader.done_loading
            self.leader = None
        return None

    @property
    def written_tokens(self) -> int:
        """The tokens whose KV has been written, and may be kept under its scope."""
        written: int = self.request.num_computed_tokens - self.request.num_in_flight_tokens
        # The request's own first step may be the one that writes its prefix hit, for another.
        has_run = self.hit_tokens is not None and written > self.hit_tokens
        may_be_kept = has_tokens(self.request) and self.stamp.names_its_kv()
        return written if has_run and may_be_kept else 0


def _ticket_of(request: Any, fetch: Fetch | Named) -> Hashable:
    """Return what a request's choices share. A peer's address alone is shared by far more."""
    if isinstance(fetch, Fetch):
        return fetch.ticket
    return fetch.address, fetch.offer or tuple(request.block_hashes[-1:])


class SchedulerSide:
    """Follows each request through vLLM's scheduler. It belongs to that scheduler's thread."""

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        settings: WorkerOptions,
        manager: Any,
        ranks: list[RankHandshake],
        weights: EngineScope,
    ) -> None:
        async def make_adapter() -> VllmAdapter:
            adapter = VllmAdapter(config, cache_config, settings, manager, ranks, weights)
            if kv_events.are_published(config) and is_on(kv_events.PUBLISHING) and adapter.groups:
                from kvfabric.engines.vllm.events.tiers import TierEvents  # Only if vLLM fits it.

                events = TierEvents(kv_events.publisher_of(config), adapter, manager, weights)
                adapter.worker.loop.spawn(events.run())
            return adapter

        self._loop = EventLoop()  # No message has to wait for an engine step.
        self.adapter = self._loop.run(make_adapter())
        self.stats = Stats()
        self._worker = self.adapter.worker
        self._worker.on_transfer = lambda receipt, failed: self.stats.record(receipt, failed)
        self._holder = self.adapter.holder
        self.offers = Offers(self.adapter)
        self.fence = StepFence(len(ranks), is_needed=config.speculative_config is not None)
        self._keeper = Keeper(self.adapter, self.fence)
        self._settings = settings
        self.weights = weights
        self.sleep = Sleep(self.adapter, self._keeper, self.offers, ranks)
        self._tracked: dict[str, _Tracked] = {}
        self._leaders: dict[Hashable, _Tracked] = {}
        self._step = StepOrders()
        self.parking = Parking()
        self._parked_under = weights.scope, self._worker.adapters
        # vLLM reports ready only after this, so no request waits while the ranks pin the slab.
        self._loop.run(self._worker.cache.until_ready())

    # ---- before a request runs ----

    def on_new_request(self, request: Any) -> None:
        """Begin a request's offer or its search for KV. vLLM has given it no blocks yet."""
        self._holder.catch_up(is_idle=False)
        stamp = self.weights.stamp(request)
        prompt = token_range(request.prompt_token_ids or [], 0, request.num_prompt_tokens)
        self.offers.on_new_request(request, stamp, prompt)
        try:
            tracked = self._track(request, prompt, stamp, self._fetch_of(request))
        except UsageError as error:
            tracked = self._track(request, prompt, stamp, None)
            is_handoff = has_prefiller(request)
            kind = FallbackCause.HANDOFF_FAILED if is_handoff else FallbackCause.PEER_FAILED
            tracked.kv.refuse(kind, str(error))
        if not has_tokens(request) or request.skip_reading_external_kv:
            tracked.kv.stop_loading()
        self._tracked[request.request_id] = tracked
        self._keeper.on_new_request(request, stamp.scope)
        self.adapter.queue.add(request)
        self._tell_job(self.adapter.server.on_arrival, request)
        # Nothing that vLLM could find in its pool would spare the request these waits.
        awaited = tracked.awaited_leader() or tracked.kv.awaited_offer(request.num_tokens - 1)
        if awaited is not None and request.status == RequestStatus.WAITING:
            self.parking.park(request, awaited)

    def _track(
        self, request: Any, tokens: "array[int]", stamp: Stamp, fetch: Fetch | Named | None
    ) -> _Tracked:
        ticket = fetch and _ticket_of(request, fetch)
        leader = self._leaders.get(ticket) if ticket else None
        own_fetch = None if leader else fetch
        is_handoff = has_prefiller(request)
        # vLLM must run the last token to sample. For our own prefills it steps back for that.
        may_load_all = own_prefill_id(request) and self.adapter.steps_back
        kv = KVRequest(
            self._worker.services,
            request.request_id,
            stamp.scope,
            tokens,
            loadable_tokens=len(tokens) if may_load_all else len(tokens) - 1,
            prefiller=own_fetch if is_handoff else None,
            peer=None if is_handoff else own_fetch,
            may_recompute=self._settings.recompute,
            handoff_scope=stamp.handoff_scope,
        )
        tracked = _Tracked(request, tokens, kv, stamp, ticket, leader, has_receipt=leader is None)
        if ticket and not leader:
            self._leaders[ticket] = tracked
        return tracked

    def _fetch_of(self, request: Any) -> Fetch | Named | None:
        """Return the prefill worker's offer or the peer's prefix that the request names."""
        if has_prefiller(request):
            tokens = max(request.num_prompt_tokens - self.adapter.held_back_tokens, 0)
            return prefiller_of(request, tokens)
        return peer_of(request) if self.adapter.shares_prefixes else None

    def may_load(self, request: Any) -> bool:
        """Tell whether the request might wait for KV from outside vLLM."""
        tracked = self._tracked[request.request_id]
        return tracked.leader is not None or tracked.kv.may_load

    def matched_tokens(self, request: Any, computed: int) -> int | None:
        """Count the tokens to load after the `computed` ones, or return None if not known yet."""
        tracked = self._tracked[request.request_id]
        self.parking.forget(request)
        self.adapter.queue.count(request, 0)
        if request.skip_reading_external_kv:  # vLLM allows no second load after one has failed.
            tracked.kv.stop_loading()
        if not tracked.stamp.is_current():
            if tracked.kv.is_handoff and tracked.kv.awaits_another_worker:
                cause = "the weights changed, or the cache was reset"
                tracked.kv.refuse(FallbackCause.HANDOFF_FAILED, cause)
            tracked.kv.stop_loading()
            if tracked.stamp.tag_for_pool():  # The `computed` tokens are of the old weights.
                return None
        source = tracked.awaited_leader() or tracked.kv.next_source(computed)
        if isinstance(source, Future):
            self.parking.park(request, source)
            return None
        if not self.adapter.steps_back:
            if source is not None and source.tokens.stop >= request.num_tokens:
                tracked.kv.give_up_on_peer("it leaves no token to run after its checkpoint")
                return None
            # vLLM keeps a checkpoint where the prompt parts from what is cached, and so do we.
            shared = max(request.shared_prefix_boundary, tracked.kv.shared_tokens)
            request.shared_prefix_boundary = shared
        tracked.source = source
        return len(source.tokens) if source else 0

    def source_of(self, request: Any) -> Source | None:
        """Return the source of the tokens that `matched_tokens` has counted."""
        return self._tracked[request.request_id].source

    def loaded_group_ids(self, request: Any) -> tuple[int, ...]:
        """Return the KV cache groups that the load from that source fills."""
        is_whole = self._is_handoff(self._tracked[request.request_id])
        groups = (each for each in self.adapter.groups if is_whole or each.kind != "uncached")
        return tuple(sorted({group.group_id for group in groups}))

    def _is_handoff(self, tracked: _Tracked) -> bool:
        return tracked.kv.is_handoff and not isinstance(tracked.source, TierSource | None)

    def on_allocated(self, request: Any, external_tokens: int) -> None:
        """Have the ranks fill the blocks that vLLM has just set aside."""
        tracked = self._tracked[request.request_id]
        if not external_tokens or tracked.source is None:
            tracked.kv.stop_loading()
            return
        source = tracked.source
        is_all_state = all(group.kind == "state" for group in self.adapter.groups)
        if is_all_state and not isinstance(source, TierSource):
            source = source._replace(tokens=range(source.tokens.stop))  # A state has no parts.
        blocks = self._holder.blocks_of(request, with_uncached=self._is_handoff(tracked))
        tables = self._holder.tables(blocks, source.tokens)
        self.adapter.queue.count(request, source.tokens.stop)
        self._step.loads.append(self.adapter.loads.begin(tracked.kv, source, tables))

    # ---- at each step ----

    @property
    def needs_steps(self) -> bool:
        """True if vLLM must keep stepping, even if it has no requests."""
        return self._holder.expects_release or self.fence.is_waiting

    def before_step(self, scheduler: Any) -> None:
        """Park the requests that wait, and wake those whose wait is over or has lost its point."""
        under = self.weights.scope, self._worker.adapters
        if under != self._parked_under:
            self._parked_under = under
            self.parking.wake_all()
        self.parking.before_step(scheduler)

    def next_step(self, output: Any) -> StepOrders:
        """Return what the ranks must do in the step that vLLM has just scheduled."""
        self._holder.catch_up(is_idle=not self._tracked)
        step, self._step = self._step, StepOrders()
        step.written = self.offers.take_finished()
        step.sent = self.offers.take_ended()
        for request_id in output.preempted_req_ids or ():
            self.offers.on_preempted(request_id)
            self._keeper.on_preempted(request_id)
            if request_id in self._tracked:
                self._tracked[request_id].hit_tokens = None
                self.adapter.queue.count(self._tracked[request_id].request, 0)
        for request_id, new_tokens in output.num_scheduled_tokens.items():
            tracked = self._tracked[request_id]
            self._advance(tracked)
            request = tracked.request
            self.adapter.queue.count(request, request.num_computed_tokens + new_tokens)
            if tracked.phase is _Phase.PREFILLING:
                scope, written = tracked.stamp.scope, tracked.written_tokens
                self._keeper.on_scheduled(request, scope, written, output)
            step.writes |= self.offers.on_scheduled(request, tracked.kv, new_tokens)
        step.mark = self.fence.take_mark()
        if self.adapter.queue.on_step(output.num_scheduled_tokens.values()):
            self._loop.post(self._worker.changed.set)
        return step

    def _advance(self, tracked: _Tracked) -> None:
        """Move a scheduled request to its next phase, and tell its job at our router."""
        request, server = tracked.request, self.adapter.server
        if tracked.hit_tokens is None:
            tracked.hit_tokens = request.num_computed_tokens
        if tracked.phase is _Phase.LOADING:
            tracked.phase = _Phase.PREFILLING
            tracked.source = None
            tracked.wake_followers()
            self.parking.forget(request)
            tracked.kv.begin_computing(request.num_computed_tokens)
            if tracked.has_receipt:
                is_as_sent = has_tokens(request) and not is_continued(our_params(request))
                prompt = tracked.prompt if is_as_sent else None
                receipt, media = tracked.kv.receipt, tracked.stamp.scope.media
                self._tell_job(server.on_receipt, request, receipt, prompt, media)
        elif tracked.phase is _Phase.PREFILLING and request.num_output_tokens:
            tracked.phase = _Phase.DECODING
            self._tell_job(server.on_first_token, request)

    def _tell_job(self, tell: Callable[..., None], request: Any, *news: object) -> None:
        """Pass news of a request to its job. The loop is not woken for a request that has none."""
        if (job := job_id(request)) is not None:
            self._loop.post(tell, job, *news)

    # ---- when a request ends ----

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        """Keep what is needed of a request's blocks, and return its `kv_transfer_params`."""
        tracked = self._tracked.pop(request.request_id)
        self.adapter.queue.remove(request)
        self.parking.forget(request)
        tracked.wake_followers()
        if tracked.ticket and self._leaders.get(tracked.ticket) is tracked:
            del self._leaders[tracked.ticket]
        if self.adapter.loads.forget(request.request_id):
            self._step.cancelled.append(request.request_id)
            if request.status == RequestStatus.FINISHED_ERROR:  # vLLM's policy was quicker than we.
                self.stats.record(Receipt(), failed=True)
        tracked.kv.stop_loading()
        self._keeper.on_finished(request, tracked.stamp.scope, tracked.written_tokens)
        params = self.offers.on_finished(request, tracked.kv)
        self._holder.catch_up(is_idle=not self._tracked)
        return params

    def close(self) -> None:
        """Let the saves that have begun finish, for a few seconds, and then stop."""
        self._loop.run(self._worker.stop())
        self.adapter.agent.close()
        self._loop.stop()
