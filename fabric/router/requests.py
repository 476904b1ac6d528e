"""The bodies of OpenAI requests. What we cannot honour is refused, never ignored."""

import asyncio
import codecs
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta
from starlette.requests import ClientDisconnect, Request

from kvfabric.base.sizes import MIB, format_size
from kvfabric.router.errors import CLIENT_LEFT, ApiError, invalid

MAX_STOPS = 16
MAX_BODY_BYTES = 16 * MIB
BODY_TIMEOUT_S = 60
MAX_NESTING = 100

Positive = Annotated[int, Meta(ge=1, lt=1 << 31)]
StopText = Annotated[str, Meta(min_length=1, max_length=256)]

# Clients send these whether or not the user asked. With these values they change nothing.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "repetition_penalty": (1, 1.0),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "suffix": ("",),
    "store": (False,),
    "tools": ([],),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
}


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class StreamOptions(Strict):
    include_usage: bool = False


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
            **({"name": self.name} if self.name else {}),
        }


class Body(Strict, kw_only=True):
    model: str | None = None
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    stop: StopText | Annotated[list[StopText], Meta(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    allow_lossy_cache: bool = False
    ignore_eos: bool = False
    return_token_ids: bool = False
    user: str | None = None
    """Identifies the end user to the operator. By OpenAI's definition it affects no output."""

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]

    def single_prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str):
            return self.prompt
        if len(self.prompt) == 1 and not isinstance(self.prompt[0], int):
            return self.prompt[0]
        tokens = [token for token in self.prompt if isinstance(token, int)]
        if len(tokens) != len(self.prompt):
            raise invalid("A batch of prompts is not supported. Send a request for each.", "prompt")
        return tokens


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None


BodyType = TypeVar("BodyType", bound=Body)


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The request body is over {format_size(MAX_BODY_BYTES)}.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive in {BODY_TIMEOUT_S} s.") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "The client left.") from None
    return bytes(body)


def parse_json(data: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise invalid(f"The request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise invalid("The request body must be a JSON object.")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and _is_too_deep(fields):
        raise invalid(f"The request body nests deeper than {MAX_NESTING} levels.")
    return fields


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return False
    return True


def parse_body(fields: dict[str, Any], kind: type[BodyType]) -> BodyType:
    fields = _without_nulls(fields)
    for name in fields.keys() - set(kind.__struct_fields__):
        value = fields.pop(name)
        harmless = _HARMLESS.get(name, ())
        if not any(type(value) is type(each) and value == each for each in harmless):
            only = f", except as {msgspec.json.encode(harmless[0]).decode()}" if harmless else ""
            raise invalid(
                f"The parameter {name[:100]!r} is not supported{only}.",
                name[:100],
                "unsupported_parameter",
            )
    if isinstance(messages := fields.get("messages"), list):
        # Clients send back whole replies, with their null `refusal` and empty `tool_calls`.
        fields["messages"] = [
            {k: v for k, v in each.items() if v not in (None, [])} if type(each) is dict else each
            for each in messages
        ]
    try:
        body = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        param = named[1] or named[2] if named else None
        raise invalid(f"Invalid request: {str(error)[:300]}", param) from None
    if body.stream_options and not body.stream:
        raise invalid("stream_options needs stream to be true.", "stream_options")
    return body


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
