"""The controller, against workers that the test plays."""

import asyncio

import pytest

from kvfabric.control.routing import Managed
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


CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


async def test_a_whole_request_clears_its_prompt_and_no_more(router, join):
    (worker,) = await join("both-0")
    extras = {"stream": True, "n": None, "request_id": "mine", "newest_knob": 1}
    response = post(router, "clear", **CHAT, **extras)
    job = await answer_next(worker)
    assert len(job.prompt.tokens) == len("user: Hi\nassistant:")
    assert (await response).status_code == 200


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (CHAT | {"teir": "host"}, "Did you mean `tier`?"),
        (CHAT | {"older_then": 5}, "Did you mean `older_than`?"),
        (CHAT | {"cachesalt": "s"}, "Did you mean `cache_salt`?"),
        ({"prompt": "a", "colour": "red"}, "unknown field `colour`"),
        (CHAT | {"model": "another"}, "The request is for 'another'"),
        (CHAT | {"messages": None}, "needs a prompt or messages"),
        (CHAT | {"messages": []}, "The prompt is empty"),
        ({"model": "m", "input": "Hi"}, "takes no request with `input`"),
        ({"model": "m", "session_id": "x", "max_tokens": 5}, "needs a prompt or messages"),
        (CHAT | {"chat_template": "{{ 5 }}"}, "takes no request with `chat_template`"),
        (CHAT | {"as_system": True}, "needs a prompt that is text"),
        (CHAT | {"chat_template_kwargs": 5}, "chat_template_kwargs"),
    ],
)
async def test_a_clear_that_could_remove_the_wrong_entries_is_refused(router, join, fields, cause):
    await join("both-0")
    response = await post(router, "clear", **fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
