"""The router's own HTTP client, and the clients that call a router."""

import asyncio
import contextlib
import json
import threading
import time
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvfabric import CacheClient, KVFabricError
from kvfabric.router.admin.client import RouterClient, Unreachable
from kvfabric.router.http import client as http
from tests.support import free_port

EVENT_PIECES = [
    b': ping\n\ndata: {"n"',
    b": 1}\r\n\r",
    b'\nevent: e\ndata: {"n": "\xe2\x80\xa8"}\n\n',
]
EVENTS = [{"n": 1}, {"n": "\N{LINE SEPARATOR}"}]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.paths.append(self.path)
        self.server.headers = self.headers
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/silent":
            self.rfile.read()  # until the client hangs up
            return
        self.send_response(307 if self.path.startswith("/moved") else 200)
        self.send_header("Location", "/elsewhere")
        if self.path == "/cut":
            self.send_header("Content-Length", "1000")
        self.end_headers()
        if self.path == "/events":
            for piece in [*EVENT_PIECES, b"data: [DONE]\n\n"]:
                self.wfile.write(piece)
                time.sleep(0.02)
        elif self.path == "/garbled":
            self.wfile.write(b'data: {"n": \n\n')
        else:
            echo = {"body": body.decode(), "type": self.headers["Content-Type"]}
            self.wfile.write(json.dumps(echo).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def request(method, url, client=None, **options):
    async with http.HttpClient() as own:
        with (client or own).send(method, url, **options) as response:
            return await response.read_all()


async def test_json_is_sent_as_json(server):
    response = await request("POST", server.url, json={"a": 1})
    assert response.status == 200
    assert json.loads(response.body) == {"body": '{"a":1}', "type": "application/json"}


async def test_events_are_found_however_the_stream_is_cut(server):
    async with http.HttpClient() as client:
        with await client.open("POST", f"{server.url}/events") as response:
            assert [event async for event in response.json_events()] == EVENTS


def test_synchronous_code_can_read_events(server):
    assert list(RouterClient(server.url).stream("/events", {})) == EVENTS
    with pytest.raises(KVFabricError, match=f"an event from {server.url} is not JSON"):
        list(RouterClient(server.url).stream("/garbled", {}))


def test_every_failure_of_a_call_to_a_router_names_its_cause(server):
    for url, path, cause in [
        (server.url, "/silent", "timed out"),
        (server.url, "/cut", "complete"),
        (f"127.0.0.1:{free_port()}", "/", "refused"),
        ("127.0.0.1:port", "/", "not an address"),
    ]:
        with pytest.raises(Unreachable, match=cause):
            RouterClient(url).ask(path, {}, timeout=0.1 if path == "/silent" else 30)


def test_a_login_in_the_url_is_sent_beside_the_key_and_is_not_logged(server, caplog):
    caplog.set_level("INFO")
    CacheClient(server.url.replace("//", "//ops:hunter%402@"), "the key").list()
    assert server.headers["authorization"] == f"Basic {b64encode(b'ops:hunter@2').decode()}"
    assert server.headers["x-api-key"] == "the key"
    assert "/cache/list" in caplog.text and "hunter" not in caplog.text


async def test_every_failure_is_an_http_error(server):
    with pytest.raises(http.HttpError, match="did not answer in time"):
        await request("POST", f"{server.url}/silent", timeout=0.1)
    with pytest.raises(http.HttpError, match="not completed"):
        await request("POST", f"{server.url}/cut")
    with pytest.raises(http.HttpError, match="connection was refused"):
        await request("POST", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(http.HttpError, match="not a valid address"):
        await request("POST", "http://127.0.0.1:port")


async def test_the_cache_client_works_inside_a_running_event_loop(server):
    assert json.loads(CacheClient(server.url).lookup("hi")["body"]) == {"prompt": "hi"}


def test_the_cache_client_uses_no_proxy(server, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, server.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    CacheClient(server.url).list()
    assert server.paths == ["/cache/list"]  # a proxy would be sent the whole URL


def test_the_cache_client_follows_no_redirect(server):
    with pytest.raises(KVFabricError, match="answered 307"):
        CacheClient(f"{server.url}/moved").list()
    assert server.paths == ["/moved/cache/list"]


@pytest.fixture
async def scripted():
    """A server that sends its `answers` in turn, on whichever connection a request comes."""

    async def serve(reader, writer):
        server.connections += 1
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                if not (answer := server.answers.pop(0)):
                    break
                writer.write(answer)
                await writer.drain()
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    server.url, server.connections = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", 0
    yield server
    server.close()


def whole(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


async def test_a_connection_is_used_again_unless_its_answer_was_given_up(scripted):
    large = bytes(5_000_000)
    early_hints = b"HTTP/1.1 103 Early Hints\r\n\r\n"
    scripted.answers = [whole(large), early_hints + whole(b"b"), whole(b"cut")[:-1], whole(b"d")]
    async with http.HttpClient() as client:
        assert await request("GET", scripted.url, client) == (200, large)
        assert await request("GET", scripted.url, client) == (200, b"b")
        with await client.open("GET", scripted.url):
            assert scripted.connections == 1
        assert await request("GET", scripted.url, client) == (200, b"d")
    assert scripted.connections == 2


async def test_only_a_request_that_a_kept_connection_closes_on_is_sent_again(scripted):
    scripted.answers = [whole(b"a"), None, whole(b"b"), None, None]
    async with http.HttpClient() as client:
        assert await request("GET", scripted.url, client) == (200, b"a")
        assert await request("POST", scripted.url, client, json={"a": 1}) == (200, b"b")
        with pytest.raises(http.HttpError, match="hung up without an answer"):
            await request("GET", scripted.url, client)
    assert (scripted.connections, scripted.answers) == (3, [])


async def test_an_answer_that_has_come_whole_outlives_an_abort(scripted):
    scripted.answers = [whole(b"all of it")]
    async with http.HttpClient() as client:
        response = await client.open("GET", scripted.url)
        response.abort()
        assert (await response.read_all()).body == b"all of it"


async def test_what_is_not_http_is_neither_sent_nor_taken(scripted):
    scripted.answers = [b"-ERR unknown command\r\n"]
    with pytest.raises(http.HttpError, match="line break"):
        await request("GET", scripted.url, headers={"a": "b\r\nc: d"})
    with pytest.raises(http.HttpError, match="not HTTP"):
        await request("GET", scripted.url)
