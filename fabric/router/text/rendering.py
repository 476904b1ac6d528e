"""How the built-in engine's chats reach a chat template. vLLM renders its own."""

from typing import Any

import msgspec

from kvfabric.router.api.schema import Json, convert
from kvfabric.router.errors import bad_request


class Rendering(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of a request that the tokenizer and its chat template get as they are."""

    tools: list[Json] | None = None
    documents: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    """By default a text gets them, and a chat does not, because its template writes them."""
    chat_template_kwargs: Json = {}


def rendering_of(fields: Json) -> Rendering:
    """Pick the rendering out of a request's fields. Raises ApiError if one is of the wrong type."""
    return convert({name: value for name, value in fields.items() if value is not None}, Rendering)


def message_for_template(message: Any) -> Json:
    """Return a message with its parts as one text, and with a developer as the system."""
    if not isinstance(message, dict):
        raise bad_request("Each message must be an object.", "messages")
    content = message.get("content") or ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise bad_request("The built-in engine takes only text.", "messages")
        content = "\n".join(str(part["text"]) for part in content)
    role = "system" if message.get("role") == "developer" else message.get("role")
    given = {name: value for name, value in message.items() if value not in (None, [])}
    return given | {"role": role, "content": content}
