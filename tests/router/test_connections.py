"""The router's HTTP server, spoken to byte by byte."""

import asyncio
import io
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest

from kvfabric.base.net import listen
from kvfabric.router.api.bodies import read_body
from kvfabric.router.http import server as serving
from kvfabric.router.http.app import App
from kvfabric.router.http.callers import STRANGER, Audience
from kvfabric.router.http.exchange import Response
from kvfabric.router.http.server import Server
from tests.support import until

MIB = 1 << 20


def post(path, body, *headers, version=b"1.1"):
    lines = [b"POST %s HTTP/%s" % (path, version), b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


@pytest.fixture
async def server():
    async def echo(exchange):
        return Response(b"<%s>" % await read_body(exchange), {})

    async def stream(exchange):
        count = int(await read_body(exchange))
        exchange.cancel_if_client_leaves()
        exchange.begin(200, {})
        for _ in range(count):
            exchange.write(b"x" * 1000)
            server.written += 1000
            await exchange.until_client_reads()
        exchange.end(b"end")

    async def slow(exchange):
        body = await read_body(exchange)
        exchange.cancel_if_client_leaves()
        if body == b"stream":
            exchange.begin(200, {})
        await server.may_answer.wait()
        return exchange.end(b"<late>") if body == b"stream" else Response(b"<late>", {})

    async def connect():
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        return reader, writer

    app, listening, writers = App(lambda *_: STRANGER), listen("127.0.0.1", 0), []
    app.route("POST", "/echo", Audience.ANYONE, echo)
    app.route("POST", "/stream", Audience.ANYONE, stream)
    app.route("GET", "/health", Audience.ANYONE, echo)
    app.route("POST", "/slow", Audience.ANYONE, slow)
    address = listening.getsockname()
    server = Server(app, listening, 100)
    server.connect, server.written, server.may_answer = connect, 0, asyncio.Event()
    task = asyncio.create_task(server.run())
    yield server
    for writer in writers:
        writer.close()
    task.cancel()
    await asyncio.wait([task])


async def answer_to(server, *parts):
    """Send the parts one by one, and then a request after which the server hangs up."""
    reader, writer = await server.connect()
    for part in (*parts, post(b"/echo", b"last", b"Connection: close")):
        writer.write(part)
        await asyncio.sleep(0.01)
    return await asyncio.wait_for(reader.read(), 30)


async def test_requests_that_are_sent_together_are_answered_in_turn(server):
    answer = await answer_to(server, b"".join(post(b"/echo", b"%d" % n) for n in range(50)))
    positions = [answer.index(b"<%d>" % n) for n in range(50)]
    assert positions == sorted(positions) and answer.endswith(b"<last>")


@pytest.mark.parametrize("cut", [20, -30, -3])
@pytest.mark.parametrize("headers", [(), (b"Connection: Upgrade", b"Upgrade: h2c")])
async def test_a_request_may_be_cut_anywhere_and_may_offer_http_2(server, cut, headers):
    request = post(b"/%65cho/?query", b"the body", *headers)
    answer = await answer_to(server, request[:cut], request[cut:])
    assert b"<the body>" in answer and answer.endswith(b"<last>")


async def test_a_body_may_come_in_chunks(server):
    head = b"POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert b"<abcd>" in await answer_to(
        server, head, b"2\r\nab\r\n", b"2\r\ncd\r\n0\r\na: b\r\n\r\n"
    )


async def test_a_client_that_expects_100_continue_gets_it(server):
    reader, writer = await server.connect()
    writer.write(post(b"/echo", b"body", b"Expect: 100-continue")[:-4])
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"body")
    assert (await reader.readuntil(b"<body>")).startswith(b"HTTP/1.1 200 OK")


@pytest.mark.parametrize(("path", "status"), [(b"/echo", b"200"), (b"/nowhere", b"404")])
async def test_a_large_body_is_passed_whether_or_not_it_is_wanted(server, path, status):
    answer = await answer_to(server, post(path, bytes(3 * MIB)))
    assert answer.startswith(b"HTTP/1.1 " + status) and answer.endswith(b"<last>")


async def test_the_answer_to_head_has_no_body(server):
    answer = await answer_to(server, b"HEAD /echo HTTP/1.1\r\n\r\n")
    assert answer.startswith(b"HTTP/1.1 405") and b"error" not in answer
    assert b"\r\nallow: POST\r\n" in answer
    answer = await answer_to(server, b"HEAD /health HTTP/1.1\r\n\r\n")
    assert answer.startswith(b"HTTP/1.1 200") and b"<>" not in answer


@pytest.mark.parametrize(("path", "status"), [(b"/echo", b"413"), (b"/nowhere", b"404")])
async def test_a_client_that_closes_gets_its_error_after_sending_all_its_body(server, path, status):
    reader, writer = await server.connect()
    writer.write(post(path, bytes(17 * MIB), b"Connection: close"))
    await writer.drain()
    assert (await reader.read()).startswith(b"HTTP/1.1 " + status)


async def test_a_client_that_expects_100_continue_and_is_refused_is_hung_up_on(server):
    server.app.early_answer = lambda exchange: Response(b"", {}, 429)
    reader, writer = await server.connect()
    writer.write(post(b"/echo", b"body", b"Expect: 100-continue")[:-4])
    assert (await asyncio.wait_for(reader.read(), 30)).startswith(b"HTTP/1.1 429")


async def test_a_stream_to_a_client_of_http_1_0_ends_with_the_connection(server):
    reader, writer = await server.connect()
    writer.write(post(b"/stream", b"1", version=b"1.0"))
    assert (await reader.read()).endswith(b"\r\n\r\n" + b"x" * 1000 + b"end")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 a greeting of TLS", 400),
        (b"CONNECT example:80 HTTP/1.1\r\n\r\n", 400),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 400),
        (post(b"/echo", b"ab", b"Content-Length: 1"), 400),
        (b"GET /echo HTTP/1.1\r\nx: " + b"x" * 70_000, 431),
        (post(b"/echo", b"", b"x: " + b"x" * 70_000), 431),
    ],
    ids=range(6),
)
async def test_what_is_not_a_request_is_refused(server, sent, status):
    reader, writer = await server.connect()
    writer.write(sent)
    assert (await reader.read()).startswith(b"HTTP/1.1 %d" % status)


async def test_a_stream_waits_for_a_slow_client_and_ends_when_it_leaves(server):
    reader, writer = await server.connect()
    writer.write(post(b"/stream", b"1000000"))
    await asyncio.sleep(0.3)
    held_back_at = server.written
    await reader.readexactly(held_back_at + MIB)
    assert 0 < held_back_at < server.written < 100 * MIB
    writer.transport.abort()
    await until(lambda: not server.in_progress)


@pytest.mark.parametrize("body", [b"whole", b"stream", bytes(MIB)], ids=len)
@pytest.mark.parametrize("has_left", [False, True])
async def test_a_client_that_ends_its_side_is_answered_unless_it_has_left(server, body, has_left):
    reader, writer = await server.connect()
    writer.write(post(b"/slow", body))
    head = await reader.readuntil(b"\r\n\r\n") if body == b"stream" else b""
    await until(lambda: server.in_progress and not writer.transport.get_write_buffer_size())
    if has_left:
        writer.close()
        await until(lambda: not server.in_progress)
        return
    writer.write_eof()
    head += await reader.readexactly(1)
    server.may_answer.set()
    answer = head + await asyncio.wait_for(reader.read(), 30)
    response = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(answer)))
    response.begin()
    assert (response.status, response.read()) == (200, b"<late>")


async def test_a_compressed_body_is_refused_as_such(server):
    answer = await answer_to(server, post(b"/echo", b"\x1f\x8b", b"Content-Encoding: gzip"))
    assert answer.startswith(b"HTTP/1.1 415") and b"Content-Encoding 'gzip'" in answer


async def test_an_idle_connection_outlives_one_that_has_stalled(server, monkeypatch):
    monkeypatch.setattr(serving, "STALLED_S", 0.1)
    (idle_reader, idle), (reader, writer) = await server.connect(), await server.connect()
    idle.write(post(b"/echo", b"first"))
    await idle_reader.readuntil(b"<first>")
    writer.write(b"POST /echo HT")
    assert await asyncio.wait_for(reader.read(), 30) == b""
    idle.write(post(b"/echo", b"second"))
    assert await idle_reader.readuntil(b"<second>")


async def test_a_client_that_reads_slowly_stays_and_one_that_has_stopped_is_dropped(
    server, monkeypatch
):
    monkeypatch.setattr(serving, "STALLED_S", 1.0)
    monkeypatch.setattr(serving, "_SWEEP_S", 0.05)
    reader, writer = await server.connect()
    writer.write(post(b"/echo", bytes(15 * MIB)))
    for _ in range(15):
        await reader.readexactly(MIB)
        await asyncio.sleep(0.2)
    _, writer = await server.connect()
    writer.write(post(b"/stream", b"1000000"))
    await until(lambda: server.written)
    await until(lambda: not server.in_progress)


async def test_a_quiet_router_still_listens_for_a_while_after_sigterm(server, monkeypatch):
    async def stop_signal(drain):
        draining = asyncio.create_task(drain())
        await asyncio.sleep(0.2)
        assert server.app.is_draining and b"<last>" in await answer_to(server)
        await draining

    monkeypatch.setattr(serving, "stop_signal", stop_signal)
    monkeypatch.setattr(server, "run", asyncio.Event().wait)
    await serving.serve_until_signal(server, lambda: 0.0)
