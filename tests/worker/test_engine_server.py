"""Which of the router's jobs make an `EngineServer` expect a request."""

import asyncio
from types import SimpleNamespace

import pytest

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Expect
from kvfabric.engines.vllm.server.jobs import EngineServer
from kvfabric.worker.options import WorkerOptions


@pytest.fixture
def server():
    worker = SimpleNamespace(info=SimpleNamespace(headers={}))
    return EngineServer(worker, None, WorkerOptions("m"), None)


async def begin(server, **fields):
    task = asyncio.create_task(server.serve(Expect("job", 7, False, **fields), lambda _: None))
    await asyncio.sleep(0)
    return task


async def cancel(task):
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


@pytest.mark.parametrize("steps_before", range(4))
async def test_a_job_that_is_cancelled_at_any_step_is_expected_no_more(server, steps_before):
    steps = [
        lambda: server.on_arrival("job"),
        lambda: server.on_receipt("job", Receipt()),
        lambda: server.on_first_token("job"),
    ]
    task = await begin(server)
    assert (server.expects_requests, server.expected_tokens) == (True, 7)
    for step in steps[:steps_before]:
        step()
    await cancel(task)
    for step in steps[steps_before:]:
        step()
    assert (server.expects_requests, server.expected_tokens) == (False, 0)


async def test_a_request_that_is_passed_on_may_need_no_step(server):
    task = await begin(server, is_passed_on=True)
    assert not server.expects_requests
    await cancel(task)
