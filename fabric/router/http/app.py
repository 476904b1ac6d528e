"""The application, which finds each request's route and gives errors in OpenAI's shape."""

import logging
from collections.abc import Awaitable, Callable

from kvfabric.router.errors import ApiError
from kvfabric.router.http.exchange import Exchange, Response, error_response

log = logging.getLogger(__name__)

Handler = Callable[[Exchange], Awaitable[Response | None]]
"""A handler returns its response, unless it has sent that itself."""


class App:
    """Maps methods and paths to handlers."""

    def __init__(self) -> None:
        self.is_draining = False
        self.early_answer: Callable[[Exchange], Response | None] = lambda exchange: None
        """This sees each request first. It can refuse one for less than a task would cost."""
        self._routes: dict[str, tuple[str, Handler]] = {}
        self._prefixes: dict[str, tuple[str, Handler]] = {}

    def route(self, method: str, path: str, handler: Handler) -> None:
        """Add a route. A path that ends in `*` stands for all that begin like it."""
        routes = self._prefixes if path.endswith("*") else self._routes
        routes[path.removesuffix("*")] = method, handler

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
        route = self._routes.get(path) or self._route_by_prefix(path)
        if route is None:
            raise ApiError(404, f"Not Found: {exchange.method} {path}")
        method, handler = route
        if method != exchange.method and (method, exchange.method) != ("GET", "HEAD"):
            raise ApiError(405, f"Method Not Allowed: {exchange.method} {path}")
        return handler

    def _route_by_prefix(self, path: str) -> tuple[str, Handler] | None:
        routes = (route for prefix, route in self._prefixes.items() if path.startswith(prefix))
        return next(routes, None)
