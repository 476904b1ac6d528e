"""The fields of a request that decide its tokens, and how vLLM hands them to a chat template."""

import json
from array import array
from typing import Annotated, Any, Literal

import msgspec

from kvfabric.router.api.schema import Json, convert
from kvfabric.router.errors import bad_request

UNFOLLOWED_FIELDS = ("chat_template", "prompt_embeds", "system")
"""These fields change a prompt's tokens too, in ways that the router does not follow."""


class Rendering(msgspec.Struct, frozen=True, kw_only=True):
    """Says how a request's prompt or messages become tokens. The defaults are vLLM's."""

    tools: list[Json] | None = None
    documents: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    """By default a text gets them, and a chat does not, because its template writes them."""
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    """This many tokens are kept. With -1, as many as leave room for one token of the answer."""
    truncation_side: Literal["left", "right"] | None = None
    """By default tokens go from the left, but the special ones that the tokenizer adds stay."""

    def kept_tokens(self, context: int) -> int | None:
        """Return the length that the prompt is cut to, or None if it is not cut."""
        if self.truncate_prompt_tokens == -1:
            return context - 1
        return self.truncate_prompt_tokens

    def truncate(self, tokens: "array[int]", context: int) -> "array[int]":
        """Cut the tokens from the request's side, without regard to special ones."""
        kept = self.kept_tokens(context)
        if kept is None or kept >= len(tokens):
            return tokens
        return tokens[:kept] if self.truncation_side == "right" else tokens[len(tokens) - kept :]

    def template_variables(self) -> Json:
        """Return the variables that the request sets for the chat template."""
        variables = dict(self.chat_template_kwargs)
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        return variables

    def template_tools(self) -> list[Json] | None:
        """Return the tools as the chat template gets them."""
        return [_tool_for_template(tool) for tool in self.tools] if self.tools else None


def rendering_of(fields: Json) -> Rendering:
    """Pick the rendering out of a request's fields. Raises ApiError if one is of the wrong type."""
    return convert({name: value for name, value in fields.items() if value is not None}, Rendering)


def media_in(messages: object) -> list[Json]:
    """Return the parts of the messages that are not text."""
    media: list[Json] = []
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list):
            media += [part for part in content if isinstance(part, dict) and "text" not in part]
    return media


def message_for_template(message: Any) -> Json:
    """Return one of a request's messages as the chat template gets it."""
    if not isinstance(message, dict):
        raise bad_request("Each message must be an object.", "messages")
    if tuple(message) == ("role", "content") and isinstance(message["content"], str):
        return message
    result = {"role": message.get("role"), "content": _content_for_template(message.get("content"))}
    calls = message.get("tool_calls")
    if calls and isinstance(calls, list):
        result["tool_calls"] = [_call_for_template(call) for call in calls]
    reasoning = message.get("reasoning", message.get("reasoning_content"))
    if reasoning is not None:
        result |= {"reasoning": reasoning, "reasoning_content": reasoning}
    for name in ("tool_call_id", "name"):
        if message.get(name):
            result[name] = message[name]
    return result


def _content_for_template(content: Any) -> Any:
    """Join parts that are all text. Beside media they stay parts, and the media lose their data."""
    if not isinstance(content, list):
        return content or ""
    parts = [_part_for_template(part) for part in content]
    if all("text" in part for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _part_for_template(part: Any) -> Json:
    if not isinstance(part, dict):
        return {"type": "text", "text": str(part)}
    if "text" in part:
        return {"type": "text", "text": str(part["text"])}
    kind = str(part.get("type") or next(iter(part), ""))
    return {"type": kind.removeprefix("input_").removesuffix("_url")}


def without_developer_role(messages: list[Json]) -> list[Json]:
    """Return the messages for a template that knows no developer, who then speaks as the system."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    roles = ("system", "developer")
    instructions = [message for message in messages if message["role"] in roles]
    others = [message for message in messages if message["role"] not in roles]
    text = "\n\n".join(str(message["content"]) for message in instructions if message["content"])
    return [instructions[0] | {"role": "system", "content": text}, *others]


def _call_for_template(call: Any) -> Any:
    """A client sends a call's arguments as JSON text, and a template expects the object."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except (TypeError, KeyError, ValueError, RecursionError):
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


def _tool_for_template(tool: Json) -> Json:
    """vLLM writes a function's fields in its own order, and the usual three even if unset."""
    given = tool.get("function")
    if not isinstance(given, dict):
        return tool
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    for name in ("strict", "defer_loading"):
        if given.get(name) is not None:
            function[name] = given[name]
    return {"type": "function", "function": function}
