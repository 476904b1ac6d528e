"""Reading a request's fields as vLLM will, and confining the request to its tenant.

vLLM never gets the client's own bytes. It gets these fields, encoded anew, so that no spelling can
mean one thing to the router and another to the engine.

A vLLM server holds media and responses for all its callers, under names that they choose. Each such
name is made to depend on the caller's folded salt. No router keeps a table, so all agree.
"""

import contextlib
import hashlib
import re
import secrets
from typing import Any

import msgspec
import pydantic

from kvfabric.control.routing import SALT_IN_XARGS, Prompt
from kvfabric.router.api.forms import FormField
from kvfabric.router.api.schema import Json, parse_json
from kvfabric.router.errors import ApiError, bad_request

_FLAG = pydantic.TypeAdapter(bool)
_NUMBER = pydantic.TypeAdapter(int)

_FLAGS = (
    "echo", "use_beam_search", "ignore_eos", "return_token_ids", "add_special_tokens",
    "add_generation_prompt", "continue_final_message", "skip_special_tokens", "background",
    "include_stop_str_in_output", "include_reasoning", "allow_lossy_cache",
)  # fmt: skip
_NUMBERS = (
    "n", "max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens",
    "truncate_prompt_tokens",
)  # fmt: skip
_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats")


def coerce(fields: Json) -> None:
    """Give the fields that the router acts on the types that vLLM's pydantic models would.

    To vLLM, "true" and 1 are true, and "8" and 8.0 are 8. It refuses a value of the wrong kind
    itself, unless the router would replace that value.
    """
    _coerce_each(fields, _FLAGS, _FLAG)
    _coerce_each(fields, _NUMBERS, _NUMBER)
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


def _coerce_each(fields: Json, names: tuple[str, ...], kind: pydantic.TypeAdapter[Any]) -> None:
    for name in names:
        if fields.get(name) is not None:
            with contextlib.suppress(pydantic.ValidationError):
                fields[name] = kind.validate_python(fields[name])


def read_flag(value: object, name: str) -> bool:
    """Return the truth of the field `name`. Raises ApiError if vLLM would see none in it."""
    try:
        return _FLAG.validate_python(value)
    except pydantic.ValidationError:
        raise bad_request(f"{name} must be true or false.", name) from None


def confine(fields: Json, tenant: str | None) -> Prompt:
    """Make the fields reach only the KV and the media of their tenant and salt, or raise ApiError.

    Returns who may share the request's KV, as a prompt without tokens.
    """
    _refuse_transfer_params(fields)
    salt = fields.get("cache_salt")
    if salt is not None and not (isinstance(salt, str) and salt):
        raise bad_request("cache_salt must be a string that is not empty.", "cache_salt")
    lossy = fields.pop("allow_lossy_cache", False) is True
    sharing = Prompt([], salt, tenant, lossy)
    folded_salt = sharing.folded_salt()
    if folded_salt is not None:
        fields["cache_salt"] = folded_salt
    own_media_ids(fields, folded_salt)
    return sharing


def _refuse_transfer_params(fields: Json) -> None:
    """With these, a client could have a worker read KV or encoded media of the client's choice."""
    for holder in (fields, fields.get("vllm_xargs")):
        for name in ("kv_transfer_params", "ec_transfer_params"):
            if isinstance(holder, dict) and holder.get(name) is not None:
                message = f"Only the router may set {name}. Leave them out."
                raise bad_request(message, name, "unsupported_parameter")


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
    salt = confine(fields, tenant).folded_salt()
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
