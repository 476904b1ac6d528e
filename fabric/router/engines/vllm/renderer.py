"""Asking vLLM's own renderer which tokens a request becomes."""

import logging
from collections import Counter
from http import HTTPStatus

import msgspec

from kvfabric.kv.keys import pack_tokens
from kvfabric.router.api.schema import CHAT_PATH, COMPLETION_PATH, Json
from kvfabric.router.engines.vllm.upstream import check_status
from kvfabric.router.errors import ApiError, EngineFailed
from kvfabric.router.http.client import HttpClient, HttpError, WholeResponse
from kvfabric.router.workers.cluster import Cluster
from kvfabric.router.workers.members import Member

log = logging.getLogger(__name__)

MOST_RENDERS = 256
"""One worker is asked for so many at a time. A flood must not keep it from its real requests."""
_NOT_FOR_RENDERING = ("stream", "stream_options", "use_beam_search", "n", "best_of", "background")
_NEEDS_FLAG = (
    "vLLM renders a request to /v1/messages or /v1/responses only with --enable-scale-out, "
    "and a chat only then with all its options."
)


class _Rendered(msgspec.Struct):
    token_ids: list[int]


class _Tokenized(msgspec.Struct):
    token_ids: list[int] = msgspec.field(name="tokens")


_RENDERED = msgspec.json.Decoder(_Rendered | tuple[_Rendered])
_TOKENIZED = msgspec.json.Decoder(_Tokenized)


class Renderer:
    """Has a worker's API server render a request. Its engine takes no step for that."""

    def __init__(self, cluster: Cluster, http: HttpClient) -> None:
        self._cluster = cluster
        self._http = http
        self._asked: Counter[Member] = Counter()
        """Counts the requests that each worker is rendering."""
        self._next = 0
        self._without_routes: set[str] = set()
        """These lives of workers were started without the flag for the routes that render."""

    async def render(
        self, path: str, fields: Json, headers: dict[str, str], timeout: float
    ) -> bytes:
        """Return the packed tokens of a request to that route. Raises ApiError."""
        worker = self._choose(fields.get("model"))
        if self._asked[worker] >= MOST_RENDERS:
            raise ApiError(429, f"{worker.info.id} has {MOST_RENDERS} prompts to render already.")
        body = {name: value for name, value in fields.items() if name not in _NOT_FOR_RENDERING}
        self._asked[worker] += 1
        try:
            return pack_tokens(await self._ask(worker, path, body, headers, timeout))
        except (HttpError, EngineFailed, msgspec.DecodeError, OverflowError) as error:
            raise ApiError(503, f"{worker.info.id} did not render the prompt: {error}.") from None
        finally:
            self._asked[worker] -= 1
            if not self._asked[worker]:
                del self._asked[worker]

    def _choose(self, model: object) -> Member:
        """A prefill worker's API server has no tokens to stream, and so is asked first."""
        cluster = self._cluster
        workers = cluster.prefillers() or cluster.decoders()
        if not cluster.is_base_model(model):
            everyone = cluster.workers()
            workers = [each for each in everyone if str(model) in each.report.adapters] or workers
        if not workers:
            raise ApiError(503, "No worker is there to render the prompt.")
        self._next += 1
        one, other = workers[self._next % len(workers)], workers[(self._next + 1) % len(workers)]
        return one if self._asked[one] <= self._asked[other] else other

    async def _ask(
        self, worker: Member, path: str, body: Json, headers: dict[str, str], timeout: float
    ) -> list[int]:
        info = worker.info

        async def post(route: str) -> WholeResponse:
            url = f"{info.url}{route}"
            with self._http.send("POST", url, json=body, headers=headers, timeout=timeout) as sent:
                return await sent.read_all()

        can_tokenize = path in (CHAT_PATH, COMPLETION_PATH)
        if info.incarnation not in self._without_routes:
            answer = await post(f"{path}/render")
            if answer.status == HTTPStatus.FORBIDDEN:
                self._note_missing_routes(worker)
            # The controller's caller need not have vLLM's key, which `/tokenize` does without.
            elif answer.status != HTTPStatus.UNAUTHORIZED or not can_tokenize:
                check_status(answer, info.url)
                rendered = _RENDERED.decode(answer.body)
                return (rendered[0] if isinstance(rendered, tuple) else rendered).token_ids
        if not can_tokenize:
            raise ApiError(409, f"{_NEEDS_FLAG} Start {info.id} with it.")
        answer = await post("/tokenize")
        check_status(answer, info.url)
        return _TOKENIZED.decode(answer.body).token_ids

    def _note_missing_routes(self, worker: Member) -> None:
        info = worker.info
        if info.incarnation not in self._without_routes:
            log.warning(
                "%s Start %s with it, to place first turns by prefix.", _NEEDS_FLAG, info.id
            )
        self._without_routes &= {each.info.incarnation for each in self._cluster.workers()}
        self._without_routes.add(info.incarnation)
