"""The chat that vLLM makes of a request to `/v1/responses`."""

import msgspec

from kvfabric.router.api.schema import Json


class _Item(msgspec.Struct):
    """One item of the input, with the fields of all the types that are followed here."""

    type: str = "message"
    role: str | None = None
    status: str | None = None
    content: str | list[Json] | None = None
    summary: list[Json] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: object = None
    input: str | None = None
    output: str | list[Json] | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _ResponsesRequest(msgspec.Struct):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[Json] | None = None
    reasoning: _Reasoning | None = None
    truncation: str | None = "disabled"
    chat_template_kwargs: Json | None = None


def chat_of_response(fields: Json) -> Json:
    """Return the fields of the chat with the same prompt. Raises msgspec.ValidationError."""
    request = msgspec.convert(fields, _ResponsesRequest)
    items = request.input
    if isinstance(items, str):
        items = [_Item(role="user", content=items)]
    messages: list[Json] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    for item in items:
        _add_item(messages, item)

    goes_on = bool(items) and _is_unfinished(items[-1])
    functions = [tool for tool in request.tools or () if tool.get("type") == "function"]
    return {
        "messages": messages,
        "tools": [{"function": function} for function in functions],
        "add_generation_prompt": not goes_on,
        "continue_final_message": goes_on,
        "reasoning_effort": request.reasoning.effort if request.reasoning else None,
        "chat_template_kwargs": request.chat_template_kwargs,
        "truncate_prompt_tokens": None if request.truncation == "disabled" else -1,
    }


def _add_item(messages: list[Json], item: _Item) -> None:
    if item.type in ("function_call", "custom_tool_call"):
        _assistants_turn(messages).setdefault("tool_calls", []).append(_call_of(item))
    elif item.type in ("function_call_output", "custom_tool_call_output"):
        messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
    elif item.type == "reasoning":
        reasoning = _first_text(item.content or item.summary)
        _assistants_turn(messages, without="reasoning")["reasoning"] = reasoning
    elif item.role == "assistant":
        _assistants_turn(messages, without="content")["content"] = _first_text(item.content)
    elif item.role is not None:
        messages.append({"role": item.role, "content": item.content})


def _assistants_turn(messages: list[Json], without: str | None = None) -> Json:
    """Return the message that an item joins. A turn's reasoning, text and calls are one message."""
    if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _call_of(item: _Item) -> Json:
    name = f"{item.namespace}__{item.name}" if item.namespace else item.name
    arguments = item.arguments if item.type == "function_call" else {"input": item.input or ""}
    function = {"name": name, "arguments": arguments}
    return {"id": item.call_id, "function": function, "type": "function"}


def _first_text(content: str | list[Json] | None) -> object:
    if isinstance(content, list) and content:
        return content[0].get("text", "")
    return content or ""


def _is_unfinished(item: _Item) -> bool:
    return item.type in ("message", "reasoning") and item.status in ("in_progress", "incomplete")
