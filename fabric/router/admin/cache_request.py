"""The body of a request to the cache's controller."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from kvfabric.control.messages import Count
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.http.access import Caller
from kvfabric.router.schema import Json

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class CacheRequest(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The fields of all `/cache/*` routes. Each action reads those that bear on it."""

    # Which prompt. At most one of prompt, messages, tokens and key is given.
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    tokens: list[Count] | None = None
    key: Annotated[str, Meta(pattern="^[0-9a-f]{8,64}$")] | None = None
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
    codec: Literal["none", "lossless", "int8"] | None = None
    to_worker: Name | None = None
    to_tier: Name | None = None
    other: Json | None = None
    """For `explain`: the fields of a request to compare with."""


def parse_cache_request(action: str, fields: Json, caller: Caller) -> CacheRequest:
    """Check the fields, and confine the request to the caller's tenant unless they are an admin."""
    try:
        request = msgspec.convert(fields, CacheRequest)
    except msgspec.ValidationError as error:
        raise bad_request(f"Invalid request: {str(error)[:300]}") from None
    prompts = (request.prompt, request.messages, request.tokens, request.key)
    if action == "clear":
        is_selective = any((*prompts, request.tenant, request.model))
        if not (is_selective or request.older_than is not None or request.all):
            raise bad_request("To clear, give a prompt, tenant, model or older_than, or else all.")
    if not caller.is_admin:
        if request.tenant not in (None, caller.tenant):
            raise ApiError(403, "Another tenant's cache needs an admin key.", param="tenant")
        request.tenant = caller.tenant
    if sum(prompt is not None for prompt in prompts) > 1:
        raise bad_request("Give only one of prompt, messages, tokens and key.", "prompt")
    return request
