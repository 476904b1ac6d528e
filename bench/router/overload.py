"""What our router does with ten times the requests that it can answer."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
import uvloop

from kvfabric.bench.router.bodies import LONG_TOKENS, completions
from kvfabric.bench.router.client import LoadClient, TimedStatus
from kvfabric.bench.router.rig import Rig, RouterProcess

WORKERS = 64
ANSWER_TOKENS = 50
FACTOR = 10
FIRST_RATE = 120.0
RATE_STEP = 1.15
SETTLING_S = 2.5
"""A rate is counted only after this long, which is more than an answer takes."""
STEP_S = 2.0
OVERLOAD_S = 16.0
MAX_WAITING = 8000
_TICK_S = 0.005


class Overload(msgspec.Struct):
    """The rates are in requests a second."""

    ceiling: float
    offered: float
    answered: float
    refused: float
    failed: int
    """These got neither a whole answer nor a 429."""
    refusal_p50_ms: float
    refusal_p99_ms: float
    dropped_workers: int
    memory_halfway_bytes: int
    memory_at_end_bytes: int


@dataclass
class _Period:
    """Holds the answers that have ended within some seconds."""

    seconds: float
    answers: list[TimedStatus] = field(default_factory=list)

    def rate(self, status: int) -> float:
        return sum(answer.status == status for answer in self.answers) / self.seconds


class _Traffic:
    """Sends requests at a steady rate, whether or not the earlier ones have been answered."""

    def __init__(self, port: int, bodies: Iterator[bytes]) -> None:
        self._client = LoadClient(port)
        self._bodies = bodies
        self._waiting: set[asyncio.Task[None]] = set()
        self._period = _Period(0)

    async def send(self, rate: float, seconds: float) -> _Period:
        period = self._period = _Period(seconds)
        started, sent = time.monotonic(), 0
        while (elapsed := time.monotonic() - started) < seconds:
            due = int(elapsed * rate)
            for _ in range(min(due - sent, MAX_WAITING - len(self._waiting))):
                task = asyncio.create_task(self._send_one())
                self._waiting.add(task)
                task.add_done_callback(self._waiting.discard)
            sent = due
            await asyncio.sleep(_TICK_S)
        period.seconds = elapsed
        return period

    async def _send_one(self) -> None:
        answer = await self._client.post(next(self._bodies))
        self._period.answers.append(answer)


def measure_overload(model: str, on_step: Callable[[str], None]) -> Overload:
    """Raise the rate until the router refuses requests, and then send `FACTOR` times its best."""
    with Rig(model, WORKERS) as rig:
        bodies = completions(model, LONG_TOKENS, ANSWER_TOKENS)
        overload = uvloop.run(_overload(rig.ours, bodies, on_step))
        overload.dropped_workers = rig.log().count("stopped answering")
    return overload


async def _overload(
    router: RouterProcess, bodies: Iterator[bytes], on_step: Callable[[str], None]
) -> Overload:
    traffic = _Traffic(router.port, bodies)
    ceiling = await _ceiling(traffic, on_step)
    on_step(f"{FACTOR * ceiling:.0f} requests a second")
    await traffic.send(FACTOR * ceiling, SETTLING_S)
    first = await traffic.send(FACTOR * ceiling, OVERLOAD_S / 2)
    halfway_bytes = router.memory_bytes()
    second = await traffic.send(FACTOR * ceiling, OVERLOAD_S / 2)
    whole = _Period(first.seconds + second.seconds, first.answers + second.answers)
    refusals_ms = [answer.seconds * 1e3 for answer in whole.answers if answer.status == 429]
    percentiles = statistics.quantiles(refusals_ms, n=100) if refusals_ms[1:] else [0.0] * 99
    return Overload(
        ceiling=ceiling,
        offered=len(whole.answers) / whole.seconds,
        answered=whole.rate(200),
        refused=whole.rate(429),
        failed=sum(answer.status not in (200, 429) for answer in whole.answers),
        refusal_p50_ms=percentiles[49],
        refusal_p99_ms=percentiles[98],
        dropped_workers=0,
        memory_halfway_bytes=halfway_bytes,
        memory_at_end_bytes=router.memory_bytes(),
    )


async def _ceiling(traffic: _Traffic, on_step: Callable[[str], None]) -> float:
    """Return the most answers a second, up to the first rate that the router cannot keep."""
    rate, best = FIRST_RATE, 1.0
    while True:
        on_step(f"{rate:.0f} requests a second")
        await traffic.send(rate, SETTLING_S)
        answered = (await traffic.send(rate, STEP_S)).rate(200)
        best = max(best, answered)
        if answered < 0.9 * rate:
            return best
        rate *= RATE_STEP
