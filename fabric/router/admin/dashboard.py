"""The dashboard's files, and what it shows of recent traffic."""

from collections import defaultdict
from dataclasses import dataclass, field
from importlib import resources
from operator import itemgetter

from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError
from kvfabric.router.http.exchange import Exchange, Response
from kvfabric.router.telemetry.metrics import RECENT_REQUESTS, LinkTotals, Metrics, WorkerLink
from kvfabric.router.workers.members import Member

SHOWN_TENANTS = 20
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
    """Return this router's links, its latest requests, and its totals of hits and misses."""
    return {
        "links": list(metrics.links.items()),
        "requests": metrics.recent_requests(),
        "cache": metrics.cache_totals(),
    }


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
        # A router of an earlier release sends no totals.
        "cache": _cache_worth([each["cache"] for each in by_router if "cache" in each]),
    }


def _sums() -> defaultdict[str, float]:
    return defaultdict(float)


@dataclass
class _Worth:
    """What the cache has done for one tenant, or for all."""

    prompt_tokens: float = 0
    cached_tokens: defaultdict[str, float] = field(default_factory=_sums)
    saved_seconds: defaultdict[str, float] = field(default_factory=_sums)
    """This and `cached_tokens` are by tier."""
    missed_tokens: defaultdict[str, float] = field(default_factory=_sums)
    """These are by cause."""


def _cache_worth(by_router: list[Json]) -> Json:
    """Add up the routers' `cache_totals`, in all and for the tenants that send the most."""
    whole, forecast = _Worth(), _sums()
    tenants: defaultdict[str, _Worth] = defaultdict(_Worth)
    for totals in by_router:
        for (tenant,), tokens in totals["prompt_tokens"]:
            whole.prompt_tokens += tokens
            tenants[tenant].prompt_tokens += tokens
        for name in ("cached_tokens", "saved_seconds", "missed_tokens"):
            for (tenant, part), amount in totals[name]:
                getattr(whole, name)[part] += amount
                getattr(tenants[tenant], name)[part] += amount
        for (memory,), tokens in totals["forecast_tokens"]:
            forecast[memory] += tokens
    named = sorted(filter(None, tenants), key=lambda name: -tenants[name].prompt_tokens)
    return vars(whole) | {
        # The forecast is made from a sample, which in little traffic can overshoot.
        "forecast_tokens": {name: min(forecast[name], whole.prompt_tokens) for name in forecast},
        "tenants": [{"tenant": name} | vars(tenants[name]) for name in named[:SHOWN_TENANTS]],
    }
