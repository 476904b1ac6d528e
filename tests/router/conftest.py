import asyncio

import httpx
import pytest

from kvfabric.base.http import HttpClient
from kvfabric.base.net import listen
from kvfabric.router.membership import Cluster
from kvfabric.router.options import RouterOptions
from kvfabric.router.server import build_app
from kvfabric.router.text import Tokenizer
from tests.router.workers import MODEL, SECRET, FakeWorker
from tests.support import until


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture
async def cluster(monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    cluster = Cluster(listen("127.0.0.1", 0), MODEL, RouterOptions().scheduler())
    task = asyncio.create_task(cluster.run())
    yield cluster
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


@pytest.fixture
async def join(cluster):
    """A function that adds fake workers to the cluster by name, and returns them."""
    everyone = []

    async def join(*names, url=None):
        workers = [FakeWorker(cluster, name, url) for name in names]
        everyone.extend(workers)
        await until(lambda: set(names) <= {worker.info.id for worker in cluster.workers()})
        return workers

    yield join
    for worker in everyone:
        await worker.stop()


@pytest.fixture
async def router(cluster, tokenizer):
    """A client of the whole router, which runs in this process."""
    async with HttpClient() as http:
        transport = httpx.ASGITransport(build_app(cluster, tokenizer, http, RouterOptions()))
        async with httpx.AsyncClient(transport=transport, base_url="http://router") as client:
            yield client
