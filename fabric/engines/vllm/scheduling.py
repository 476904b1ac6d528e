"""The connector's half in vLLM's scheduler."""

from typing import Any

from vllm.v1.request import RequestStatus

from kvfabric.control.messages import Receipt
from kvfabric.engines.vllm.borrowing import Borrowing
from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.lending import Lending
from kvfabric.engines.vllm.metadata import Outcomes, Step
from kvfabric.engines.vllm.prefixes import Prefixes, lent_ticket
from kvfabric.engines.vllm.service import VllmService
from kvfabric.engines.vllm.stats import Stats
from kvfabric.engines.vllm.tiers import Tiers
from kvfabric.scheduler.scheduler import POOL


class Scheduling:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.lending = Lending(engine)
        self.borrowing = Borrowing(engine, self._on_settled, self._on_fetched)
        self.prefixes = Prefixes(engine, self.lending)
        self.tiers = Tiers(engine, self.lending)
        self.stats = Stats()
        self._service: VllmService | None = None
        if engine.settings.router is not None:
            self._service = VllmService(engine, self.lending, self.prefixes, self.tiers.cache)
        self._unstarted: dict[str, tuple[Any, Receipt]] = {}
        self._step = Step(self.lending.address)

    def on_new_request(self, request: Any) -> None:
        self._unstarted[request.request_id] = request, Receipt(decode=self.engine.name)
        self.lending.on_new_request(request)
        self.borrowing.on_new_request(request)
        self.prefixes.on_new_request(request)
        if self._service:
            self._service.on_new_request(request)

    def matched_tokens(self, request: Any, computed: int) -> int | None:
        """From another worker if there is one, and else from the tiers."""
        count = self.borrowing.matched_tokens(request, computed)
        if count != 0 or self.borrowing.is_loading(request):
            return count
        return self.tiers.matched_tokens(request, computed)

    def on_allocated(self, request: Any, external: int) -> None:
        from_tiers = 0 if self.borrowing.is_loading(request) else external
        self.borrowing.on_allocated(request, external, self._step)
        self.tiers.on_allocated(request, from_tiers, self._step)

    def _on_settled(self, request: Any, receipt: Receipt, failed: bool) -> None:
        self._unstarted[request.request_id] = request, receipt
        self.stats.record(receipt, failed)

    def _on_fetched(self, receipt: Receipt, failed: bool) -> None:
        self.stats.record(receipt, failed)
        if self._service:
            self._service.on_fetched(receipt)

    def next_step(self, output: Any) -> Step:
        scheduled = output.num_scheduled_tokens
        step, self._step = self._step, Step(self.lending.address)
        for name in scheduled.keys() & self._unstarted.keys():
            self._on_started(*self._unstarted.pop(name))
        self.prefixes.on_step()
        step.writes = self.lending.on_step(scheduled, output.preempted_req_ids or set())
        if self._service:
            self._service.on_step(scheduled)
        return step

    def _on_started(self, request: Any, receipt: Receipt) -> None:
        computed, origin = request.num_computed_tokens, self.engine.origin_of(request)
        receipt.recomputed_tokens = request.num_prompt_tokens - computed
        receipt.fallbacks += origin.fallbacks
        if not receipt.transferred_tokens:
            if (pooled := computed - sum(origin.hits.values())) > 0:
                origin.hits[POOL] = pooled
            receipt.hits = origin.hits
        if self._service:
            self._service.on_receipt(request, receipt)

    def on_outcomes(self, outcomes: Outcomes | None) -> None:
        for outcome in outcomes.each if outcomes else ():
            self.borrowing.on_outcome(outcome)
            self.tiers.on_outcome(outcome)

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        has_run = self._unstarted.pop(request.request_id, None) is None
        self.engine.origins.pop(request.request_id, None)
        if request.status == RequestStatus.FINISHED_ERROR and self.borrowing.is_loading(request):
            self.stats.record(Receipt(), True)  # by vLLM's policy, before the outcome reaches us
        self.borrowing.on_finished(request, self._step)
        # Lending a prefix must not save it anew, which would undo a move.
        self.tiers.on_finished(request, has_run and not lent_ticket(request), self._step)
        self.prefixes.on_finished(request)
        if self._service:
            self._service.on_finished(request)
        return self.lending.on_finished(request)

    @property
    def holds_blocks(self) -> bool:
        return self.lending.holds_blocks or self.prefixes.holds_blocks

    def close(self) -> None:
        self.engine.background.stop(self.tiers.cache.flush)
