"""The dashboard's files, and what it shows of recent traffic."""

from importlib import resources

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from kvfabric.router.membership import Cluster
from kvfabric.router.metrics import Metrics
from kvfabric.router.schema import Json

_MEDIA_TYPES = {"": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


async def page(request: Request) -> Response:
    """Serve one of the dashboard's files. They hold no data, and so need no key."""
    suffix = request.path_params.get("suffix", "")
    if suffix not in _MEDIA_TYPES:
        raise HTTPException(404)
    file = resources.files(__package__) / f"dashboard{suffix or '.html'}"
    return Response(file.read_bytes(), 200, _HEADERS, _MEDIA_TYPES[suffix])


def traffic(cluster: Cluster, metrics: Metrics) -> Json:
    """Return the links between present members, and the latest requests."""
    members = {worker.info.id for worker in cluster.workers()}
    links = [
        link._asdict() | totals._asdict()
        for link, totals in sorted(metrics.links.items())
        if link.prefill in members and link.decode in members
    ]
    return {"links": links, "requests": list(metrics.recent_requests)}
