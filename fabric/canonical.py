"""Making requests that mean the same read the same, so that they share a cached prefix."""

import json
import re
from typing import Any

_MAX_FALSE_STARTS = 200
"""This many failed attempts to parse JSON end the search in a text, which bounds its time."""
_OPENING = re.compile(r'\{\s*"')
_DOCUMENT = re.compile(r"<(document|doc)\b[^<>]{0,1000}>.*?</\1>", re.DOTALL)
_MAX_DOCUMENTS = 1000


class _Number(str):
    """A JSON number, kept as it was written: 1.10 and 1e400 must not change."""


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("sorting would lose a repeated key")
    return result


_decoder = json.JSONDecoder(
    parse_float=_Number, parse_int=_Number, object_pairs_hook=_dict_without_repeats
)


def canonicalize(request: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an OpenAI request body in a canonical form.

    JSON keys, tools and documents are sorted, and whitespace is evened out. This changes what the
    model sees.
    """
    result = dict(request)
    if isinstance(request.get("prompt"), str):
        result["prompt"] = _text(request["prompt"], is_whole=False)
    if isinstance(request.get("messages"), list):
        result["messages"] = [_message(message) for message in request["messages"]]
    for name in ("tools", "documents"):
        if isinstance(request.get(name), list):
            result[name] = sorted(map(_sorted_keys, request[name]), key=_name_then_content)
    return result


def _name_then_content(item: Any) -> tuple[str, str]:
    named = item.get("function", item) if isinstance(item, dict) else None
    name = str(named.get("name", "")) if isinstance(named, dict) else ""
    return name, json.dumps(item)


def _sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted_keys(value[key]) for key in sorted(value)}
    return [_sorted_keys(item) for item in value] if isinstance(value, list) else value


def _message(message: Any) -> Any:
    """Canonicalize a message, unless the model wrote it: that is cached as it was generated."""
    if not isinstance(message, dict) or message.get("role") == "assistant":
        return message
    content = message.get("content")
    if isinstance(content, list):
        return message | {"content": [_part(part) for part in content]}
    if isinstance(content, str):
        return message | {"content": _text(content, is_whole=True)}
    return message


def _part(part: Any) -> Any:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part | {"text": _text(part["text"], is_whole=True)}
    return part


def _text(text: str, *, is_whole: bool) -> str:
    """Canonicalize a text. Indentation stays, and so do its ends unless `is_whole`.

    A prompt that the model is to continue is not whole.
    """
    *lines, last = re.split(r"\r\n?|\n", text)
    lines = [line.rstrip() for line in lines]
    text = "\n".join([*lines, last])
    text = re.sub(r"\n{3,}", "\n\n", text)
    text = _sort_documents(sort_json_keys(text))
    return text.lstrip("\n").rstrip() if is_whole else text


def sort_json_keys(text: str) -> str:
    """Rewrite each JSON object within a text with its keys sorted, and leave the rest alone."""
    pieces = []
    done = 0
    false_starts = 0
    for opening in _OPENING.finditer(text):
        if opening.start() >= done and false_starts < _MAX_FALSE_STARTS:
            try:
                value, end = _decoder.raw_decode(text, opening.start())
                pieces += [text[done : opening.start()], _dump(value)]
                done = end
            except (ValueError, RecursionError):
                false_starts += 1
    return "".join([*pieces, text[done:]])


def _dump(value: Any) -> str:
    if isinstance(value, dict):
        members = [f"{_dump(key)}: {_dump(value[key])}" for key in sorted(value)]
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_dump, value)) + "]"
    return str(value) if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _sort_documents(text: str) -> str:
    opened = text.count("<doc")
    closed = text.count("</doc")
    # Each tag that is never closed makes the search scan the rest of the text.
    if not 2 <= opened <= _MAX_DOCUMENTS or opened > 2 * closed:
        return text
    documents = iter(sorted(match[0] for match in _DOCUMENT.finditer(text)))
    return _DOCUMENT.sub(lambda _: next(documents), text)
