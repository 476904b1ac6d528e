"""The connector's half in each of vLLM's workers: it reads, and says what has been written."""

import asyncio
import logging
import secrets
from collections import deque
from functools import partial
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvfabric.base.errors import HandoffError, describe
from kvfabric.control.channel import DealerSocket
from kvfabric.control.messages import Offer, Ready, Receipt, Shard, Written
from kvfabric.engines.vllm.background import Background
from kvfabric.engines.vllm.metadata import Outcome, Outcomes, Pull, Step, Write
from kvfabric.engines.vllm.settings import Settings, recomputes
from kvfabric.engines.vllm.strands import layout_of, memory_behind, strands_of
from kvfabric.handoff.borrower import Borrower
from kvfabric.handoff.pull import Wanted
from kvfabric.transports.gpu.device import device
from kvfabric.transports.gpu.driver import has_completed
from kvfabric.transports.shared_memory import use_huge_pages

log = logging.getLogger(__name__)


class Rank:
    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, caches: dict[str, Any], rank: int
    ) -> None:
        strands = strands_of(config, cache_config)
        memory = memory_behind([caches[name] for strand in strands for name in strand.layers])
        layouts = [
            layout_of(s, [caches[n] for n in s.layers], memory, config, cache_config, rank)
            for s in strands
        ]
        use_huge_pages(memory)
        self._endpoint = settings.endpoint()
        region = self._endpoint.register(memory)
        self.shard = Shard(layouts, region.descriptor)
        self._rank, self._ranks = rank, config.parallel_config.tensor_parallel_size
        self._recomputes = recomputes(settings, config)
        self._gpu = memory.gpu
        # With micro-batches a layer's hook fires before all of the step's tokens are written.
        self._layers = [] if config.parallel_config.use_ubatching else strands[0].layers
        self._borrower = Borrower(
            settings.id or "this decoder", self._endpoint, region, layouts, rank
        )
        self._background = Background()
        self._background.post(self._background.start, self._borrower.run())
        self._pulls: dict[str, asyncio.Task[None]] = {}
        self._ended: deque[Outcome] = deque()
        self._reported: list[Outcome] = []
        self._writes: list[Write] = []
        self._layers_written = 0
        self._lender: DealerSocket | None = None
        self._announcing = asyncio.Lock()

    # ---- on vLLM's thread ----

    def begin(self, step: Step) -> None:
        """Before the forward pass, so that reads overlap it."""
        # Steps that are still queued may write to blocks that the scheduler has given to a load.
        earlier_steps = self._record_event() if step.pulls else None
        for pull in step.pulls:
            self._background.post(self._start, pull, earlier_steps)
        for request in step.cancelled:
            self._background.post(self._cancel, request)
        self._lender_address, self._writes, self._layers_written = step.lender, step.writes, 0

    def layer_written(self, name: str) -> None:
        # The last layer waits for the step's end, which also covers the other strands.
        count = self._layers_written
        if self._writes and count + 1 < len(self._layers) and name == self._layers[count]:
            self._layers_written += 1
            self._announce(
                [(w.ticket, Ready(w.announced, count + 1, w.stop)) for w in self._writes]
            )

    def step_written(self) -> None:
        if writes := self._writes:
            self._writes = []
            self._announce([(write.ticket, Ready(write.stop)) for write in writes])

    def _announce(self, news: list[tuple[str, Ready]]) -> None:
        telling = self._tell_lender(self._record_event(), news)
        self._background.post(self._background.start, telling)

    def _record_event(self) -> Any:
        """Marks the end of what is queued on the model's stream, which is this thread's."""
        if self._gpu is None:
            return None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def results(self) -> Any:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        self._reported += ended
        return KVConnectorTransferResults(
            finished_recving={outcome.request for outcome in ended},
            failed_recving={outcome.request for outcome in ended if outcome.failure},
        )

    def outcomes(self) -> Outcomes | None:
        reported, self._reported = self._reported, []
        return Outcomes(reported) if reported else None

    def close(self) -> None:
        if self._lender:
            self._background.post(self._lender.close)
        self._background.stop()
        self._endpoint.close()

    # ---- on the loop ----

    async def _tell_lender(self, event: Any, news: list[tuple[str, Ready]]) -> None:
        async with self._announcing:
            # Not by the event's own methods, which on these threads would make a context on GPU 0.
            if self._gpu is not None and not has_completed(event.cuda_event):
                await asyncio.to_thread(device(self._gpu).wait_for, event.cuda_event)
            self._lender = self._lender or DealerSocket(self._lender_address, secrets.token_hex(8))
            for ticket, ready in news:
                self._lender.send(Written(ticket, self._rank, ready))

    def _start(self, pull: Pull, earlier_steps: Any) -> None:
        receipt = Receipt()
        task = asyncio.create_task(self._pull(pull, earlier_steps, receipt))
        self._pulls[pull.request] = task
        task.add_done_callback(partial(self._end, pull.request, receipt))

    async def _pull(self, pull: Pull, earlier_steps: Any, receipt: Receipt) -> None:
        async def reserve(offer: Offer) -> list[Wanted]:
            return part.wanted

        if pull.failure:
            raise HandoffError(pull.failure)
        for part in pull.parts:
            await self._borrower.receive(
                part.ticket,
                part.prompt_key,
                reserve,
                receipt,
                reader=str(self._rank),
                readers=self._ranks,
                last_use=lambda: earlier_steps,
            )

    def _cancel(self, request: str) -> None:
        if task := self._pulls.get(request):
            task.cancel()

    def _end(self, request: str, receipt: Receipt, task: "asyncio.Task[None]") -> None:
        """Whatever the outcome, nothing writes any more, and vLLM hears of it exactly once."""
        del self._pulls[request]
        error = HandoffError("it was aborted") if task.cancelled() else task.exception()
        if error and not self._recomputes and not task.cancelled():
            # vLLM ends the request before the scheduler's half sees this outcome.
            log.error("%s: failed, because %s", request, describe(error))
        self._ended.append(Outcome(request, receipt, describe(error) if error else None))
