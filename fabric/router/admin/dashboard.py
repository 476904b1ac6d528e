"""The dashboard's files, and what it shows of recent traffic."""

from collections import defaultdict
from importlib import resources
from operator import itemgetter

from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError
from kvfabric.router.http.exchange import Exchange, Response
from kvfabric.router.telemetry.metrics import RECENT_REQUESTS, LinkTotals, Metrics, WorkerLink
from kvfabric.router.workers.members import Member

_MEDIA_TYPES = {"": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


async def page(exchange: Exchange) -> Response:
    """Serve one of the dashboard's files. They hold no data, and so need no key."""
    suffix = exchange.path.removeprefix("/").removeprefix("dashboard")
    if suffix not in _MEDIA_TYPES:
        raise ApiError(404, f"Not Found: GET {exchange.path}")
    file = resources.files(__package__) / f"dashboard{suffix or '.html'}"
    kind = {"content-type": f"{_MEDIA_TYPES[suffix]}; charset=utf-8"}
    return Response(file.read_bytes(), _HEADERS | kind)


def own_traffic(metrics: Metrics) -> Json:
    """Return this router's links, and its latest requests."""
    return {"links": list(metrics.links.items()), "requests": metrics.recent_requests()}


def all_traffic(by_router: list[Json], members: list[Member]) -> Json:
    """Add up the routers' `own_traffic`. Only the links between present members are kept."""
    present = {worker.info.id for worker in members}
    sums: defaultdict[WorkerLink, LinkTotals] = defaultdict(LinkTotals)
    for labels, (size, seconds) in (link for each in by_router for link in each["links"]):
        link = WorkerLink(*labels)
        if link.prefill in present and link.decode in present:
            sums[link] = LinkTotals(sums[link].bytes + size, sums[link].seconds + seconds)
    requests = [request for each in by_router for request in each["requests"]]
    return {
        "links": [link._asdict() | totals._asdict() for link, totals in sorted(sums.items())],
        "requests": sorted(requests, key=itemgetter("time"))[-RECENT_REQUESTS:],
    }
