"""The fields of a request that decide its tokens, and how vLLM hands them to a chat template."""

import contextlib
import json
from typing import Any

import msgspec

from kvfabric.router.errors import bad_request
from kvfabric.router.schema import ChatMessage, Json, without_empty_fields

UNFOLLOWED_FIELDS = ("chat_template", "truncate_prompt_tokens", "prompt_embeds", "system")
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
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(given, Rendering)
    except msgspec.ValidationError as error:
        raise bad_request(f"Invalid request: {str(error)[:300]}") from None


def message_for_template(message: Any) -> Any:
    """Return one of a request's messages as the chat template gets it."""
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(without_empty_fields(message), ChatMessage).for_template()
    # It has tool calls or media, which only vLLM takes.
    if isinstance(message, dict) and isinstance(message.get("tool_calls"), list):
        return message | {"tool_calls": [_call_for_template(c) for c in message["tool_calls"]]}
    return message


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
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}
