import httpx
import pytest

from kvfabric.base.http import HttpClient
from kvfabric.router.options import RouterOptions
from kvfabric.router.server import build_app


@pytest.fixture
async def router(cluster, tokenizer):
    """A client of the whole router, which runs in this process."""
    async with HttpClient() as http:
        transport = httpx.ASGITransport(build_app(cluster, tokenizer, http, RouterOptions()))
        async with httpx.AsyncClient(transport=transport, base_url="http://router") as client:
            yield client
