"""Joining the routers as one `vllm serve`, and running their jobs.

The router posts each request to vLLM's HTTP server, and sends this worker an `Expect` job with
the same name. The job carries the receipt back, or holds a prefill's offer.
"""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import ssl
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec
import psutil

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.lifecycle import run_until_first_ends, until_cancelled
from kvfabric.base.net import join_address
from kvfabric.base.secret import engine_path
from kvfabric.control.records import Receipt
from kvfabric.control.routing import Expect, FirstToken, Job, Loaded, seen_prompt
from kvfabric.engines.vllm.server.health import EngineHealth
from kvfabric.worker.adapter import Send
from kvfabric.worker.kv_worker import KVWorker
from kvfabric.worker.options import WorkerOptions
from kvfabric.worker.routers import MAX_JOBS, Routers

log = logging.getLogger(__name__)

POLL_S = 0.25
COMPLAIN_AFTER_S = 300.0
HEALTH_TIMEOUT_S = 2.0
PREFILL_TIMEOUT_S = 3600.0


@dataclass
class _RoutedRequest:
    """One of the router's requests. Its job and its HTTP request may come in either order."""

    job: Expect | None = None
    has_arrived: bool = False
    loaded: "asyncio.Future[Loaded]" = field(default_factory=asyncio.Future)
    has_token: asyncio.Event = field(default_factory=asyncio.Event)


class EngineServer:
    """Stands for the engine's HTTP server, which is this process's parent.

    It belongs to the worker's event loop. The engine's thread posts the `on_` methods; those
    about a request only if it came from our router.
    """

    def __init__(
        self, worker: KVWorker, health: EngineHealth, settings: WorkerOptions, api_key: str | None
    ) -> None:
        self._worker = worker
        self._health = health
        self._host = settings.host
        self._url = settings.url and settings.url.rstrip("/")
        credentials = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._headers = credentials | worker.info.headers
        self._server_to_stop = os.getppid() if settings.url is None else None
        """This process is stopped after a drain. A server that had to be named may be another."""
        self._is_asleep = False
        self._routers: Routers | None = None
        self._requests: OrderedDict[str, _RoutedRequest] = OrderedDict()
        self._on_their_way: dict[str, Expect] = {}
        self._needing_steps = 0
        self.expected_tokens = 0
        """The prompt tokens to compute in requests that are still on their way."""

    async def join(self, router: str, needed_processes: tuple[str, ...]) -> None:
        """Wait until the server is healthy, and then serve the router until the server exits.

        Requests also wait for the server's descendants that have one of those parts in their title.
        """
        worker = self._worker
        self._url = await self._find()
        worker.info = msgspec.structs.replace(worker.info, url=self._url)
        log.info(
            "joining the router at %s as %s", router, self._url.removesuffix(engine_path() or "")
        )
        processes = await asyncio.to_thread(_parents_descendants, needed_processes)
        await run_until_first_ends(
            self._attend(router),
            self._health.run(self._url, processes),
            worker.admin.keep_pins(),
            _parent_exit(),
        )

    async def _attend(self, router: str) -> None:
        """Be a member of the routers whenever the engine is awake and well, until it drains."""
        while True:
            routers = self._routers = Routers(router, self._worker)
            await run_until_first_ends(routers.run(), self._until_unfit(routers))
            if routers.is_dismissed:
                log.info("drained. This server takes no more requests from the routers.")
                if self._server_to_stop == os.getppid():
                    os.kill(os.getppid(), signal.SIGTERM)
                await until_cancelled()
            await _until(lambda: not self._is_asleep and self._health.trouble is None)
            log.info("joining the router again")

    async def _until_unfit(self, routers: Routers) -> None:
        worker, health = self._worker, self._health
        incarnation = worker.info.incarnation
        await _until(
            lambda: self._is_asleep or health.trouble or worker.info.incarnation != incarnation
        )
        if self._is_asleep:
            await run_until_first_ends(routers.drain(), _until(lambda: not self._is_asleep))
        elif health.trouble:
            log.warning("leaving the router, because %s", health.trouble)
            routers.trouble = health.trouble

    def on_shutdown(self) -> None:
        """Take no more requests, as the engine exits once those that run have ended."""
        self._server_to_stop = None
        if self._routers is not None:
            self._routers.dismiss()

    def on_sleep(self) -> None:
        """Take no more requests, and leave the router once those that run have ended."""
        self._is_asleep = True
        self._health.pulses = []

    def on_wake(self, pulses: list[str]) -> None:
        """Join the router again. The ranks now answer at those addresses."""
        self._is_asleep = False
        self._health.pulses = pulses

    async def _find(self) -> str:
        """Return the server's URL. An engine does not tell its connectors, so look at its ports."""
        advice = "cannot find the engine's HTTP server, and so not the router. Set `url`."
        complaint = asyncio.get_running_loop().call_later(COMPLAIN_AFTER_S, log.warning, advice)
        try:
            while True:
                urls = [self._url] if self._url else await asyncio.to_thread(self._parents_urls)
                for url in urls:
                    if await _status_of(f"{url}/health") != 200:
                        continue
                    status = await _status_of(f"{url}/version")
                    if status is not None:  # A guarded server answers only below its secret path.
                        return url + (engine_path() or "") if status == 403 else url
                await asyncio.sleep(POLL_S)
        finally:
            complaint.cancel()

    def _parents_urls(self) -> list[str]:
        parent = psutil.Process().parent()
        urls = []
        for connection in parent.net_connections("tcp") if parent else []:
            if connection.status == psutil.CONN_LISTEN and connection.laddr:
                address, port = connection.laddr
                is_wildcard = ipaddress.ip_address(address).is_unspecified
                urls.append(f"http://{join_address(self._host if is_wildcard else address, port)}")
        return urls

    async def complete(self, body: dict[str, Any]) -> None:
        """Post a completion request to the server. Only a request makes its engine compute."""
        url = f"{self._url}/v1/completions"
        response = await _call("POST", url, PREFILL_TIMEOUT_S, json=body, headers=self._headers)
        if response.status_code != 200:
            raise UsageError(f"the engine refused the prompt: {response.text[:300]}")

    # ---- the router's requests ----

    async def serve(self, job: Job, send: Send) -> None:
        """Run an `Expect` job. A decoder's lasts until the router cancels it."""
        if not isinstance(job, Expect):
            raise UsageError(f"this engine takes no job of the kind {type(job).__name__}")
        request = self._request(job.job)
        request.job = job
        if not request.has_arrived:
            self._expect(job)
        try:
            if job.is_prefiller:
                await self._worker.agent.offer(name=job.job)
            else:
                send(await request.loaded)
                await request.has_token.wait()
                send(FirstToken(job.job))
                await until_cancelled()
        finally:
            self._requests.pop(job.job, None)
            self._stop_expecting(job.job)

    def on_arrival(self, job: str) -> None:
        """Record that a job's HTTP request has reached the engine."""
        self._request(job).has_arrived = True
        self._stop_expecting(job)

    def on_receipt(
        self, job: str, receipt: Receipt, prompt: "array[int] | None", media: tuple[str, ...]
    ) -> None:
        """Send the router a job's receipt. If a request has several choices, the first's counts.

        The router also learns the `prompt`, if that is what its client's request became.
        """
        request = self._requests.get(job)
        if request is None or request.loaded.done():
            return
        seen = None
        # No prompt is kept for a job that is late, because it may never come.
        if prompt is not None and request.job is not None and not request.job.is_prefiller:
            seen = seen_prompt(request.job.expected, prompt, media)
        request.loaded.set_result(Loaded(job, receipt, seen))

    def on_first_token(self, job: str) -> None:
        """Tell the router that a job has its first token. An unstreamed answer hides that."""
        if job in self._requests:  # The router may have cancelled it.
            self._requests[job].has_token.set()

    @property
    def expects_requests(self) -> bool:
        """True while one of the router's requests has not reached the engine."""
        return self._needing_steps > 0

    def _expect(self, job: Expect) -> None:
        self._stop_expecting(job.job)
        self._on_their_way[job.job] = job
        self._needing_steps += not job.is_passed_on
        self.expected_tokens += job.tokens

    def _stop_expecting(self, name: str) -> None:
        job = self._on_their_way.pop(name, None)
        if job is not None:
            self._needing_steps -= not job.is_passed_on
            self.expected_tokens -= job.tokens

    def _request(self, job: str) -> _RoutedRequest:
        if job not in self._requests:
            self._requests[job] = _RoutedRequest()
            if len(self._requests) > 2 * MAX_JOBS:  # The oldest is one whose job never came.
                self._requests.popitem(last=False)
        return self._requests[job]


async def _call(method: str, url: str, timeout: float, **content: Any) -> httpx.Response:
    """Call the server. httpx's client would log its secret path, and might send it to a proxy."""
    verify = url.startswith("https:") and ssl.create_default_context()
    try:
        async with asyncio.timeout(timeout), httpx.AsyncHTTPTransport(verify=verify) as transport:
            request = httpx.Request(method, url, **content)
            if request.url.userinfo and "Authorization" not in request.headers:
                login = httpx.BasicAuth(request.url.username, request.url.password)
                request = next(login.auth_flow(request))
            response = await transport.handle_async_request(request)
            await response.aread()
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        raise KVFabricError(f"the engine's server did not answer: {describe(error)}") from None
    return response


async def _status_of(url: str) -> int | None:
    try:
        return (await _call("GET", url, HEALTH_TIMEOUT_S)).status_code
    except KVFabricError:
        return None


def _parents_descendants(titles: tuple[str, ...]) -> list[psutil.Process]:
    parent = psutil.Process().parent()
    found = []
    for process in parent.children(recursive=True) if parent else []:
        with contextlib.suppress(psutil.Error):
            if any(title in " ".join(process.cmdline()[:1]) for title in titles):
                found.append(process)
    return found


async def _parent_exit() -> None:
    """Return once our parent has gone. An engine outlives a server that was killed."""
    parent = os.getppid()
    await _until(lambda: os.getppid() != parent)


async def _until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(POLL_S)
