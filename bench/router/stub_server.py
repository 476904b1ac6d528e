"""An HTTP server that answers as vLLM does, with tokens that cost nothing."""

import asyncio
from array import array
from collections.abc import Callable
from typing import cast

import httptools
import msgspec
import numpy as np

from kvfabric.bench.router.bodies import BYTES_A_TOKEN
from kvfabric.kv.keys import pack_tokens

TOKEN_GAP_S = 0.02
OUR_PATH = "/ours"
"""Only below this are prompts rendered. vllm-router costs far less where vLLM refuses to."""
_NO_RENDERING = b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n"
_VOCABULARY = 150_001

_START = b'{"id":"cmpl-0123456789abcdef","object":"text_completion","created":1,"model":"m"'
_USAGE = b'"usage":{"prompt_tokens":1,"total_tokens":%d,"completion_tokens":%d}'
_JSON_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


class Job(msgspec.Struct):
    """What our router tells a connector."""

    job: str


class TransferParams(msgspec.Struct):
    """A request's `kv_transfer_params`."""

    kvfabric: Job | None = None


class Completion(msgspec.Struct):
    """The fields of a request that the stub looks at."""

    prompt: msgspec.Raw = msgspec.Raw(b"[]")
    messages: msgspec.Raw = msgspec.Raw()
    max_tokens: int = 16
    stream: bool = False
    return_token_ids: bool = False
    kv_transfer_params: TransferParams | None = None

    def tokens(self) -> bytes:
        """Return the packed prompt. A chat's tokens are made of its bytes, as quickly as can be."""
        if not self.messages:
            return pack_tokens(msgspec.json.decode(self.prompt))
        words = np.frombuffer(self.messages, "<u4", (len(self.messages) - 1) // BYTES_A_TOKEN)
        return bytes((words % _VOCABULARY).data)

    def token_ids(self) -> bytes:
        """Return the prompt as a list in JSON."""
        if not self.messages:
            return bytes(self.prompt)
        return msgspec.json.encode(array("I", self.tokens()).tolist())


class StubServer(asyncio.Protocol):
    """Serves one connection. `on_request` hears of each completion before it is answered."""

    def __init__(self, on_request: Callable[[Completion], None]) -> None:
        self._on_request = on_request
        self._parser = httptools.HttpRequestParser(self)
        self._body: list[bytes] = []
        self._latest_event = b""
        self._url = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        """The parser calls this."""
        self._url = url

    def on_body(self, part: bytes) -> None:
        """The parser calls this."""
        self._body.append(part)

    def on_message_complete(self) -> None:
        """The parser calls this. A request without a body asks for the health or the models."""
        body, self._body = b"".join(self._body), []
        if not body:
            self._send_json(b'{"data":[]}')
            return
        is_render = self._url.endswith(b"/render")
        if is_render and not self._url.startswith(OUR_PATH.encode()):
            self._transport.write(_NO_RENDERING)
            return
        request = msgspec.json.decode(body, type=Completion)
        if is_render:
            self._send_json(b'{"token_ids":%s}' % request.token_ids())
            return
        self._on_request(request)
        if request.stream:
            self._transport.write(_STREAM_HEAD)
            self._stream(request, 0)
        else:
            chunk = _chunk(request, is_first=True, is_last=True)
            params = b'"kv_transfer_params":{"do_remote_prefill":true}'
            self._send_json(b"%s,%s,%s}" % (chunk, params, _usage(request)))

    def _send_json(self, body: bytes) -> None:
        self._transport.write(_JSON_HEAD % len(body) + body)

    def _stream(self, request: Completion, sent: int) -> None:
        if self._transport.is_closing():
            return
        is_last = sent + 1 >= request.max_tokens
        if sent < 2 or is_last:  # All that come between are the same.
            chunk = _chunk(request, is_first=not sent, is_last=is_last)
            self._latest_event = _event(chunk + b',"usage":null}')
        data = self._latest_event
        if is_last:
            data += _event(b'%s,"choices":[],%s}' % (_START, _usage(request)))
            data += _event(b"[DONE]") + b"0\r\n\r\n"
        else:
            asyncio.get_running_loop().call_later(TOKEN_GAP_S, self._stream, request, sent + 1)
        self._transport.write(data)


def _chunk(request: Completion, *, is_first: bool, is_last: bool) -> bytes:
    """Return the start of an answer. Asked for token ids, vLLM first repeats the prompt's."""
    has_prompt = request.return_token_ids and is_first
    return (
        b'%s,"choices":[{"index":0,"text":" word","logprobs":null,"finish_reason":%s,'
        b'"stop_reason":null,"prompt_token_ids":%s,"token_ids":%s}]'
    ) % (
        _START,
        b'"length"' if is_last else b"null",
        request.token_ids() if has_prompt else b"null",
        b"[1000]" if request.return_token_ids else b"null",
    )


def _usage(request: Completion) -> bytes:
    return _USAGE % (request.max_tokens + 1, request.max_tokens)


def _event(data: bytes) -> bytes:
    event = b"data: %s\n\n" % data
    return b"%x\r\n%s\r\n" % (len(event), event)
