"""Reading a request's fields as vLLM will, and confining the request to its tenant.

vLLM never gets the client's own bytes. It gets these fields, encoded anew, so that no spelling can
mean one thing to the router and another to the engine.
"""

import contextlib
from typing import Any

import pydantic

from kvfabric.control.messages import Prompt
from kvfabric.router.clients.vllm.names import own_media_ids
from kvfabric.router.errors import bad_request
from kvfabric.router.schema import Json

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
