"""Reading a request's fields as vLLM will, and confining the request to its tenant.

vLLM never gets the client's own bytes. It gets these fields, encoded anew, so that no spelling can
mean one thing to the router and another to the engine.

A vLLM server holds media for all its callers, under names that they choose. Each such
name is made to depend on the caller's folded salt. No router keeps a table, so all agree.
"""

import contextlib
import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec
import pydantic

from kvfabric.control.routing import SALT_IN_XARGS, Prompt
from kvfabric.router.api.forms import FormField
from kvfabric.router.api.schema import RESPONSES_PATH, Json, parse_json
from kvfabric.router.errors import ApiError, bad_request

_ADAPTERS: dict[type, pydantic.TypeAdapter[Any]] = {
    kind: pydantic.TypeAdapter(kind) for kind in (bool, int)
}

_FLAGS = (
    "echo", "use_beam_search", "ignore_eos", "return_token_ids", "add_special_tokens",
    "add_generation_prompt", "continue_final_message", "skip_special_tokens", "background",
    "include_stop_str_in_output", "include_reasoning", "allow_lossy_cache",
)  # fmt: skip
_NUMBERS = (
    "n", "max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens",
    "truncate_prompt_tokens",
)  # fmt: skip
_KINDS: dict[str, type] = dict.fromkeys(_FLAGS, bool) | dict.fromkeys(_NUMBERS, int)
_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats")
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_NOT_FOR_PREFILL = ("stream_options", "min_tokens", "best_of", "n", "background", "store")
_SHORT_TEXT = 4096


def coerce(fields: Json) -> None:
    """Give the fields that the router acts on the types that vLLM's pydantic models would.

    To vLLM, "true" and 1 are true, and "8" and 8.0 are 8. It refuses a value of the wrong kind
    itself, unless the router would replace that value.
    """
    for name in _KINDS.keys() & fields.keys():
        if type(fields[name]) is not _KINDS[name]:
            with contextlib.suppress(pydantic.ValidationError):
                fields[name] = _ADAPTERS[_KINDS[name]].validate_python(fields[name])
    # A false one stays as it is spelled, because some of vLLM's checks take "false" for true.
    if fields.get("stream") is not None and read_flag(fields["stream"], "stream"):
        fields["stream"] = True
    options = fields.get("stream_options")
    if options is None:
        return
    if not isinstance(options, dict):
        raise bad_request("stream_options must be an object.", "stream_options")
    for name in _STREAM_OPTIONS:
        if options.get(name) is not None:
            options[name] = read_flag(options[name], name)


def read_flag(value: object, name: str) -> bool:
    """Return the truth of the field `name`. Raises ApiError if vLLM would see none in it."""
    try:
        return bool(_ADAPTERS[bool].validate_python(value))
    except pydantic.ValidationError:
        raise bad_request(f"{name} must be true or false.", name) from None


@dataclass
class Confined:
    """What was found in a request while it was confined."""

    sharing: Prompt
    """Says who may share the request's KV, and has no tokens."""
    media: set[str] = field(default_factory=set)
    """The types of its parts that are neither text nor of tools."""
    media_bytes: int = 0
    markers: list[object] = field(default_factory=list)
    """Each `cache_control` of its parts. Those are meant for us, and have been taken out."""


def confine(fields: Json, tenant: str | None) -> Confined:
    """Make the fields reach only the KV and media of their tenant and salt, or raise ApiError."""
    _refuse_transfer_params(fields)
    salt = fields.get("cache_salt")
    if salt is not None and not (isinstance(salt, str) and salt):
        raise bad_request("cache_salt must be a string that is not empty.", "cache_salt")
    lossy = fields.pop("allow_lossy_cache", False) is True
    sharing = Prompt([], salt, tenant, lossy)
    folded_salt = sharing.folded_salt()
    if folded_salt is not None:
        fields["cache_salt"] = folded_salt
    found = Confined(sharing)
    for name, value in fields.items():
        if type(value) in (list, dict) and name not in _NOT_CONTENT:
            # Options, too, may be named after media.
            _confine_parts([value], folded_salt, found if name in _PROMPTS else Confined(sharing))
    tools = fields.get("tools")
    for tool in tools if type(tools) is list else ():
        if type(tool) is dict and "cache_control" in tool:
            found.markers.append(tool.pop("cache_control"))
    return found


def _refuse_transfer_params(fields: Json) -> None:
    """With these, a client could have a worker read KV or encoded media of the client's choice."""
    for holder in (fields, fields.get("vllm_xargs")):
        for name in ("kv_transfer_params", "ec_transfer_params"):
            if isinstance(holder, dict) and holder.get(name) is not None:
                message = f"Only the router may set {name}. Leave them out."
                raise bad_request(message, name, "unsupported_parameter")


_MEDIUM = re.compile("image|audio|video|embeds")
_USUAL_TYPES = frozenset(("text", "input_text", "output_text", "tool_use", "tool_result"))
_PROMPTS = ("messages", "input", "system")
_NOT_CONTENT = ("prompt", "tools", "metadata", "chat_template_kwargs")


def digest_with_salt(salt: str | None, name: object) -> str:
    """Return a caller's own version of a name that it has chosen."""
    return hashlib.sha256(msgspec.json.encode([salt, name])).hexdigest()


def _confine_parts(items: list[Any], salt: str | None, found: Confined) -> None:
    """Replace each medium's `uuid`, by which vLLM serves it to whoever names it next.

    Chats, batches of them, a response's items and documents to score all nest in this way.
    """
    if items and type(items[0]) is int:  # These are tokens.
        return
    for item in items:
        if type(item) is dict:
            content = item.get("content")
            if type(content) is str and len(item) == 2 and "role" in item:
                continue
            if "cache_control" in item:
                found.markers.append(item.pop("cache_control"))
            kind = item.get("type")
            if "uuid" in item or not (type(kind) is str and kind in _USUAL_TYPES):
                _confine_medium(item, salt, found)
            for inner in (content, item.get("output")):
                if inner is not None and type(inner) is not str:
                    _confine_parts(inner if type(inner) is list else [inner], salt, found)
        elif type(item) is list:
            _confine_parts(item, salt, found)


def _confine_medium(part: Json, salt: str | None, found: Confined) -> None:
    """Without a type, or beside a `uuid`, vLLM goes by a part's fields, such as `image_url`."""
    kind = str(part.get("type"))
    has_field = any(map(_MEDIUM.search, part))
    if _MEDIUM.search(kind) or (has_field and "role" not in part):
        found.media.add(kind)
        found.media_bytes += _characters_in(part)
    if has_field and part.get("uuid") is not None:
        part["uuid"] = digest_with_salt(salt, part["uuid"])


def _characters_in(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_characters_in, value.values()))
    return len(value) if isinstance(value, str) else 0


def encode_bulk(fields: Json) -> None:
    """Encode what the router reads no more. It then takes only its size, once for all workers."""
    for name, value in fields.items():
        is_large = len(value) > _SHORT_TEXT if type(value) is str else type(value) in (list, dict)
        if name == "stream_options" and type(value) is dict:
            encode_bulk(value)
        elif is_large and value:
            fields[name] = msgspec.Raw(msgspec.json.encode(value))


def one_token_body(path: str, body: Json) -> Json:
    """Turn the client's request into one for the same prompt and a single token."""
    prefill = {name: value for name, value in body.items() if name not in _NOT_FOR_PREFILL}
    if path == RESPONSES_PATH:
        prefill |= {"max_output_tokens": 1, "store": False}
    else:
        prefill["max_tokens"] = 1
    for name in _LENGTH_FIELDS:
        if name in body:
            prefill[name] = 1
    prefill["stream"] = False
    return prefill


def texts_of(form: list[FormField]) -> Json:
    """Return the fields that are not files. Of two with one name, vLLM takes the last."""
    texts = [part for part in form if part.filename is None]
    return {part.name: part.content.decode(errors="replace") for part in texts}


def confine_form(form: list[FormField], tenant: str | None) -> list[FormField]:
    """Return a form that reaches only the tenant's KV, or raise ApiError.

    vLLM's audio routes have no `cache_salt`. So the salt goes to our connector in `vllm_xargs`.
    """
    fields = texts_of(form)
    xargs = fields["vllm_xargs"] = _read_xargs(fields.get("vllm_xargs"))
    salt = confine(fields, tenant).sharing.folded_salt()
    if salt is not None:
        if read_flag(fields.get("use_beam_search") or False, "use_beam_search"):
            message = "vLLM cannot salt a beam search over audio. Leave use_beam_search out."
            raise bad_request(message, "use_beam_search", "unsupported_parameter")
        xargs[SALT_IN_XARGS] = salt
    confined = [part for part in form if part.name != "vllm_xargs"]
    if xargs:
        confined.append(FormField("vllm_xargs", msgspec.json.encode(xargs)))
    return confined


def _read_xargs(text: str | None) -> Json:
    try:
        return parse_json(text.encode()) if text else {}
    except ApiError:
        raise bad_request("vllm_xargs must be a JSON object.", "vllm_xargs") from None
