"""The controller, against workers that the test plays."""

import asyncio

import pytest

from kvfabric.control.messages import Managed
from tests.support import until


def post(router, action, **fields):
    return asyncio.create_task(router.post(f"/cache/{action}", json=fields))


async def answer_next(worker, *rows):
    job = await worker.next_job()
    worker.send(Managed(job.job, list(rows)))
    return job


@pytest.mark.parametrize("action", ["clear", "compress"])
async def test_a_worker_that_leaves_before_its_turn_holds_nobody_up(cluster, router, join, action):
    first, leaver, last = await join("both-0", "both-1", "both-2")
    response = post(router, action, tokens=[1] * 300)
    job = await first.next_job()
    leaver.leave()
    await until(lambda: len(cluster.workers()) == 2)
    first.send(Managed(job.job, []))
    assert (await answer_next(last)).action == action
    error = (await response).json()["error"]["message"]
    assert error == "both-1 failed: it left. The other workers did their part."


async def test_a_pin_fails_if_the_last_worker_leaves_after_the_lookup(router, join):
    (worker,) = await join("both-0")
    response = post(router, "pin", tokens=[1] * 300)
    await answer_next(worker)
    worker.leave()
    assert (await response).status_code == 503
