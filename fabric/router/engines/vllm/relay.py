"""Passing vLLM's answer on to the client, in each of the three forms that an answer has."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence

from kvfabric.base.errors import KVFabricError
from kvfabric.router.api.schema import CHAT_PATH, COMPLETION_PATH, Json
from kvfabric.router.api.usage import output_tokens_of, usage_of
from kvfabric.router.engines.protocol import AnswerChunk, ApiRequest
from kvfabric.router.engines.vllm.resumption import EchoFilter, Resumption
from kvfabric.router.engines.vllm.upstream import check_not_aborted, error_of_event, parse_answer
from kvfabric.router.errors import EngineFailed
from kvfabric.router.http.client import StreamingResponse

OnToken = Callable[[], None]

_OPENING_EVENTS = (b"response.created", b"response.in_progress")
_LAST_EVENTS = (b"response.completed", b"response.incomplete", b"message_stop")
_FAILING_EVENTS = (b"response.failed", b"error")


class Relay(ABC):
    """Turns the responses of one or more attempts into the one answer that the client sees."""

    can_resume = False
    """Whether the next attempt continues the answer, and does not start over."""

    def __init__(self, request: ApiRequest) -> None:
        self._request = request
        self._failure: Exception | None = None
        """This is raised once the client has the chunks that came before it."""

    @property
    def may_hide_refusal(self) -> bool:
        """Whether a response that breaks off now may be vLLM's way to refuse the request."""
        return False

    @property
    def answered_tokens(self) -> list[int]:
        """The tokens that the next attempt's workers may go on from."""
        return []

    def begin_attempt(self) -> tuple[str, Json]:
        """Return the path and the body of the next attempt's request."""
        self._failure = None
        return self._request.path, self._request.fields

    async def next_chunks(
        self, response: StreamingResponse, on_token: OnToken
    ) -> list[AnswerChunk]:
        """Wait until the client can have more. There is nothing once the response has ended."""
        chunks: list[AnswerChunk] = []
        while not chunks:
            if self._failure is not None:
                raise self._failure
            parts = await self.read(response)
            if not parts:
                break
            try:
                for part in parts:
                    chunks += self.push(part, on_token)
            except KVFabricError as error:
                self._failure = error
        return chunks

    def attach(self, response: StreamingResponse) -> None:  # noqa: B027
        """Prepare for an attempt's response, of which nothing has come yet."""

    def read(self, response: StreamingResponse) -> Awaitable[list[bytes]]:
        """Wait for the next parts of the response to `push`. There are none after the last."""
        return response.read_events()

    @abstractmethod
    def push(self, part: bytes, on_token: OnToken) -> Sequence[AnswerChunk]:
        """Return what the client gets now. Calls `on_token` if a token was made just now."""

    @abstractmethod
    def check_complete(self) -> None:
        """Raise EngineFailed if the response has ended before the answer did."""

    @abstractmethod
    def final_chunks(self) -> list[Json]:
        """Return what was held back, so that the receipt can be added to it."""


def relay_for(request: ApiRequest) -> Relay:
    """Make the relay for the form of answer that the request asks for."""
    if not request.is_streamed:
        return WholeAnswer(request)
    if request.path in (COMPLETION_PATH, CHAT_PATH):
        return CompletionStream(request)
    return EventStream(request)


class WholeAnswer(Relay):
    """Relays an unstreamed answer.

    Its arrival says when the last token was made. The time of the first comes from the decoder's
    `FirstToken` message, unless the two tokens are one.
    """

    _answer: Json | None = None

    async def read(self, response: StreamingResponse) -> list[bytes]:
        if self._answer is not None:
            return []
        whole = await response.read_all()
        return [whole.body]

    def push(self, part: bytes, on_token: OnToken) -> Sequence[AnswerChunk]:
        answer = parse_answer(part)
        check_not_aborted(answer)
        self._answer = answer
        usage = usage_of(answer)
        if usage is not None and output_tokens_of(usage) == 1:
            on_token()
        return ()

    def check_complete(self) -> None:
        if self._answer is None:
            raise EngineFailed("it gave no answer")

    def final_chunks(self) -> list[Json]:
        return [] if self._answer is None else [self._answer]


class EventStream(Relay):
    """Relays a stream of the Responses or Messages API. Only events with a usage are decoded.

    The events that come before any token are held back, so that until then another decoder can
    start over. So are those that end the answer, as the receipt belongs on the last.
    """

    def __init__(self, request: ApiRequest) -> None:
        super().__init__(request)
        self._opening_events: list[AnswerChunk] = []
        self._closing_events: list[Json] = []

    @property
    def may_hide_refusal(self) -> bool:
        """The Responses API sends no error event. It hangs up after its opening ones."""
        return bool(self._opening_events)

    def begin_attempt(self) -> tuple[str, Json]:
        self._opening_events = []
        self._closing_events = []
        return super().begin_attempt()

    def push(self, part: bytes, on_token: OnToken) -> Sequence[AnswerChunk]:
        first_line, _, data = part.partition(b"\ndata: ")
        if not first_line.startswith(b"event: "):
            return ()  # a comment
        name = first_line.removeprefix(b"event: ")
        if name in _FAILING_EVENTS:
            raise error_of_event(data)
        if name in _OPENING_EVENTS:
            self._opening_events.append(part + b"\n\n")
            return ()

        ready, self._opening_events = self._opening_events, []
        if name == b"message_delta" or name in _LAST_EVENTS:
            self._closing_events.append(parse_answer(data))
        else:
            on_token()
            ready.append(parse_answer(data) if name == b"message_start" else part + b"\n\n")
        return ready

    def check_complete(self) -> None:
        events = self._closing_events
        if not events or events[-1]["type"].encode() not in _LAST_EVENTS:
            raise EngineFailed("its stream ended early")

    def final_chunks(self) -> list[Json]:
        return self._closing_events


class CompletionStream(Relay):
    """Relays a stream of completion or chat chunks, which may move to another decoder midway.

    A chunk that finishes a choice is held back until the next one comes, as the receipt belongs on
    the last chunk. vLLM is always asked for the usage, whose arrival shows the stream to be whole.
    The chunks between the first and those are, as a rule, passed on without being parsed.
    """

    can_resume = True

    def __init__(self, request: ApiRequest) -> None:
        super().__init__(request)
        options = request.fields.get("stream_options")
        self._client_options: Json = options if isinstance(options, dict) else {}
        self._resumption = Resumption(request)
        self._finishing_chunk: Json | None = None
        self._usage_chunk: Json | None = None

    @property
    def answered_tokens(self) -> list[int]:
        return self._resumption.answered_tokens

    def begin_attempt(self) -> tuple[str, Json]:
        super().begin_attempt()
        self._finishing_chunk = None
        self._usage_chunk = None
        body = self._resumption.begin_attempt()
        # Unless the client asks for the usage, vLLM ignores its other options.
        options = self._client_options if self._client_options.get("include_usage") else {}
        options = options | {"include_usage": True}
        return self._request.path, body | {"stream": True, "stream_options": options}

    def attach(self, response: StreamingResponse) -> None:
        response.shortcut = self._shortcut
        if self._resumption.hides_token_ids:
            response.filter = EchoFilter()

    def _shortcut(self, data: bytes) -> bool:
        """Write a token to the client without waking a task, if the data is one plain event."""
        client = self._request.client
        if client is None or not client.is_streaming or self._finishing_chunk is not None:
            return False
        event = self._resumption.pass_on(data)
        if event is not None:
            client.write(event)
        return event is not None

    def push(self, part: bytes, on_token: OnToken) -> Sequence[AnswerChunk]:
        if self._finishing_chunk is None and (event := self._resumption.pass_on(part + b"\n\n")):
            return (event,)
        if not part.startswith(b"data: {"):
            return ()  # a comment, or `[DONE]`
        data = part.removeprefix(b"data: ")
        chunk = parse_answer(data)
        if "error" in chunk:
            raise error_of_event(data)
        check_not_aborted(chunk)
        if not self._resumption.trim(chunk):
            return ()
        if not chunk.get("choices"):
            self._usage_chunk = chunk
            return ()

        on_token()  # vLLM sends no chunk, not even a chat's role, before it has a token
        ready = [] if self._finishing_chunk is None else [self._finishing_chunk]
        if any(choice.get("finish_reason") for choice in chunk["choices"]):
            self._finishing_chunk = chunk
        else:
            self._finishing_chunk = None
            ready.append(chunk)
        return [each for each in ready if self._resumption.record(each)]

    def check_complete(self) -> None:
        if self._finishing_chunk is None or self._usage_chunk is None:
            raise EngineFailed("its stream ended early")

    def final_chunks(self) -> list[Json]:
        assert self._finishing_chunk is not None and self._usage_chunk is not None
        self._resumption.record(self._finishing_chunk)
        if self._client_options.get("include_usage"):
            return [self._finishing_chunk, self._usage_chunk]
        # vLLM puts its fingerprint on the last chunk, which to the client is the finishing one.
        moved = self._usage_chunk.keys() & {"usage", "system_fingerprint"}
        return [self._finishing_chunk | {name: self._usage_chunk[name] for name in moved}]
