"""The chat that vLLM makes of a request to `/v1/messages`."""

import msgspec

from kvfabric.router.api.schema import Json

_BILLING_HEADER = "x-anthropic-billing-header"
"""A system block that begins with this differs in each request, so vLLM leaves it out."""


class _Block(msgspec.Struct):
    """One block of a message's content, with the fields of all the types."""

    type: str
    text: str | None = None
    source: Json | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: "str | list[_Block] | None" = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Block]


class _MessagesRequest(msgspec.Struct):
    messages: list[_Message]
    system: str | list[_Block] | None = None
    tools: list[Json] | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    chat_template_kwargs: Json | None = None


def chat_of_messages(fields: Json, *, takes_late_system: bool) -> Json:
    """Return the fields of the chat with the same prompt. Raises msgspec.ValidationError.

    Unless the chat template `takes_late_system` messages, they all become one at the start.
    """
    request = msgspec.convert(fields, _MessagesRequest)
    system = _system_text(request.system or "")
    messages: list[Json] = []
    for message in request.messages:
        if message.role != "system":
            messages += _messages_of(message)
        elif not takes_late_system:
            system += _system_text(message.content)
        elif _system_text(message.content):
            messages.append({"role": "system", "content": _system_text(message.content)})
    if system:
        messages.insert(0, {"role": "system", "content": system})

    effort = (request.output_config or {}).get("effort")
    if (request.thinking or {}).get("type") in ("disabled", "between_tools"):
        effort = "none"
    return {
        "messages": messages,
        "tools": [_tool_of(tool) for tool in request.tools or ()],
        "reasoning_effort": effort,
        "chat_template_kwargs": request.chat_template_kwargs,
    }


def _system_text(content: str | list[_Block]) -> str:
    texts = [content] if isinstance(content, str) else _texts_in(content)
    return "".join(text for text in texts if not text.startswith(_BILLING_HEADER))


def _messages_of(message: _Message) -> list[Json]:
    """Return the results of tools as messages of their own, and then the rest of the message."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results: list[Json] = []
    rest: Json = {"role": message.role}
    for block in message.content:
        if block.type == "text" and block.text:
            rest.setdefault("content", []).append({"type": "text", "text": block.text})
        elif block.type == "image":
            rest.setdefault("content", []).append(_image_of(block))
        elif block.type == "thinking" and block.thinking is not None:
            rest["reasoning"] = rest.get("reasoning", "") + block.thinking
        elif block.type == "tool_use":
            function = {"name": block.name or "", "arguments": block.input or {}}
            call = {"id": block.id, "function": function, "type": "function"}
            rest.setdefault("tool_calls", []).append(call)
        elif block.type == "tool_result":
            results += _result_of(block)
    is_empty = message.role == "user" and "content" not in rest
    return results if is_empty else [*results, rest]


def _result_of(result: _Block) -> list[Json]:
    blocks = result.content or ""
    if isinstance(blocks, str):
        blocks = [_Block("text", blocks)]
    text = "\n".join(_texts_in(blocks))
    messages: list[Json] = [
        {"role": "tool", "tool_call_id": result.tool_use_id or "", "content": text}
    ]
    images = [_image_of(block) for block in blocks if block.type == "image"]
    if images:
        messages.append({"role": "user", "content": images})
    return messages


def _texts_in(blocks: list[_Block]) -> list[str]:
    return [block.text or "" for block in blocks if block.type == "text"]


def _image_of(block: _Block) -> Json:
    return {"type": "image", "source": block.source}


def _tool_of(tool: Json) -> Json:
    schema = tool.get("input_schema")
    if isinstance(schema, dict) and "type" not in schema:
        schema = schema | {"type": "object"}
    return {"function": tool | {"parameters": schema}}
