"""The connector's half in vLLM's scheduler."""

from typing import Any

from kvfabric.control.messages import Receipt
from kvfabric.engines.vllm.borrowing import Borrowing
from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.lending import Lending
from kvfabric.engines.vllm.metadata import Outcomes, Step
from kvfabric.engines.vllm.service import VllmService
from kvfabric.engines.vllm.stats import Stats


class Scheduling:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.lending = Lending(engine)
        self.borrowing = Borrowing(engine, self._on_settled)
        self.stats = Stats()
        self._service = VllmService(engine, self.lending) if engine.settings.router else None
        self._unstarted: dict[str, tuple[Any, Receipt]] = {}

    def on_new_request(self, request: Any) -> None:
        self._unstarted[request.request_id] = request, Receipt(decode=self.engine.name)
        self.lending.on_new_request(request)
        self.borrowing.on_new_request(request)
        if self._service:
            self._service.on_new_request(request)

    def _on_settled(self, request: Any, receipt: Receipt, failed: bool) -> None:
        self._unstarted[request.request_id] = request, receipt
        self.stats.record(receipt, failed)

    def next_step(self, output: Any) -> Step:
        scheduled = output.num_scheduled_tokens
        step = self.borrowing.next_step()
        step.lender = self.lending.address
        step.writes = self.lending.on_step(scheduled, output.preempted_req_ids or set())
        for name in scheduled.keys() & self._unstarted.keys():
            self._on_started(*self._unstarted.pop(name))
        if self._service:
            self._service.on_step(scheduled)
        return step

    def _on_started(self, request: Any, receipt: Receipt) -> None:
        computed = request.num_computed_tokens
        receipt.recomputed_tokens = request.num_prompt_tokens - computed
        if not receipt.transferred_tokens:
            receipt.hits = self.engine.hits_of(request, computed)
        if self._service:
            self._service.on_receipt(request, receipt)

    def on_outcomes(self, outcomes: Outcomes | None) -> None:
        for outcome in outcomes.each if outcomes else ():
            self.borrowing.on_outcome(outcome)

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        self._unstarted.pop(request.request_id, None)
        self.borrowing.on_finished(request)
        if self._service:
            self._service.on_finished(request)
        return self.lending.on_finished(request)

    def close(self) -> None:
        self.engine.background.stop()
