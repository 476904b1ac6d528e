"""Keeping apart the names that clients choose for what a vLLM server holds for all its callers.

Each name is made to depend on the caller's folded salt. No router keeps a table, so all agree.
"""

import hashlib
import re
import secrets
from typing import Any

import msgspec

from kvfabric.router.schema import Json

_MEDIA = ("image", "audio", "video")
_NOT_CONTENT = ("prompt", "tools", "metadata", "chat_template_kwargs")
_TAG = re.compile(r"(.*)_kv[0-9a-f]{16}", re.DOTALL)


def _digest(salt: str | None, name: object) -> str:
    return hashlib.sha256(msgspec.json.encode([salt, name])).hexdigest()


def own_media_ids(fields: Json, salt: str | None) -> None:
    """Replace each medium's `uuid`, by which vLLM serves it to whoever names it next."""
    for name, value in fields.items():
        if type(value) in (list, dict) and name not in _NOT_CONTENT:
            _own_media_ids([value], salt)


def _own_media_ids(items: list[Any], salt: str | None) -> None:
    """Chats, batches of them, a response's items and documents to score all nest in this way."""
    if items and type(items[0]) is int:  # These are tokens.
        return
    for item in items:
        if type(item) is list:
            _own_media_ids(item, salt)
        elif type(item) is dict:
            if item.get("uuid") is not None and _is_medium(item):
                item["uuid"] = _digest(salt, item["uuid"])
            for inner in (item.get("content"), item.get("output")):
                if inner is not None and type(inner) is not str:
                    _own_media_ids([inner], salt)


def _is_medium(part: Json) -> bool:
    """Beside a `uuid`, vLLM goes by a part's fields, such as `image_url`, and not by its type."""
    return any(medium in name for name in part for medium in _MEDIA)


def own_response_ids(fields: Json, salt: str | None) -> None:
    """Give a response an id that ends with its owner's tag, and let it continue only such ones.

    vLLM stores a response under the body's `request_id`, in place of any that had that id.
    """
    if salt is not None and fields.get("request_id") is None:
        fields["request_id"] = f"resp_{secrets.token_hex(16)}"
    for name in ("request_id", "previous_response_id"):
        if isinstance(fields.get(name), str):
            fields[name] = _own_response_id(fields[name], salt)


def _own_response_id(given: str, salt: str | None) -> str:
    """Another caller's id gets a second tag, and then names nothing. No salt needs no tag."""

    def tagged(stem: str) -> str:
        return f"{stem}_kv{_digest(salt, stem)[:16]}"

    match = _TAG.fullmatch(given)
    is_own = given == tagged(match[1]) if match else salt is None
    return given if is_own else tagged(given)
