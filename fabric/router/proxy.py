"""One request's way through vLLM workers. Both get it at once, so the KV streams during prefill."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Any, TypeVar

import msgspec

from kvfabric.control.messages import Expect, Failed, Fetch, Loaded, Prompt, Sampling
from kvfabric.router.cluster import Cluster, Job
from kvfabric.router.errors import ApiError, invalid
from kvfabric.router.generation import Generation
from kvfabric.router.placer import Placer, Route
from kvfabric.router.prompts import Prompts
from kvfabric.router.relay import Relay, add_totals, is_batch
from kvfabric.router.upstream import EngineFailed, EngineRefused, Json, Upstream

COMPLETIONS = ("/v1/completions", "/v1/chat/completions")
RECEIPT_WAIT_S = 1.0
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_NOT_FOR_PREFILL = ("stream_options", "min_tokens", "best_of", "n", "background", "store")

Result = TypeVar("Result")


def refuse_transfer_params(fields: Json) -> None:
    extra = fields.get("vllm_xargs")
    for holder in (fields, extra if isinstance(extra, dict) else {}):
        if holder.get("kv_transfer_params") is not None:
            raise invalid(
                "The router sets kv_transfer_params itself. Leave them out.",
                "kv_transfer_params",
                "unsupported_parameter",
            )


class _Attempt:
    """Follows a decoder's job. Its failure interrupts whatever waits for that decoder's HTTP."""

    def __init__(self, job: Job, route: Route, generation: Generation, placer: Placer) -> None:
        self.loaded = asyncio.Event()
        self._failure: str | None = None
        self._alarm: asyncio.Timeout | None = None
        self.follower = asyncio.create_task(self._follow(job, route, generation, placer))

    async def _follow(self, job: Job, route: Route, generation: Generation, placer: Placer) -> None:
        while isinstance(event := await job.events.get(), Loaded):
            generation.decoder_receipt = event.receipt
            placer.arrived(route)
            self.loaded.set()
        self._failure = event.reason if isinstance(event, Failed) else "it is not a vLLM worker"
        if self._alarm:
            self._alarm.reschedule(0)

    async def wait(self, work: Awaitable[Result]) -> Result:
        try:
            async with asyncio.timeout(0 if self._failure else None) as self._alarm:
                return await work
        except TimeoutError:
            raise EngineFailed(self._failure) from None
        finally:
            self._alarm = None

    async def receipt(self) -> None:
        """It was sent before the first token was made, but comes by another way."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.loaded.wait(), RECEIPT_WAIT_S)


class Proxy:
    def __init__(
        self, cluster: Cluster, placer: Placer, prompts: Prompts, upstream: Upstream
    ) -> None:
        self._cluster, self._placer = cluster, placer
        self._prompts, self._upstream = prompts, upstream

    async def prepare(self, fields: Json, tenant: str | None) -> Generation:
        """vLLM checks the request and tokenizes it. Our tokens only help to place it."""
        refuse_transfer_params(fields)
        salt, lossy = fields.get("cache_salt"), fields.pop("allow_lossy_cache", False) is True
        if salt is not None and not isinstance(salt, str):
            raise invalid("cache_salt must be a string.", "cache_salt")
        prompt = Prompt(await self._guess_tokens(fields), salt, tenant, lossy)
        if folded := prompt.folded_salt():
            fields["cache_salt"] = folded
        return Generation(secrets.token_hex(12), prompt, Sampling(1))

    async def _guess_tokens(self, fields: Json) -> list[int]:
        context = max((worker.info.context for worker in self._cluster.workers()), default=1)
        try:
            return (await self._prompts.tokens_of(fields))[: context - 1]
        except ApiError:
            return []

    async def answer(
        self, path: str, fields: Json, headers: dict[str, str], generation: Generation
    ) -> AsyncGenerator[Json | bytes, None]:
        """The chunks of a stream, or else the one whole response."""
        stream = fields.get("stream") is True
        relay = Relay(path, fields, generation) if stream and path in COMPLETIONS else None
        generation.alone = is_batch(fields)
        if generation.alone:
            generation.note_fallback("recomputed, because a batch of prompts is not handed over")
        hints, has_begun = await self._placer.hints(generation.prompt), False
        while True:
            async with contextlib.AsyncExitStack() as stack:
                route = stack.enter_context(self._placer.route(generation, hints))
                path, body = relay.next_request() if relay else (path, fields)
                attempt, events = self._start(route, path, body, headers, generation, stack)
                try:
                    async for chunk in self._chunks(attempt, events, relay, generation, stream):
                        has_begun = True
                        generation.note_token()
                        yield chunk
                    return
                except EngineFailed as error:
                    generation.note_failure(route.decoder.info, str(error))
            if has_begun and not (relay and relay.can_resume):
                raise ApiError(502, f"The answer was cut off: {generation.fallbacks[-1]}.")

    async def _chunks(
        self,
        attempt: _Attempt,
        events: AsyncIterator[bytes],
        relay: Relay | None,
        generation: Generation,
        stream: bool,
    ) -> AsyncIterator[Json | bytes]:
        while (event := await attempt.wait(anext(events, None))) is not None:
            if not stream:
                await attempt.receipt()
                yield add_totals(_decode(event), generation)
            elif not relay:
                yield event + b"\n\n"
            elif event.startswith(b"data: {"):
                for chunk in relay.push(_decode(event.removeprefix(b"data: "))):
                    yield chunk
        if relay:
            await attempt.receipt()
            for chunk in relay.end():
                yield chunk

    def _start(
        self,
        route: Route,
        path: str,
        body: Json,
        headers: dict[str, str],
        generation: Generation,
        stack: contextlib.AsyncExitStack,
    ) -> tuple[_Attempt, AsyncIterator[bytes]]:
        name, prompt = route.decision.job, generation.prompt
        work = len(prompt.tokens) - route.decision.estimate.cached_tokens
        ours: Json = {"job": name, "scope": prompt.folded_fields()}
        computers = ours | self._lend_prefix(route, prompt, stack)
        params: Json = {"kvfabric": computers}
        headers = {"x-request-id": name, **headers, "content-type": "application/json"}
        if route.prefiller:
            lease = stack.enter_context(
                self._cluster.assign(route.prefiller, Expect(name, work, True))
            )
            url = f"{route.prefiller.info.url}{path}"
            prefill = asyncio.create_task(
                self._prefill(url, headers, _for_prefill(body, computers), lease)
            )
            stack.callback(prefill.cancel)
            ticket = route.prefiller.info.ticket(name)
            params, work = {"do_remote_prefill": True, "kvfabric": ours | {"ticket": ticket}}, 0
        job = stack.enter_context(self._cluster.assign(route.decoder, Expect(name, work, False)))
        attempt = _Attempt(job, route, generation, self._placer)
        stack.callback(attempt.follower.cancel)
        data = msgspec.json.encode(body | {"kv_transfer_params": params})
        url, stream = f"{route.decoder.info.url}{path}", body.get("stream") is True
        events = self._upstream.ask("POST", url, headers, data, stream=stream)
        stack.push_async_callback(events.aclose)
        return attempt, events

    def _lend_prefix(self, route: Route, prompt: Prompt, stack: contextlib.AsyncExitStack) -> Json:
        """Returns what the worker that computes the prompt needs to fetch it."""
        if not (route.peer and route.decision.peer):
            return {}
        lent = msgspec.structs.replace(prompt, tokens=prompt.tokens[: route.decision.peer.tokens])
        ticket = self._cluster.lend(route.peer, f"{route.decision.job}/prefix", lent, stack)
        return {"fetch": Fetch(ticket, len(lent.tokens))}

    async def _prefill(self, url: str, headers: dict[str, str], body: Json, lease: Job) -> None:
        """If it fails, the lease is revoked, which tells the decoder to recompute at once."""
        try:
            async for _ in self._upstream.ask(
                "POST", url, headers, msgspec.json.encode(body), stream=False
            ):
                pass
        except (EngineFailed, EngineRefused):
            lease.cancel()


def _for_prefill(body: Json, ours: Json) -> Json:
    limits = {name: 1 for name in _LENGTHS if name in body}
    return {
        **{name: value for name, value in body.items() if name not in _NOT_FOR_PREFILL},
        **({"max_output_tokens": 1} if "input" in body else {"max_tokens": 1}),
        **limits,
        "stream": False,
        "kv_transfer_params": {"do_remote_decode": True, "kvfabric": ours},
    }


def _decode(content: bytes) -> Json:
    try:
        answer: dict[str, Any] = msgspec.json.decode(content, type=Json)
    except msgspec.DecodeError as error:
        raise EngineFailed(f"its answer is not JSON: {error}") from None
    return answer
