"""The application, which finds each request's route, checks its caller, and reports its errors."""

import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from kvfabric.router.errors import ApiError
from kvfabric.router.http.callers import Audience, Caller
from kvfabric.router.http.exchange import Exchange, Response, error_response

log = logging.getLogger(__name__)

Handler = Callable[[Exchange], Awaitable[Response | None]]
"""A handler returns its response, unless it has sent that itself."""


class HttpRoute(NamedTuple):
    """What answers one path, and who may call it."""

    method: str
    audience: Audience
    handler: Handler


class App:
    """Maps methods and paths to handlers. No handler runs before its caller has been admitted."""

    def __init__(self, admit: Callable[[Exchange, Audience], Caller]) -> None:
        """`admit` raises ApiError for a caller who is not of the audience."""
        self.is_draining = False
        self.early_answer: Callable[[Exchange], Response | None] = lambda exchange: None
        """Sees each request first. It can refuse one for less than a task would cost."""
        self.on_refusal: Callable[[Exchange, int], None] = lambda exchange, status: None
        """Hears of each request whose caller was not admitted."""
        self.routes: dict[str, HttpRoute] = {}
        self._admit = admit

    def route(self, method: str, path: str, audience: Audience, handler: Handler) -> None:
        """Add a route. A `*` in its path stands for anything."""
        self.routes[path] = HttpRoute(method, audience, handler)

    async def answer(self, exchange: Exchange) -> None:
        """Run the request's handler, and send what it returns or raises."""
        try:
            response = await self._handler_for(exchange)(exchange)
        except ApiError as error:
            response = error_response(error)
        except Exception:
            log.exception("%r failed", exchange.path)
            response = error_response(ApiError(500, "The router failed. Its log has the cause."))
        if response is not None and not exchange.has_responded:
            exchange.respond(response)

    def _handler_for(self, exchange: Exchange) -> Handler:
        path = exchange.path = exchange.path.rstrip("/") or "/"
        route = self.routes.get(path) or self._route_by_pattern(path)
        if route is None:
            raise ApiError(404, f"Not Found: {exchange.method} {path}")
        allowed = ("GET", "HEAD") if route.method == "GET" else (route.method,)
        if exchange.method not in allowed:
            message = f"Method Not Allowed: {exchange.method} {path}"
            raise ApiError(405, message, headers={"allow": ", ".join(allowed)})
        try:
            exchange.caller = self._admit(exchange, route.audience)
        except ApiError as error:
            self.on_refusal(exchange, error.status)
            raise
        return route.handler

    def _route_by_pattern(self, path: str) -> HttpRoute | None:
        for pattern, route in self.routes.items():
            start, star, end = pattern.partition("*")
            if star and path.startswith(start) and path[len(start) :].endswith(end):
                return route
        return None
