"""Sending a workload to an OpenAI-compatible endpoint, and timing the answers.

It uses the router's HTTP client, because httpx's own CPU time would distort the timings.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.bench.serve.workloads import ChatTurn, ServeWorkload
from kvfabric.router.admin.client import CacheClient, base_of, key_headers
from kvfabric.router.http.callers import CHALLENGE, derived_admin_key
from kvfabric.router.http.client import HttpClient, HttpError

REQUEST_TIMEOUT_S = 3600
PROBE_TIMEOUT_S = 30


class ServeRow(msgspec.Struct, kw_only=True):
    """A row reports one workload on one endpoint. ITL is the latency between two tokens."""

    name: str
    cache: str
    requests: int
    failed: int
    rejected: int
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p99_s: float
    itl_p50_s: float
    itl_p99_s: float
    requests_per_s: float
    output_tokens_per_s: float
    hit_rate: float
    """The share of prompt tokens that were cached."""
    handoff_wait_p50_s: float
    """The median time from the end of prefill until the decoder has the KV."""
    first_error: str | None


class StreamedAnswer(NamedTuple):
    """A streamed answer. `times` says when each of its chunks came."""

    tokens: list[int]
    ttft: float
    times: list[float]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    receipt: dict[str, Any]


async def headers_for(url: str, other_key: str | None = None) -> dict[str, str]:
    """Return the key that an endpoint asks for. Ours goes to nothing but a router."""
    with contextlib.suppress(HttpError):  # The requests that follow will report it.
        async with HttpClient() as http:
            route = f"{base_of(url)}/v1/models"
            with await http.open("GET", route, timeout=PROBE_TIMEOUT_S) as response:
                if response.headers.get("www-authenticate") == CHALLENGE:
                    return key_headers(url) or key_headers(url, derived_admin_key())
    return key_headers(url, other_key) if other_key else {}


async def ask(
    http: HttpClient, url: str, prompt: list[int], output_tokens: int, salt: str
) -> StreamedAnswer | None:
    """Stream one completion of exactly that length. The result is None if it gets a 429."""
    body = {
        "prompt": prompt,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_salt": salt,
    }
    tokens: list[int] = []
    times = []
    chunk: dict[str, Any] = {}
    route = f"{url}/v1/completions"
    sent_at = time.perf_counter()
    with await http.open("POST", route, json=body, timeout=REQUEST_TIMEOUT_S) as response:
        if response.status == 429:
            return None
        if response.status != 200:
            raise KVFabricError(f"{response.status}: {(await response.read_all()).excerpt()}")
        async for chunk in response.json_events():
            if "error" in chunk:
                raise KVFabricError(str(chunk["error"])[:300])
            if chunk["choices"]:
                tokens += chunk["choices"][0].get("token_ids") or []
                times.append(time.perf_counter())
    if "usage" not in chunk or not times:
        raise KVFabricError("the stream ended early")
    usage = chunk["usage"]
    return StreamedAnswer(
        tokens=tokens,
        ttft=times[0] - sent_at,
        times=times,
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        output_tokens=usage["completion_tokens"],
        receipt=chunk.get("kvfabric", {}),
    )


class _WorkloadRun:
    """A run plays sessions against one endpoint. It belongs to one event loop."""

    def __init__(self, http: HttpClient, url: str, cache: bool) -> None:
        self._http, self._url, self._cache = http, url, cache
        self._salt = secrets.token_hex(8)  # No run may hit the cache of an earlier one.
        self.answers: list[StreamedAnswer | None] = []
        """A request that got a 429 has None."""
        self.errors: list[str] = []
        self._starts: set[tuple[str, int]] = set()
        """The salts and first tokens of the prompts that a router of ours has cached."""

    def clear_prompts(self) -> None:
        """Take the run's prompts out of the cache again, if we may. This blocks."""
        with contextlib.suppress(KVFabricError):
            cache = CacheClient(self._url)
            for salt, token in self._starts:
                cache.clear(tokens=[token], cache_salt=salt)

    async def play(
        self, sessions: list[list[ChatTurn]], concurrency: int, on_request: Callable[[], None]
    ) -> float:
        """Play all the sessions side by side, and return the seconds that they took."""
        slots = asyncio.Semaphore(concurrency)
        started = time.perf_counter()

        async def converse(session: list[ChatTurn]) -> None:
            history: list[int] = []
            for turn in session:
                await asyncio.sleep(started + turn.at - time.perf_counter())
                history += turn.tokens
                async with slots:
                    try:
                        history += await self._ask(history, turn.output_tokens)
                    except KVFabricError as error:
                        self.errors.append(describe(error))
                on_request()

        await asyncio.gather(*map(converse, sessions))
        return time.perf_counter() - started

    async def _ask(self, prompt: list[int], output_tokens: int) -> list[int]:
        """Send one request, keep its answer, and return that answer's tokens."""
        salt = self._salt if self._cache else secrets.token_hex(8)
        answer = await ask(self._http, self._url, prompt, output_tokens, salt)
        self.answers.append(answer)
        if answer and answer.receipt:
            self._starts.add((salt, prompt[0]))
        return answer.tokens if answer else []


async def measure(
    name: str,
    url: str,
    workload: ServeWorkload,
    concurrency: int,
    cache: bool,
    on_request: Callable[[], None],
    other_key: str | None = None,
) -> ServeRow:
    """Run a workload against an endpoint, and return its row of the report.

    With the cache off, each request has a salt of its own, and so has nothing to reuse.
    """
    async with HttpClient(await headers_for(url, other_key)) as http:
        run = _WorkloadRun(http, base_of(url), cache)
        await run.play(workload.warm_up if cache else [], concurrency, on_request)
        run.answers.clear()  # Of the warm-up, only the errors count.
        at_once = len(workload.sessions) if workload.paced else concurrency
        seconds = await run.play(workload.sessions, at_once, on_request)
    await asyncio.to_thread(run.clear_prompts)
    served = [answer for answer in run.answers if answer]
    ttfts = [answer.ttft for answer in served]
    gaps = [gap for answer in served for gap in np.diff(answer.times).tolist()]
    timelines = [answer.receipt.get("timeline_ms", {}) for answer in served]
    waits = [each["loaded"] - each["prefilled"] for each in timelines if "prefilled" in each]
    prompt_tokens = sum(answer.prompt_tokens for answer in served)
    return ServeRow(
        name=name,
        cache="on" if cache else "off",
        requests=len(served),
        failed=len(run.errors),
        rejected=len(run.answers) - len(served),
        ttft_mean_s=float(np.mean(ttfts or [0])),
        ttft_p50_s=_percentile(ttfts, 50),
        ttft_p99_s=_percentile(ttfts, 99),
        itl_p50_s=_percentile(gaps, 50),
        itl_p99_s=_percentile(gaps, 99),
        requests_per_s=len(served) / seconds,
        output_tokens_per_s=sum(answer.output_tokens for answer in served) / seconds,
        hit_rate=sum(answer.cached_tokens for answer in served) / max(prompt_tokens, 1),
        handoff_wait_p50_s=_percentile(waits, 50) / 1e3,
        first_error=run.errors[0] if run.errors else None,
    )


def _percentile(values: list[float], rank: int) -> float:
    return float(np.percentile(values or [0], rank))
