"""The routes that fetch and cancel a stored response."""

from urllib.parse import parse_qsl, urlencode

from kvfabric.router.api.schema import RESPONSES_PATH
from kvfabric.router.api.usage import CacheUse, correct_usage, usage_of
from kvfabric.router.engines.vllm.stored_responses import find_holder, owned_id, url_of
from kvfabric.router.engines.vllm.upstream import check_status, parse_answer
from kvfabric.router.errors import ApiError, EngineFailed, bad_request
from kvfabric.router.http.access import Access
from kvfabric.router.http.app import App
from kvfabric.router.http.callers import Audience
from kvfabric.router.http.client import HttpClient, HttpError, StreamingResponse
from kvfabric.router.http.exchange import Exchange, json_response
from kvfabric.router.misses.shared_history import SharedHistory
from kvfabric.router.workers.members import Member
from kvfabric.router.workers.membership import Membership

ANSWER_TIMEOUT_S = 60.0
_OPTIONS = ("stream", "starting_after")
_STREAM_TYPE = "text/event-stream"


class ResponseRoutes:
    """Passes each request on to the decoder that has its response."""

    def __init__(
        self, membership: Membership, http: HttpClient, access: Access, history: SharedHistory
    ) -> None:
        self._membership = membership
        self._http = http
        self._access = access
        self._history = history

    def add_to(self, app: App) -> None:
        """Register the routes."""
        app.route("POST", f"{RESPONSES_PATH}/*/cancel", Audience.CLIENTS, self._pass_on)
        app.route("GET", f"{RESPONSES_PATH}/*", Audience.CLIENTS, self._pass_on)

    async def _pass_on(self, exchange: Exchange) -> None:
        method, action = ("POST", "/cancel") if exchange.method == "POST" else ("GET", "")
        given = exchange.path.removeprefix(f"{RESPONSES_PATH}/").removesuffix(action)
        query = dict(parse_qsl(exchange.query))
        salt = query.get("cache_salt", "")
        response_id = owned_id(given, exchange.caller.tenant, salt or None)
        headers = self._access.headers_for_engine(exchange)
        exchange.cancel_if_client_leaves()
        holder = await find_holder(self._http, self._membership.workers(), response_id, headers)
        options = urlencode({name: query[name] for name in _OPTIONS if name in query})
        url = f"{url_of(holder, response_id)}{action}?{options}"
        try:
            with self._http.send(method, url, headers=headers) as response:
                await self._relay(exchange, response, holder, response_id, salt)
        except (HttpError, EngineFailed) as error:
            raise ApiError(503, f"{holder.info.id} failed: {error}.") from None

    async def _relay(
        self,
        exchange: Exchange,
        response: StreamingResponse,
        holder: Member,
        response_id: str,
        salt: str,
    ) -> None:
        response.limit(ANSWER_TIMEOUT_S)
        await response.wait_for_status()
        if response.headers.get("content-type", "").startswith(_STREAM_TYPE):
            return await _relay_stream(exchange, response, holder)
        whole = await response.read_all()
        check_status(whole, holder.info.url)
        answer = parse_answer(whole.body)
        # The decoder has stored the tokens that were handed over to it as cached. Those of a
        # background response never are, and its receipt may have come too late for the router.
        usage = None if answer.get("background") else usage_of(answer)
        past = usage and await self._history.request(response_id, exchange.caller.tenant, salt)
        if usage and past:
            correct_usage(usage, CacheUse(past["cached_tokens"], holder.info.block_tokens))
        exchange.respond(json_response(answer))


async def _relay_stream(exchange: Exchange, response: StreamingResponse, holder: Member) -> None:
    """The headers wait for an event, because vLLM hangs up after its own if it has kept none."""
    response.limit(None)
    try:
        events = await response.read_events()
    except HttpError:
        message = (
            f"{holder.info.id} sent no events. vLLM keeps them only for a response that was "
            "created with both background and stream. Fetch any other without stream."
        )
        raise bad_request(message, "stream") from None
    exchange.begin(200, {"content-type": _STREAM_TYPE, "cache-control": "no-cache"})
    while events:
        exchange.write(b"\n\n".join([*events, b""]))
        await exchange.until_client_reads()
        events = await response.read_events()
    exchange.end(b"")
