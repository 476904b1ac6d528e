"""Feeding a router's `Forecast` with the workers' reports, and with the prompts of all routers."""

import asyncio
import math
import time

import msgspec

from kvfabric.router.api.schema import Json
from kvfabric.router.generation import Generation
from kvfabric.router.misses.forecast import Forecast, Sample
from kvfabric.router.misses.history import Miss
from kvfabric.router.telemetry.fleet_metrics import tier_uses
from kvfabric.router.workers.membership import Membership
from kvfabric.router.workers.other_routers import OtherRouters
from kvfabric.scheduler.scheduler import POOL

PERIOD_S = 0.5
"""The reports are read, and the other routers are told of our samples, at most this often."""
_HOST = "host"


class Forecaster:
    """Estimates what each request would gain by more host memory. It belongs to the event loop.

    A session's turns may come through any router. So each replays the samples of all, and counts
    the gains of its own requests.
    """

    def __init__(self, membership: Membership, others: OtherRouters) -> None:
        self._membership = membership
        self._others = others
        self._forecast = Forecast()
        self._followed = -math.inf
        self._untold: list[Sample] = []
        self._tasks: set[asyncio.Task[None]] = set()
        others.topics["sampled"] = self._replay_theirs

    def gains(self, generation: Generation) -> dict[int, float]:
        """Enter a served request, and return the tokens that it would gain, by multiple."""
        hints = generation.hints
        if hints is None:
            return {}
        self._follow_reports()
        size = hints.chunk_tokens
        chunks = hints.chunks[: max(generation.prompt_tokens - 1, 0) // size]
        pooled = generation.decoder_receipt.hits.get(POOL, 0)
        sample = self._forecast.sample(chunks, pooled // size, generation.cached_tokens // size)
        if sample is None:
            return {}
        self._tell_soon(sample)
        gains = self._forecast.replay(sample)
        if generation.miss in (Miss.CLEARED, Miss.DECLINED):
            return {}
        return {factor: count * size for factor, count in gains.items()}

    def _follow_reports(self) -> None:
        now = time.monotonic()
        if now - self._followed >= PERIOD_S:
            self._followed = now
            uses = tier_uses(self._membership.workers()).items()
            self._forecast.follow({name: use for (name, tier), use in uses if tier == _HOST})

    def _tell_soon(self, sample: Sample) -> None:
        if not self._untold:
            task = asyncio.create_task(self._tell_others())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._untold.append(sample)

    async def _tell_others(self) -> None:
        await asyncio.sleep(PERIOD_S)
        samples, self._untold = self._untold, []
        # They are packed, so that the worker which passes them on need not parse them.
        await self._others.ask("sampled", samples=msgspec.msgpack.encode(samples))

    def _replay_theirs(self, samples: bytes) -> list[Json]:
        self._follow_reports()
        for sample in msgspec.msgpack.decode(samples, type=list[Sample]):
            self._forecast.replay(sample)
        return []
