"""Passing a request that needs no handoff on to one vLLM worker."""

import logging
import secrets
from collections.abc import Callable
from typing import NamedTuple

from kvfabric.control.routing import Expect
from kvfabric.router.engines.vllm.monitor import JobMonitor
from kvfabric.router.engines.vllm.upstream import check_status
from kvfabric.router.errors import ApiError, EngineFailed
from kvfabric.router.flow import MAX_ATTEMPTS
from kvfabric.router.http.client import HttpClient, HttpError
from kvfabric.router.http.exchange import Response
from kvfabric.router.workers.members import Member

log = logging.getLogger(__name__)

_HEADERS_FOR_CLIENT = ("content-type", "metadata")
"""`metadata` describes embeddings that were asked for as bytes."""


class Outgoing(NamedTuple):
    """A request as a worker will get it."""

    method: str
    path: str
    headers: dict[str, str]
    body: bytes | None = None
    model: object = None
    """The request's `model`, which may name an adapter."""


class Forwarder:
    """Spreads requests over the workers, and moves those whose worker fails or leaves.

    Each request is also a job of its worker. So it counts as that worker's load, a draining worker
    finishes it, and it fails as soon as the worker is no longer a member.
    """

    def __init__(self, http: HttpClient) -> None:
        self._http = http
        self._turn = 0

    async def send(self, request: Outgoing, pool: Callable[[], list[Member]]) -> Response:
        """Return the answer of the first worker of the pool that gives one. Raises ApiError."""
        failed: list[Member] = []
        causes = ""
        while len(failed) < MAX_ATTEMPTS:
            workers = [worker for worker in pool() if worker not in failed]
            if not workers:
                break
            worker = self._choose(workers, request.model)
            try:
                return await self._ask(worker, request)
            except EngineFailed as error:
                log.warning("%s: %s failed: %s", request.path, worker.info.id, error)
                failed.append(worker)
                causes += f" {worker.info.id} failed: {error}."
        raise ApiError(503, f"No worker can take the request.{causes}")

    def _choose(self, workers: list[Member], model: object) -> Member:
        """Return the worker with the fewest jobs. Equals take turns."""
        with_adapter = [worker for worker in workers if str(model) in worker.report.adapters]
        workers = with_adapter or workers
        fewest_jobs = min(len(worker.jobs) for worker in workers)
        least_busy = [worker for worker in workers if len(worker.jobs) == fewest_jobs]
        self._turn += 1
        return least_busy[self._turn % len(least_busy)]

    async def _ask(self, worker: Member, request: Outgoing) -> Response:
        # No tokens are expected, since the worker reports this request's own once it has it.
        expect = Expect(secrets.token_hex(12), 0, is_prefiller=False, is_passed_on=True)
        with worker.assign(expect) as job:
            monitor = JobMonitor(job)
            response = self._http.send(
                request.method,
                f"{worker.info.url}{request.path}",
                body=request.body,
                headers=request.headers | worker.info.headers,
            )
            try:
                with monitor.watch(response):
                    whole = await response.read_all()
            except HttpError as error:
                raise monitor.failure(error) from None
        check_status(whole, worker.info.url)
        theirs = response.headers
        headers = {name: theirs[name] for name in _HEADERS_FOR_CLIENT if name in theirs}
        return Response(whole.body, headers)
