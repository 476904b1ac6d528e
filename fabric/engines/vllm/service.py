"""A vLLM engine as a member of our router: its load, its prefixes and its receipts."""

import asyncio
import logging
import os
import time
from typing import Any

from kvfabric.base.errors import UsageError
from kvfabric.base.lifecycle import run_together
from kvfabric.cache.admin import CacheAdmin
from kvfabric.cache.cache import Cache
from kvfabric.cache.catalog import Chain
from kvfabric.control.messages import (
    Expect,
    Job,
    Lend,
    Loaded,
    Measured,
    Prompt,
    Receipt,
    WorkerInfo,
)
from kvfabric.engines.gpu import gpu_utilization
from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.identity import has_flag, job_of
from kvfabric.engines.vllm.lending import Lending
from kvfabric.engines.vllm.pool import VllmPool
from kvfabric.engines.vllm.prefixes import Prefixes, lent_ticket
from kvfabric.engines.vllm.server import find_server, server_exit
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.rate import MEASURED_TOKENS, Rate
from kvfabric.scheduler.scheduler import Load
from kvfabric.worker.session import RouterSession, Send

log = logging.getLogger(__name__)

MAX_EARLY_RECEIPTS = 4096


class VllmService:
    info: WorkerInfo

    def __init__(self, engine: Engine, lending: Lending, prefixes: Prefixes, cache: Cache) -> None:
        self._prefixes = prefixes
        self._send: Send = lambda message: None
        self._engine, self._lending, self._background = engine, lending, engine.background
        self._pool, self.cache = VllmPool(engine), cache
        self.admin = CacheAdmin(engine.name, cache, self._pool)
        self.holdings, self.changed = engine.holdings, engine.changed
        self._requests: dict[str, Any] = {}
        self._rate, self._last_step = Rate(), (0, 0.0)
        self._expected: dict[str, int] = {}
        self._receipts: dict[str, asyncio.Future[Receipt]] = {}
        self._background.post(self._background.start, self._run())

    # ---- on vLLM's thread ----

    def on_new_request(self, request: Any) -> None:
        self._pool.catch_up()
        if not lent_ticket(request):
            self._requests[request.request_id] = request
        self._background.post(self._expected.pop, job_of(request), None)

    def on_step(self, scheduled: dict[str, int]) -> None:
        (tokens, started), now = self._last_step, time.monotonic()
        if tokens >= MEASURED_TOKENS:
            self._rate.add(tokens, now - started)
        self._last_step = (
            sum(count for count in scheduled.values() if count >= MEASURED_TOKENS),
            now,
        )
        self._pool.catch_up()
        if tokens:
            self._background.post(self.changed.set)

    def on_receipt(self, request: Any, receipt: Receipt) -> None:
        if job := job_of(request):
            self._background.post(self._deliver, job, receipt)

    def on_fetched(self, receipt: Receipt) -> None:
        self._background.post(self._report_link, receipt)

    def on_finished(self, request: Any) -> None:
        self._requests.pop(request.request_id, None)
        self._pool.on_finished(request)

    # ---- on the loop ----

    async def _run(self) -> None:
        engine, model = self._engine, self._engine.config.model_config
        assert engine.settings.router
        self.info = WorkerInfo(
            id=engine.name,
            incarnation=engine.incarnation,
            role=engine.role,
            pid=os.getppid(),
            model=model.model,
            aliases=[model.served_model_name],
            scope=engine.scope,
            context=model.max_model_len,
            vocabulary=model.get_vocab_size(),
            handoff_address=self._lending.address,
            block_tokens=self._pool.block_tokens,
            token_bytes=self._pool.token_bytes,
            chunk_tokens=self.cache.form.chunk_tokens,
            lends=engine.shares_prefixes,
            url=await find_server(engine.settings.url, engine.settings.host),
        )
        self._pool.url = self.info.url
        log.info("joining the router at %s as %s", engine.settings.router, self.info.url)
        await run_together(
            RouterSession(engine.settings.router, self).run(), self.admin.pins.run(), server_exit()
        )

    def blocks(self) -> BlockCounts:
        return self._pool.counts()

    def load(self) -> Load:
        requests = list(self._requests.values())
        queued = sum(self._expected.values()) + sum(
            max(request.num_prompt_tokens - request.num_computed_tokens, 0)
            for request in requests
            if not has_flag(request, "do_remote_prefill")
        )
        room = self._engine.manager.block_pool.get_num_free_blocks() * self._pool.block_tokens
        others = sum(not job_of(each) for each in requests)
        return Load(queued, room, self._rate.value, others, gpu_utilization=gpu_utilization(0))

    def _receipt(self, job: str) -> "asyncio.Future[Receipt]":
        """The HTTP request can overtake the message that announces it."""
        if len(self._receipts) >= MAX_EARLY_RECEIPTS * 2:
            self._receipts = dict(list(self._receipts.items())[MAX_EARLY_RECEIPTS:])
        return self._receipts.setdefault(job, asyncio.Future())

    def _deliver(self, job: str, receipt: Receipt) -> None:
        if not (future := self._receipt(job)).done():
            future.set_result(receipt)

    def _report_link(self, receipt: Receipt) -> None:
        if receipt.prefill:
            self._send(Measured(receipt.prefill, receipt.bytes, receipt.transfer_ms / 1e3))

    def _held_tokens(self, prompt: Prompt) -> int:
        """Leaving room in the context for the token that is added, and for the one that is made."""
        scope, tokens = prompt.scope(self._pool.scope), prompt.tokens[: self.info.context - 2]
        blocks = Chain(scope, tokens, self._pool.block_tokens)
        pooled = self._pool.catalog.held(blocks) * blocks.size
        if not self.cache.executors:
            return pooled
        chunks = self.cache.chain(scope, tokens)
        stored = max(
            executor.store.catalog.held(chunks) for executor in self.cache.executors.values()
        )
        return max(pooled, stored * chunks.size)

    async def serve(self, job: Job, send: Send) -> None:
        self._send = send
        if isinstance(job, Lend):
            return await self._prefixes.lend(job, self._held_tokens(job.prompt), self._pool.prefill)
        if not isinstance(job, Expect):
            raise UsageError(f"vLLM takes no job of the kind {type(job).__name__}")
        if not any(job_of(request) == job.job for request in list(self._requests.values())):
            self._expected[job.job] = job.tokens
        try:
            if job.lends:
                lease, ended = self._lending.lease(job.job)
                with lease:
                    await ended.wait()
                return
            receipt = await self._receipt(job.job)
            self._report_link(receipt)
            send(Loaded(job.job, receipt))
            await asyncio.Future()
        finally:
            self._expected.pop(job.job, None)
            self._receipts.pop(job.job, None)
