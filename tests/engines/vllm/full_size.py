"""A `SteppedEngine` at an agent's sizes. It has no model, so no KV is written or checked."""

import asyncio
import random
import time
from unittest import mock

import msgspec
from vllm.v1.core import kv_cache_planning
from vllm.v1.outputs import ModelRunnerOutput

from kvfabric.engines.vllm.server.jobs import EngineServer
from tests.engines.vllm.stepped import SteppedEngine, end_step


def tokens_of(length, seed=0):
    return list(random.Random(seed).randbytes(length))


def to_prefill(job):
    return {"do_remote_decode": True, "kvfabric": {"job": job}}


def to_decode(prefiller, job):
    ticket = msgspec.to_builtins(prefiller.worker.info.ticket(job))
    return {"do_remote_prefill": True, "kvfabric": {"ticket": ticket, "job": job}}


class FullSizeEngine(SteppedEngine):
    def __init__(self, model, role, *, pool_tokens, step_tokens=8192, **more):
        with (
            mock.patch.object(
                EngineServer, "join", mock.AsyncMock()
            ),  # It would poll for a server.
            mock.patch.object(kv_cache_planning, "_check_enough_kv_cache_memory"),
        ):
            super().__init__(
                model,
                role,
                heads=1,
                blocks=pool_tokens // 16,
                step_tokens=step_tokens,
                context=1 << 21,
                most_requests=min(step_tokens, 1024),
                **more,
            )

    def add(self, *arguments, **more):
        request = super().add(*arguments, **more)
        self.tokens.clear()
        return request

    def step(self):
        """Returns the CPU seconds that vLLM's scheduler has taken, with our hooks."""
        scheduler, (half,) = self.scheduler, self.halves
        started = time.thread_time()
        plan = scheduler.schedule()
        spent = time.thread_time() - started
        half.bind_connector_metadata(plan.kv_connector_metadata)
        requests = [scheduler.requests[name] for name in plan.num_scheduled_tokens]
        sampled = [[7] if each.num_computed_tokens >= each.num_tokens else [] for each in requests]
        output = ModelRunnerOutput(
            list(plan.num_scheduled_tokens), sampled, kv_connector_output=end_step(half, plan)
        )
        output = self._aggregator.aggregate([output])
        started = time.thread_time()
        scheduler.update_from_output(plan, output)
        return spent + time.thread_time() - started

    def settle(self):
        """Waits until the worker's loop has done what it has been given, saves included."""

        async def until_quiet():
            await self.worker.cache.flush()
            for _ in range(20):
                await asyncio.sleep(0)

        self.worker.loop.run(until_quiet())


def complete(engines, *requests):
    """Steps until the requests have ended and every block is back."""
    deadline = time.monotonic() + 600
    while not all(each.is_finished() for each in requests) or any(
        engine.scheduler.has_requests() for engine in engines
    ):
        assert time.monotonic() < deadline, "the requests never ended"
        for engine in engines:
            if engine.scheduler.has_requests():
                engine.step()
        time.sleep(0.01)  # This stands for the model's step.
