"""The body of a request to the cache's controller, which may be a whole request to any API."""

import difflib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from kvfabric.control.records import Count
from kvfabric.router.api.schema import ENGINES_PROMPT_FIELDS, SERVING_FIELDS, Json, convert
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.http.callers import Caller
from kvfabric.router.text.rendering import Rendering

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class CacheRequest(msgspec.Struct, kw_only=True):
    """The fields of all `/cache/*` routes. Each action reads those that bear on it."""

    # Which prompt. At most one of prompt, messages, input, tokens and key is given.
    prompt: str | list[int | str | list[int]] | None = None
    messages: list[Json] | None = None
    input: str | list[Json] | None = None
    api: Literal["chat", "messages"] | None = None
    """Says whose `messages` they are, where the rest of the body does not show it."""
    tokens: list[Count] | None = None
    key: Annotated[str, Meta(pattern="^[0-9a-f]{8,64}$")] | None = None
    as_system: bool = False
    """If true, the prefix is how every chat begins that has `prompt` as its system message."""
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None

    # Which entries.
    tenant: Name | None = None
    worker: Name | None = None
    tier: Name | None = None
    model: str | None = None
    older_than: Annotated[float, Meta(ge=0)] | None = None
    all: bool = False

    # What to do with them.
    name: Name | None = None
    ttl: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    pin: bool = False
    codec: Literal["none", "lossless", "int8"] | None = None
    to_worker: Name | None = None
    to_tier: Name | None = None
    other: Json | None = None
    """For `explain`: the fields of a request to compare with."""
    request_id: str | None = None
    session_id: str | None = None
    """These two name the prompt of a past request, or of a session's latest.

    Beside a prompt they are vLLM's fields, and mean nothing.
    """

    @property
    def has_prompt(self) -> bool:
        """Whether the request itself has a prefix, in any of the five ways."""
        given = (self.prompt, self.messages, self.input, self.tokens, self.key)
        return any(each is not None for each in given)

    @property
    def has_id(self) -> bool:
        """Whether the request names its prefix by a past request or a session."""
        return not self.has_prompt and (self.request_id, self.session_id) != (None, None)


class ParsedRequest(CacheRequest, kw_only=True):
    """A checked request, with the whole body that its prompt's tokens depend on."""

    body: Json
    is_admins: bool
    headers: dict[str, str] = {}
    """The headers that an engine may see."""
    own_pins: list[str] = []
    """The names that a pin of its id gets by default."""

    @property
    def selected_salt(self) -> str | None:
        """The `salt` of its jobs. Only an admin reaches all salts, by naming none."""
        return self.cache_salt or (None if self.is_admins else "")


PROMPT_FIELDS = (*Rendering.__struct_fields__, *ENGINES_PROMPT_FIELDS)
"""These shape the prompt that a request has."""
_OWN_FIELDS = (*CacheRequest.__struct_fields__, *Rendering.__struct_fields__)
_UNNAMED_PROMPTS = {
    "prompt_embeds": "The controller names a prefix by its tokens, which embeddings are not.",
    "previous_response_id": "Only one decoder has that response. Give its id as request_id.",
}


def parse_cache_request(
    action: str, fields: Json, caller: Caller, headers: dict[str, str]
) -> ParsedRequest:
    """Check the fields, and confine the request to the caller's tenant unless they are an admin."""
    fields = {name: value for name, value in fields.items() if value is not None}
    _check_names(fields)
    request = convert(fields | {"body": fields, "is_admins": caller.is_admin}, ParsedRequest)
    request.headers, request.own_pins = headers, []
    _check_prompt(request)
    if action == "clear":
        is_selective = request.has_prompt or request.has_id or request.tenant or request.model
        if not (is_selective or request.older_than is not None or request.all):
            raise bad_request("To clear, give a prompt, tenant, model or older_than, or else all.")
    if not caller.is_admin:
        if request.tenant not in (None, caller.tenant):
            raise ApiError(403, "Another tenant's cache needs an admin key.", param="tenant")
        request.tenant = caller.tenant
    return request


def _check_names(fields: Json) -> None:
    """Refuse a field that we do not know, unless it may well be an engine's.

    Engines gain fields all the time. So a body that is plainly a request to an API may have any
    that does not look like a misspelling of ours.
    """
    has_prompt = not fields.keys().isdisjoint(("prompt", "messages", "input"))
    is_api_request = has_prompt and not fields.keys().isdisjoint(SERVING_FIELDS)
    for name in fields:
        if name in _OWN_FIELDS or name in SERVING_FIELDS or name in PROMPT_FIELDS:
            continue
        if name in _UNNAMED_PROMPTS:
            raise bad_request(_UNNAMED_PROMPTS[name], name, "unsupported_parameter")
        shown = name[:100]
        meant = difflib.get_close_matches(shown.lower(), _OWN_FIELDS, n=1, cutoff=0.66)
        if meant or not is_api_request:
            advice = f" Did you mean `{meant[0]}`?" if meant else ""
            raise bad_request(f"Invalid request: unknown field `{shown}`.{advice}", shown)


def _check_prompt(request: ParsedRequest) -> None:
    prompts = (request.prompt, request.messages, request.input, request.tokens, request.key)
    if sum(prompt is not None for prompt in prompts) > 1:
        raise bad_request("Give only one of prompt, messages, input, tokens and key.", "prompt")
    if request.as_system and not isinstance(request.prompt, str):
        raise bad_request("as_system needs a prompt that is text.", "as_system")
    if request.has_prompt:
        return
    # Otherwise a request that has lost its prompt would clear all of its model.
    for name in request.body:
        if name not in ("model", "session_id") and (
            name in SERVING_FIELDS or name in PROMPT_FIELDS
        ):
            raise bad_request(f"A request with `{name}` needs a prompt or messages.", "prompt")
    if request.request_id is not None and request.session_id is not None:
        raise bad_request("Give only one of request_id and session_id.", "session_id")
