import asyncio
import contextlib

import httpx
import pytest

from kvfabric.base.net import listen
from kvfabric.router.api.overload import Admission
from kvfabric.router.http.client import HttpClient
from kvfabric.router.http.server import Server
from kvfabric.router.options import RouterOptions
from kvfabric.router.server import build_app
from kvfabric.router.text.tokenizer import Tokenizer
from kvfabric.router.workers.membership import Membership
from tests.router.workers import MODEL, SECRET, FakeWorker
from tests.support import until


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture
def model_names():
    return [MODEL]


@pytest.fixture
async def membership(monkeypatch, model_names):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    membership = Membership(listen("127.0.0.1", 0), model_names, RouterOptions().scheduler)
    task = asyncio.create_task(membership.run())
    yield membership
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


@pytest.fixture
def cluster(membership):
    return membership.clusters[0]


@pytest.fixture
async def join(membership):
    """A function that adds fake workers to the cluster by name, and returns them."""
    everyone = []

    async def join(*names, **details):
        workers = [FakeWorker(membership.address, name, **details) for name in names]
        everyone.extend(workers)
        await until(lambda: set(names) <= {worker.info.id for worker in membership.workers()})
        return workers

    yield join
    for worker in everyone:
        await worker.stop()


@pytest.fixture
async def router_with(membership, tokenizer):
    """A function that gives a client of a whole router with those options, in this process."""
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(HttpClient())

        async def router_with(headers=None, tracer=None, recorder=None, **given):
            options = RouterOptions(**given)
            tokenizers = {cluster.model: tokenizer for cluster in membership.clusters}
            admission = Admission(options.max_requests)
            app = build_app(
                membership, tokenizers, http, options, admission, tracer=tracer, recorder=recorder
            )
            listening = listen("127.0.0.1", 0)
            url = f"http://127.0.0.1:{listening.getsockname()[1]}"
            serving = asyncio.create_task(Server(app, listening, 1000).run())
            stack.push_async_callback(asyncio.wait, [serving])
            stack.callback(serving.cancel)
            client = httpx.AsyncClient(
                base_url=url, headers=headers, timeout=60, trust_env=False, verify=False
            )
            return await stack.enter_async_context(client)

        yield router_with


@pytest.fixture
async def router(router_with):
    return await router_with()
