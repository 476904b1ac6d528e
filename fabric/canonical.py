"""Making requests that mean the same read the same, so that they share a cached prefix."""

import json
import re
from typing import Any

_MAX_FALSE_STARTS = 200
_OPENING = re.compile(r'\{\s*"')
_DOCUMENT = re.compile(r"<(document|doc)\b[^<>]{0,1000}>.*?</\1>", re.DOTALL)
_MAX_DOCUMENTS = 1000


class _Number(str):
    """It stays as it was written: 1.10 and 1e400 must not change."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("sorting would lose a repeated key")
    return result


_decoder = json.JSONDecoder(parse_float=_Number, parse_int=_Number, object_pairs_hook=_object)


def canonicalize(request: dict[str, Any]) -> dict[str, Any]:
    """A copy of an OpenAI request body with JSON keys, tools and documents sorted, and whitespace
    evened out. It changes what the model sees."""
    result = dict(request)
    if isinstance(prompt := request.get("prompt"), str):
        result["prompt"] = _text(prompt, is_whole=False)
    if isinstance(messages := request.get("messages"), list):
        result["messages"] = [_message(message) for message in messages]
    for name in ("tools", "documents"):
        if isinstance(items := request.get(name), list):
            result[name] = sorted(map(_sorted_keys, items), key=_identity)
    return result


def _identity(item: Any) -> tuple[str, str]:
    named = item.get("function", item) if isinstance(item, dict) else None
    return str(named.get("name", "")) if isinstance(named, dict) else "", json.dumps(item)


def _sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted_keys(value[key]) for key in sorted(value)}
    return [_sorted_keys(item) for item in value] if isinstance(value, list) else value


def _message(message: Any) -> Any:
    """What the model itself wrote stays: it is cached as it was generated."""
    if not isinstance(message, dict) or message.get("role") == "assistant":
        return message
    content = message.get("content")
    if isinstance(content, list):
        return message | {"content": [_part(part) for part in content]}
    return (
        message | {"content": _text(content, is_whole=True)}
        if isinstance(content, str)
        else message
    )


def _part(part: Any) -> Any:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part | {"text": _text(part["text"], is_whole=True)}
    return part


def _text(text: str, *, is_whole: bool) -> str:
    """Indentation is kept, and so is the end of a prompt that the model is to continue."""
    *lines, last = re.split(r"\r\n?|\n", text)
    text = re.sub(r"\n{3,}", "\n\n", "\n".join([*(line.rstrip() for line in lines), last]))
    text = _sort_documents(sort_json_keys(text))
    return text.lstrip("\n").rstrip() if is_whole else text


def sort_json_keys(text: str) -> str:
    """Of each JSON object within the text."""
    pieces, done, false_starts = [], 0, 0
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
        return "{" + ", ".join(f"{_dump(key)}: {_dump(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_dump, value)) + "]"
    return str(value) if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _sort_documents(text: str) -> str:
    if not 2 <= text.count("<doc") <= _MAX_DOCUMENTS or text.count("<doc") > 2 * text.count(
        "</doc"
    ):
        return text
    documents = iter(sorted(match[0] for match in _DOCUMENT.finditer(text)))
    return _DOCUMENT.sub(lambda _: next(documents), text)
