"""Naming a request, and the earlier requests that it may go on from, by its bytes alone.

Nothing here knows what vLLM makes of a request. A wrong match only misplaces it, and is counted.
"""

import secrets
from typing import Any, NamedTuple

import msgspec
import xxhash

from kvfabric.control.routing import Prompt
from kvfabric.router.api.schema import COMPLETION_PATH, RESPONSES_PATH, SERVING_FIELDS, Json
from kvfabric.router.sessions.turns import Fingerprint

LAST_MESSAGES = 64
"""An earlier request is looked for among those that lack at most this many of the messages."""
TEXT_PIECE = 4096
"""A completion's text counts as messages of so many characters."""

_SEED = secrets.randbits(64)
_NOT_IN_PROMPT = SERVING_FIELDS - {"model", "tool_choice", "response_format"} | {
    "request_id", "cache_salt", "previous_response_id",
}  # fmt: skip
_BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code's first system block begins so, and differs in each request. vLLM leaves it out."""
_encode = msgspec.json.Encoder().encode


class Lineage(NamedTuple):
    """A request's fingerprint, and the `conversation` of each shorter one, longest first."""

    fingerprint: Fingerprint
    earlier: list[bytes]


def bulk_field(path: str) -> str:
    """Name the field that grows from turn to turn."""
    return {COMPLETION_PATH: "prompt", RESPONSES_PATH: "input"}.get(path, "messages")


def lineage_of(path: str, fields: Json, model: str, sharing: Prompt) -> Lineage:
    """Fingerprint a request. Messages that are hashed as they came stay encoded in `fields`."""
    name = bulk_field(path)
    bulk = fields.get(name)
    options = {key: fields[key] for key in fields if key != name and key not in _NOT_IN_PROMPT}
    if isinstance(options.get("system"), list):
        options["system"] = [block for block in options["system"] if not _is_billing(block)]
    head = [_encode(options)]

    if isinstance(bulk, list):
        messages = list(map(_unwrapped, bulk))
        first = next((at for at, each in enumerate(messages) if not _is_system(each)), 0)
        recent = max(len(messages) - LAST_MESSAGES, first)
        opening, older = (_inside(part) for part in (messages[:first], messages[first:recent]))
        parts = [*older, *map(_encode, messages[recent:])]
        head += opening
        if messages == bulk:
            fields[name] = _list_of([*opening, *parts])
    elif isinstance(bulk, str) and path == COMPLETION_PATH:
        ends = range(TEXT_PIECE, len(bulk) + 1, TEXT_PIECE)
        parts = [bulk[end - TEXT_PIECE : end].encode() for end in ends]
    else:
        parts = [_encode(bulk)]

    owner = _encode((path, model, sharing, fields.get("previous_response_id")))
    running = xxhash.xxh3_128(owner, _SEED)
    digests = [running.digest()]
    for part in parts:
        running.update(b",")
        running.update(part)
        digests.append(running.digest())
    preamble = xxhash.xxh3_128_digest(b",".join(head), _SEED)
    size = sum(map(len, head)) + sum(map(len, parts))
    return Lineage(Fingerprint(digests[-1], preamble, size), digests[-2:0:-1])


def _unwrapped(message: Any) -> Any:
    """Return a message whose content is one block of text with just that text.

    Clients wrap their last message's text so, only for as long as it carries `cache_control`.
    """
    content = message.get("content") if type(message) is dict else None
    if type(content) is not list or len(content) != 1:
        return message
    (block,) = content
    is_text = type(block) is dict and len(block) == 2 and block.get("type") == "text"
    return message | {"content": block["text"]} if is_text and "text" in block else message


def _inside(items: list[Any]) -> list[Any]:
    """Encode items as one part, which hashes as they would one by one."""
    return [memoryview(_encode(items))[1:-1]] if items else []


def _list_of(parts: list[Any]) -> msgspec.Raw:
    pieces = [b","] * (2 * len(parts))
    pieces[1::2] = parts
    return msgspec.Raw(b"".join([b"[", *pieces[1:], b"]"]))


def _is_system(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def _is_billing(block: object) -> bool:
    return isinstance(block, dict) and str(block.get("text")).startswith(_BILLING_HEADER)
