"""The tokens of the prompt in a request to the controller, whichever API it is written for."""

from kvfabric.control.routing import Prompt
from kvfabric.kv.keys import shared_length
from kvfabric.router.admin.cache_request import CacheRequest
from kvfabric.router.api.models import Model
from kvfabric.router.api.schema import (
    CHAT_PATH,
    COMPLETION_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    Json,
)
from kvfabric.router.errors import bad_request

_UNLIKE_QUESTIONS = ("Why?", "1")
_PROMPTS = {"prompt": COMPLETION_PATH, "input": RESPONSES_PATH, "messages": CHAT_PATH}
_ANTHROPICS_FIELDS = ("system", "thinking", "stop_sequences", "output_config")
_ANTHROPICS_BLOCKS = ("tool_use", "tool_result", "image", "redacted_thinking")


async def prefix_of(
    model: Model, body: Json, sharing: Prompt, headers: dict[str, str]
) -> list[int]:
    """Return the tokens that the workers would have of the body's prompt. Raises ApiError."""
    ours = CacheRequest.__struct_fields__
    fields = {name: value for name, value in body.items() if name in _PROMPTS or name not in ours}

    async def tokens_of(request: Json) -> list[int]:
        served = model.prompts.as_served(request)
        path = _route_of(served, body.get("api"))
        return await model.clients.current().tokens_of(path, served, sharing, headers)

    if body.get("tokens"):
        fields["prompt"] = body["tokens"]
    if not any(fields.get(name) for name in _PROMPTS):
        raise bad_request("The prompt is empty.", "prompt")
    if not body.get("as_system"):
        return await tokens_of(fields)
    # A template may end a lone system message with the generation prompt, or write it only as
    # part of a user's turn. So the prefix is what two whole chats have in common.
    system = {"role": "system", "content": fields.pop("prompt", None)}
    one, other = [
        await tokens_of(fields | {"messages": [system, {"role": "user", "content": question}]})
        for question in _UNLIKE_QUESTIONS
    ]
    return one[: shared_length(one, other)]


def _route_of(fields: Json, api: object) -> str:
    path = next(path for name, path in _PROMPTS.items() if fields.get(name))
    if path == CHAT_PATH and (api == "messages" or (api is None and _is_anthropics(fields))):
        return MESSAGES_PATH
    return path


def _is_anthropics(fields: Json) -> bool:
    """Tell whether a body with `messages` has anything that only the Messages API knows."""
    contents = (message.get("content") for message in _objects(fields.get("messages")))
    blocks = [block for content in contents for block in _objects(content)]
    return (
        any(fields.get(name) is not None for name in _ANTHROPICS_FIELDS)
        or any("input_schema" in tool for tool in _objects(fields.get("tools")))
        or any(block.get("type") in _ANTHROPICS_BLOCKS or "signature" in block for block in blocks)
    )


def _objects(items: object) -> list[Json]:
    return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []
