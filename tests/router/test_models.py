"""Several models behind one router, and several weights of one model."""

import asyncio
from collections import Counter

import pytest

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Decode, Managed, Output
from tests.router.workers import MODEL, FakeWorker
from tests.support import kvfabric, until


@pytest.fixture
def model_names():
    return [MODEL, "other"]


@pytest.fixture
async def serving(join):
    """A function that joins workers. A decoder answers at once, and names its prefiller."""
    tasks = []

    async def answer(worker):
        while True:
            job = await worker.next_job()
            if isinstance(job, Decode):
                prefiller = job.prefill_ticket and job.prefill_ticket.producer
                worker.send(Output(job.job, 0, 65, "length", Receipt(prefiller, worker.info.id)))

    async def serving(*names, **details):
        workers = await join(*names, **details)
        tasks.extend(asyncio.create_task(answer(worker)) for worker in workers)
        return workers

    yield serving
    for task in tasks:
        task.cancel()


async def pair_for(router, prompt="Once upon", **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    receipt = (await router.post("/v1/completions", json=body)).json()["kvfabric"]
    return receipt["prefill"], receipt["decode"]


async def test_a_request_goes_to_the_workers_of_its_model(router, serving):
    await serving("prefill-m", "decode-m")
    await serving("prefill-o", "decode-o", model="other")
    assert await pair_for(router, model="other") == ("prefill-o", "decode-o")
    assert (
        await pair_for(router, model=MODEL) == await pair_for(router) == ("prefill-m", "decode-m")
    )
    listed = (await router.get("/v1/models")).json()["data"]
    assert [card["id"] for card in listed] == [MODEL, "other"]
    unknown = await router.post("/v1/completions", json={"prompt": "x", "model": "third"})
    assert (unknown.status_code, "'m', 'other'" in unknown.text) == (404, True)


async def test_a_model_without_workers_does_not_stop_the_others(router, serving):
    await serving("both-o", model="other")
    assert (await router.get("/health")).status_code == 200
    assert (await router.post("/v1/completions", json={"prompt": "x"})).status_code == 503
    assert await pair_for(router, model="other") == (None, "both-o")


async def test_a_worker_of_another_model_is_told_what_to_do(membership):
    stranger = FakeWorker(membership.address, "both-0", model="third")
    await until(lambda: stranger.rejection)
    await stranger.stop()
    assert "Add it to the router's --model" in stranger.rejection


async def test_new_weights_roll_in_and_are_never_paired_with_the_old(router, serving, cluster):
    async def pairs():
        return Counter([await pair_for(router, f"Prompt {number}") for number in range(40)])

    old, new = ("prefill-old", "decode-old"), ("prefill-new", "decode-new")
    old_workers = await serving(*old)
    await serving("decode-new", revision="new")
    assert (await pairs()).keys() == {old}
    await serving("prefill-new", revision="new")
    assert (await pairs()).keys() == {old, new}
    for worker in old_workers:
        worker.leave()
    await until(lambda: len(cluster.workers()) == 2)
    assert (await pairs()).keys() == {new}


async def test_an_answer_is_never_continued_with_other_weights(router, join):
    (old,) = await join("both-old")
    body = {"prompt": "Once", "max_tokens": 5, "stream": True}
    response = asyncio.create_task(router.post("/v1/completions", json=body))
    job = await old.next_job()
    old.send(Output(job.job, 0, 65, None, Receipt(decode="both-old")))
    await join("both-new", revision="new")
    old.leave()
    assert "No decode worker can take the request" in (await response).text


async def test_decoders_without_a_prefiller_help_out_when_the_others_are_busy(
    router, join, cluster
):
    await join("prefill-old", "decode-old")
    await join("decode-new", revision="new")
    body = {"prompt": "Once", "max_tokens": 1}
    waiting = [asyncio.create_task(router.post("/v1/completions", json=body)) for _ in range(40)]
    await until(lambda: sum(len(worker.jobs) for worker in cluster.decoders()) == 40)
    assert 0 < len(cluster.worker("decode-new").jobs) < 20
    for task in waiting:
        task.cancel()


async def test_a_key_is_found_whichever_model_has_it(router, join):
    (first,) = await join("both-m")
    (second,) = await join("both-o", model="other")
    response = asyncio.create_task(router.post("/cache/lookup", json={"key": "0123456789abcdef"}))
    resolved = [{"prompt": {"tokens": [1, 2, 3]}}]
    for worker, rows in ((first, []), (second, resolved), (second, resolved), (second, [])):
        worker.send(Managed((await worker.next_job()).job, rows))
    assert (await response).json()["tokens"] == 3


async def test_a_prompt_that_only_other_weights_had_is_new_and_not_evicted(router, join, cluster):
    (old,) = await join("both-old")
    (new,) = await join("both-new", revision="new")
    body = {"tokens": [1] * 300, "worker": "both-old"}
    pinning = asyncio.create_task(router.post("/cache/pin", json=body))
    for worker in (old, new, old, new, old):  # A lookup, a look for orphans, and the pin.
        worker.send(Managed((await worker.next_job()).job, []))
    assert (await pinning).status_code == 200
    old.leave()
    await until(lambda: len(cluster.workers()) == 1)
    body = {"prompt": [1] * 300, "max_tokens": 1}
    response = asyncio.create_task(router.post("/v1/completions", json=body))
    new.send(Output((await new.next_job()).job, 0, 65, "length", Receipt(decode="both-new")))
    assert (await response).json()["kvfabric"]["miss"] == "new"


async def test_status_tells_revisions_apart_that_begin_alike(router, join):
    commit = "0123456789abcdef" * 2
    revisions = [commit, f"{commit}@v1+{commit}", f"{commit}@v2+{commit}", f"{commit}@v1+{commit}0"]
    for number, revision in enumerate(revisions):
        await join(f"both-{number}", revision=revision)
    arguments = ["status", "--url", str(router.base_url)]
    table = (await asyncio.to_thread(kvfabric, *arguments)).stdout
    shown = {line.split()[2] for line in table.splitlines() if line.startswith("both-")}
    assert len(shown) == 4 and "0123456789ab…cdef@v2+" in shown


async def test_a_clear_fails_if_a_worker_cannot_tell_its_folder(router, join):
    await join("both-old")
    response = await router.post("/cache/clear", json={"model": "folder:0123456789abcdef"})
    assert (response.status_code, "Upgrade both-old" in response.text) == (409, True)
