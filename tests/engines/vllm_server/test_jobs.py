"""Which of the router's jobs make an `EngineServer` expect a request, and its own calls."""

import asyncio
from array import array
from types import SimpleNamespace

import pytest
import xxhash
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.control.records import Receipt
from kvfabric.control.routing import PAGE_TOKENS, Expect, Loaded, SeenPrompt
from kvfabric.engines.vllm.server.jobs import EngineServer, _call
from kvfabric.worker.options import WorkerOptions
from kvfabric.worker.routers import MESSAGES_A_TURN, Routers
from tests.support import free_port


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
        lambda: server.on_receipt("job", Receipt(), None, ()),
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


@pytest.mark.parametrize("is_known", [True, False])
async def test_the_receipt_says_where_the_prompt_was_not_as_expected(server, is_known):
    prompt, sent = array("I", range(2 * PAGE_TOKENS + 5)), []
    expected = [xxhash.xxh3_64_intdigest(prompt[:PAGE_TOKENS]), 0]
    task = asyncio.create_task(
        server.serve(Expect("job", 7, False, expected=expected), sent.append)
    )
    await asyncio.sleep(0)
    server.on_receipt("job", Receipt(), prompt if is_known else None, ("image",))
    await asyncio.sleep(0)
    seen = SeenPrompt(1, prompt[PAGE_TOKENS:].tobytes(), ("image",)) if is_known else None
    assert sent == [Loaded("job", Receipt(), seen)]
    await cancel(task)


async def test_a_request_that_is_passed_on_may_need_no_step(server):
    task = await begin(server, is_passed_on=True)
    assert not server.expects_requests
    await cancel(task)


async def test_a_burst_of_jobs_starts_in_many_turns_of_the_loop():
    async def one_frame():
        for number in range(1000):
            yield Expect(str(number), 7, False)

    started, counts = [], []
    session = SimpleNamespace(socket=one_frame(), start=lambda job, _: started.append(job))
    listening = asyncio.create_task(Routers("127.0.0.1:1", SimpleNamespace())._listen(session))
    while not listening.done():
        await asyncio.sleep(0)
        counts.append(len(started) - sum(counts))
    assert (sum(counts), max(counts)) == (1000, MESSAGES_A_TURN)


async def test_a_message_that_raises_is_logged_and_the_next_is_obeyed(caplog):
    async def one_frame():
        yield Expect("bad", 7, False)
        yield Expect("good", 7, False)

    def start(job, _):
        assert job.job == "good"
        started.append(job.job)

    started, session = [], SimpleNamespace(socket=one_frame(), start=start, address="there")
    await Routers("127.0.0.1:1", SimpleNamespace())._listen(session)
    assert started == ["good"] and "from the router at there is lost" in caplog.text


async def test_a_call_to_the_server_takes_no_proxy_and_logs_no_secret_path(
    server, monkeypatch, caplog
):
    async def answer(request):
        seen.append((request.raw_path, await request.json()))
        return web.Response(status=200 if len(seen) == 1 else 400, text="too long")

    seen, app = [], web.Application()
    app.router.add_post("/{path:.*}", answer)
    caplog.set_level("INFO", "httpx")
    async with Server(app, host="127.0.0.1") as engine:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
        monkeypatch.setenv("no_proxy", "")
        server._url = f"http://127.0.0.1:{engine.port}/hidden"
        await server.complete({"prompt": [1]})
        with pytest.raises(UsageError, match="refused the prompt: too long"):
            await server.complete({"prompt": [1]})
    with pytest.raises(KVFabricError, match="did not answer") as failure:
        await server.complete({"prompt": [1]})
    assert seen == [("/hidden/v1/completions", {"prompt": [1]})] * 2
    assert "hidden" not in caplog.text + str(failure.value)


async def test_a_login_in_the_servers_url_is_sent():
    async def echo_the_head(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(head), head))
        writer.close()

    async with await asyncio.start_server(echo_the_head, "127.0.0.1", 0) as listener:
        url = f"http://me:pw@127.0.0.1:{listener.sockets[0].getsockname()[1]}/health"
        assert "Authorization: Basic bWU6cHc=" in (await _call("GET", url, 30)).text
