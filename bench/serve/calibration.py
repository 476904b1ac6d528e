"""Measuring a running cluster's rates, with requests that each isolate one of them."""

import asyncio
import contextlib
import itertools
import math
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from statistics import median
from typing import Any

import numpy as np

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.net import split_address
from kvfabric.bench.serve.driver import StreamedAnswer, ask, headers_for
from kvfabric.bench.serve.workloads import random_tokens
from kvfabric.router.admin.client import CacheClient, RouterClient, base_of, without_login
from kvfabric.router.http.client import HttpClient
from kvfabric.router.rates import Rates, TierRates
from kvfabric.scheduler.speeds import HANDOFF_S, STEP_TOKENS, Speeds, Step

LONGEST_PREFILL_S = 4.0
LONGEST_STEP_S = 0.25
"""Prompts and batches are doubled until they take this long."""
MAX_BATCH = 256
MAX_STREAMS = 1024
ASSUMED_BYTES_PER_S = 12.5e9
_REPEATS = 4
_SHORT = 32
"""A short prompt has this many tokens, and a step is timed over this many."""
_REPORT_S = 1.2
"""Within this time a worker has saved a prompt, and the router has heard of it."""

Json = dict[str, Any]


class _Calibration:
    """One calibration of one cluster. It belongs to one event loop."""

    def __init__(self, http: HttpClient, url: str, on_step: Callable[[str], None]) -> None:
        self._http = http
        self._url = base_of(url)
        self._on_step = on_step
        self._router = RouterClient(url)
        self._salt = secrets.token_hex(8)
        self._seeds = itertools.count(1)
        self._start = random_tokens(0, 1)
        """Every prompt begins with this token, so that one `clear` finds them all."""
        self._assumed = ["gpus"]
        self._max_batch: int | None = None
        workers = self._workers()
        self._prefillers = [each for each in workers if each["role"] == "prefill"]
        self._decoders = [each for each in workers if each["role"] != "prefill"]
        if not self._decoders:
            raise KVFabricError(f"the cluster at {without_login(url)} has no decode worker")
        if any(each["requests"] for each in workers):
            raise KVFabricError("the cluster is serving other requests, which would skew its rates")
        self._computer = (self._prefillers or self._decoders)[0]
        self._pool_tokens = min(each["blocks"]["total"] * each["block_tokens"] for each in workers)
        context = min(each["context"] for each in workers)
        self._longest = min(context, self._pool_tokens // 2) - 2 * _SHORT
        if self._longest < 4 * _SHORT:
            raise UsageError(f"calibration needs room for prompts of {6 * _SHORT} tokens")

    def _workers(self) -> list[Json]:
        status = self._router.status()
        return [each for each in status["workers"] if each["model"] == status["model"]]

    def _prompt(self, length: int) -> list[int]:
        return self._start + random_tokens(next(self._seeds), length - 1)

    async def _ask(self, prompt: list[int], output_tokens: int = 1) -> StreamedAnswer:
        answer = await ask(self._http, self._url, prompt, output_tokens, self._salt)
        if answer is None:
            raise KVFabricError("the router answered 429. Calibrate one without targets.")
        return answer

    async def run(self) -> Rates:
        """Measure everything, which takes a minute or two, and leave none of its prompts cached."""
        try:
            return await self._measure()
        finally:
            await self._clear(self._start, None)

    async def _measure(self) -> Rates:
        self._on_step("warming up")
        warm_ups = 2 * max(len(self._prefillers), len(self._decoders))
        await asyncio.gather(*(self._ask(self._prompt(4 * _SHORT), 4) for _ in range(warm_ups)))
        short = [await self._ask(self._prompt(_SHORT)) for _ in range(2 * _REPEATS)]
        # Workers that share a host slow each other, so each pool is timed while the other works.
        is_alone = len(self._prefillers) + len(self._decoders) == 1
        async with self._kept_busy(1, _SHORT // 4, is_wanted=not is_alone):
            lone, long_prompt = await self._lone_prompts()
        async with self._kept_busy(len(long_prompt) // 8, 1, is_wanted=bool(self._prefillers)):
            steps = await self._steps()
            context_s = await self._context_s(long_prompt, steps[0].seconds)
        fixed_s, token_s, pair_s = _fit_prefill(lone, steps[0].seconds)
        handoffs = [
            answer.ttft - _prefill_s(answer, steps[0].seconds) - steps[0].seconds
            for answer in short
            if answer.receipt.get("prefill")
        ]
        speeds = Speeds(
            prefill_fixed_s=fixed_s,
            prefill_token_s=max(token_s, 1e-12),
            prefill_pair_s=pair_s,
            decode_steps=tuple(steps),
            decode_context_s=context_s,
            handoff_s=max(median(handoffs or [HANDOFF_S]), 0),
            step_tokens=await self._step_tokens(len(long_prompt), steps[0].seconds),
            mixes_steps=bool(self._computer["url"]),  # vLLM does, and the built-in engine does not
        )
        token_bytes = self._token_bytes(lone)
        if self._max_batch is None:
            self._assumed.append("max_batch")
        return Rates(
            speeds=speeds,
            token_bytes=token_bytes,
            pool_tokens=self._pool_tokens,
            max_batch=self._max_batch or MAX_BATCH,
            link_bytes_per_s=self._link(lone),
            tiers=await self._tiers(long_prompt, token_bytes),
            chunk_tokens=self._computer["chunk_tokens"],
            prefill_workers=len(self._prefillers),
            decode_workers=len(self._decoders),
            assumed=tuple(self._assumed),
        )

    @contextlib.asynccontextmanager
    async def _kept_busy(self, tokens: int, output: int, is_wanted: bool) -> AsyncIterator[None]:
        """Have a request of those lengths run for half of the time that the block lasts."""

        async def repeat() -> None:
            while is_wanted:
                started = time.monotonic()
                await self._ask(self._prompt(tokens), output)
                await asyncio.sleep(time.monotonic() - started)

        task = asyncio.create_task(repeat())
        try:
            yield
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def _lone_prompts(self) -> tuple[list[StreamedAnswer], list[int]]:
        """Time prompts of growing length, new and half cached. Return the longest one too."""
        answers = []
        length = _SHORT
        while True:
            self._on_step(f"prefill of {length:,} tokens")
            for _ in range(_REPEATS):
                prompt = self._prompt(length)
                answers.append(await self._ask(prompt))
            half_cached = prompt[: length // 2] + self._prompt(length - length // 2)
            answers.append(await self._ask(half_cached))
            if length == self._longest or answers[-2].ttft > LONGEST_PREFILL_S:
                return answers, prompt
            length = min(2 * length, self._longest)

    async def _steps(self) -> list[Step]:
        """Time the decode step of growing batches."""
        seconds: dict[int, float] = {}
        decoders = len(self._decoders)
        batch = 1
        while batch <= min(MAX_BATCH, max(MAX_STREAMS // decoders, 1)):
            self._on_step(f"decode of {batch} at once")
            # Answers must be long enough for the last to begin before the first has ended.
            # A prompt of one token goes straight to a decoder.
            tokens = min(max(_SHORT + batch, 4 * _SHORT // batch), self._longest)
            # The router may give one decoder more than its share, so only a lone stream is alone.
            count = batch * decoders if batch > 1 else 1
            streams = (self._ask(self._prompt(1), tokens) for _ in range(count))
            reached, step_s = _fullest_step(await asyncio.gather(*streams))
            seconds[reached] = step_s
            if reached <= batch // 2:
                self._max_batch = max(seconds)
            if step_s > LONGEST_STEP_S or self._max_batch:
                break
            batch *= 2
        return [Step(batch, step_s) for batch, step_s in sorted(seconds.items())]

    async def _context_s(self, long_prompt: list[int], step_s: float) -> float:
        """Find what each token of context adds to a step."""
        self._on_step("decode of a long prompt")
        answer = await self._ask(long_prompt, 2 * _SHORT)
        return max(float(np.mean(np.diff(answer.times))) - step_s, 0) / len(long_prompt)

    async def _step_tokens(self, length: int, step_s: float) -> int:
        """Count how often a prefill holds up a stream on the same worker."""
        if not self._prefillers:
            self._on_step("prefill beside decode")
            tokens = min(4 * _SHORT, self._longest)
            streams = asyncio.gather(*(self._ask(self._prompt(1), tokens) for _ in self._decoders))
            await asyncio.sleep(8 * step_s)
            long = await self._ask(self._prompt(length))
            for stream in await streams:
                stalls = np.count_nonzero(np.diff(stream.times) > 2 * step_s)
                is_beside = stream.receipt["decode"] == long.receipt["decode"]
                if is_beside and stalls and stream.times[-1] > long.times[0]:
                    return length // int(stalls)
        self._assumed.append("speeds.step_tokens")
        return STEP_TOKENS

    def _token_bytes(self, answers: list[StreamedAnswer]) -> int:
        """Take a token's size from the largest handoff, which has windows and states too."""
        reported: int = self._computer["token_bytes"]
        receipt = max((each.receipt for each in answers), key=lambda each: each["bytes"])
        if not receipt["transferred_tokens"]:
            self._assumed.append("token_bytes")
            return max(reported, 1)
        # A handoff may move whole blocks.
        block = self._computer["block_tokens"]
        tokens = math.ceil(receipt["transferred_tokens"] / block) * block
        return max(reported, int(receipt["bytes"] // tokens), 1)

    def _link(self, answers: list[StreamedAnswer]) -> float:
        largest = sorted((each.receipt for each in answers), key=lambda each: each["bytes"])
        timed = [each for each in largest[-_REPEATS:] if each["bytes"] and each["transfer_ms"]]
        if timed:
            return float(median(each["bytes"] / each["transfer_ms"] * 1e3 for each in timed))
        self._assumed.append("link_bytes_per_s")
        return ASSUMED_BYTES_PER_S

    async def _tiers(self, prompt: list[int], token_bytes: int) -> tuple[TierRates, ...]:
        """Have a prompt loaded from each tier, by clearing it from all the others."""
        names = list(self._computer["tiers"])
        for name in names:
            self._on_step(f"loading from {name}")
            await self._ask(prompt)
            await asyncio.sleep(_REPORT_S)
            # A worker's first load includes warming up, and does not count once it has a second.
            for _ in range(2):
                for other in ["pool", *names[: names.index(name)]]:
                    await self._clear(prompt, other)
                await asyncio.sleep(_REPORT_S)
                await self._ask(prompt)
        await asyncio.sleep(_REPORT_S if names else 0)
        workers = self._workers()
        is_on_one_host = len({split_address(each["address"])[0] for each in workers}) == 1
        tiers = []
        for name, use in self._computer["tiers"].items():
            rates = [each["tier_rates"][name] for each in workers if name in each["tier_rates"]]
            speed = median(rates) * token_bytes if rates else ASSUMED_BYTES_PER_S
            if not rates:
                self._assumed.append(f"tiers.{name}")
            shared = is_on_one_host if name == "disk" else name != "host"
            tiers.append(
                TierRates(name=name, bytes=use["budget"], bytes_per_s=speed, shared=shared)
            )
        return tuple(tiers)

    async def _clear(self, prompt: list[int], tier: str | None) -> None:
        """Clear our own prompt. If the cluster cannot, the tiers below are labelled as assumed."""
        clear = CacheClient(self._url).clear
        with contextlib.suppress(KVFabricError):
            await asyncio.to_thread(clear, tokens=prompt, cache_salt=self._salt, tier=tier)


def _prefill_s(answer: StreamedAnswer, step_s: float) -> float:
    """Return how long a lone request's prefill took, without its handoff and its first step."""
    if not answer.receipt.get("prefill"):
        return answer.ttft
    prefilled_ms = answer.receipt["timeline_ms"].get("prefilled")
    return prefilled_ms / 1e3 if prefilled_ms else max(answer.ttft - step_s, answer.ttft / 2)


def _fit_prefill(answers: list[StreamedAnswer], step_s: float) -> list[float]:
    """Find the three terms of `Speeds.prefill_s` with the least relative error, none negative."""
    tokens = np.array([each.prompt_tokens for each in answers], float)
    cached = np.array([each.cached_tokens for each in answers], float)
    seconds = np.array([_prefill_s(each, step_s) for each in answers])
    terms = np.stack([np.ones_like(tokens), tokens - cached, (tokens**2 - cached**2) / 2], axis=1)
    relative = terms / seconds[:, None]
    kept = np.ones(3, bool)
    while True:
        solution = np.zeros(3)
        solution[kept] = np.linalg.lstsq(relative[:, kept], np.ones_like(seconds))[0]
        if solution.min() >= 0:
            return [float(each) for each in solution]
        kept[solution.argmin()] = False


def _fullest_step(answers: list[StreamedAnswer]) -> tuple[int, float]:
    """Return the largest batch that a decoder held for some steps, and their mean time."""
    by_decoder = defaultdict(list)
    for answer in answers:
        by_decoder[answer.receipt["decode"]].append(np.array(answer.times))
    gaps_by_batch: dict[int, list[float]] = defaultdict(list)
    for streams in by_decoder.values():
        starts = np.sort([times[0] for times in streams])
        ends = np.sort([times[-1] for times in streams])
        for times in streams:
            middles = (times[1:] + times[:-1]) / 2
            batches = np.searchsorted(starts, middles) - np.searchsorted(ends, middles)
            for batch, gap in zip(batches.tolist(), np.diff(times).tolist(), strict=True):
                gaps_by_batch[batch].append(gap)
    lasting = [batch for batch, gaps in gaps_by_batch.items() if batch and len(gaps) >= 4 * batch]
    if not lasting:
        raise KVFabricError("the answers did not come token by token, so no step can be timed")
    return max(lasting), float(np.mean(gaps_by_batch[max(lasting)]))


async def calibrate(
    url: str, on_step: Callable[[str], None], engine_key: str | None = None
) -> Rates:
    """Measure the rates of the idle cluster at `url`. `on_step` is told what is measured next."""
    async with HttpClient(await headers_for(url, engine_key)) as http:
        return await _Calibration(http, url, on_step).run()
