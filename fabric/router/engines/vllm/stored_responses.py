"""Responses that vLLM has stored. Each lies in the API server of the decoder that made it.

A response's id names that decoder, and ends with a tag of its owner. So any router finds it, and
lets only its owner reach it, without keeping a table.
"""

import asyncio
import re
import secrets
from urllib.parse import quote

import xxhash

from kvfabric.control.routing import Prompt
from kvfabric.router.api.schema import RESPONSES_PATH, Json
from kvfabric.router.engines.vllm.fields import digest_with_salt
from kvfabric.router.errors import ApiError
from kvfabric.router.generation import Generation
from kvfabric.router.http.client import HttpClient, HttpError
from kvfabric.router.workers.members import Member

_TAG = re.compile(r"(.*)_kv[0-9a-f]{16}", re.DOTALL)
_ISSUED = re.compile(r"resp_[0-9a-f]{24}_([0-9a-f]{12})(_kv[0-9a-f]{16})?")
_SEARCH_S = 5.0


def own_response_ids(fields: Json, salt: str | None) -> None:
    """Let the ids that a request gives reach only responses of its owner.

    vLLM stores a response under the body's `request_id`, in place of any that had that id.
    """
    for name in ("request_id", "previous_response_id"):
        if isinstance(fields.get(name), str):
            fields[name] = _own_id(fields[name], salt)


def _own_id(given: str, salt: str | None) -> str:
    """Another caller's id gets a second tag, and then names nothing. No salt needs no tag."""

    def tagged(stem: str) -> str:
        return f"{stem}_kv{digest_with_salt(salt, stem)[:16]}"

    match = _TAG.fullmatch(given)
    is_own = given == tagged(match[1]) if match else salt is None
    return given if is_own else tagged(given)


def owned_id(given: str, tenant: str | None, salt: str | None) -> str:
    """Return the id by which a caller who sends no body reaches a response."""
    exact, lossy = (Prompt([], salt, tenant, each).folded_salt() for each in (False, True))
    return given if _own_id(given, lossy) == given else _own_id(given, exact)


def with_response_id(body: Json, generation: Generation, decoder: Member) -> Json:
    """Return the body for that decoder, with an id that names it, unless the client chose one."""
    if body.get("request_id") is not None:
        return body
    stem = f"resp_{secrets.token_hex(12)}_{_mark_of(decoder)}"
    return body | {"request_id": _own_id(stem, generation.prompt.folded_salt())}


def _mark_of(worker: Member) -> str:
    return xxhash.xxh3_64_hexdigest(worker.info.id.encode())[:12]


def url_of(worker: Member, response_id: str) -> str:
    """Return where the worker serves that response. Raises ApiError if no path can name it."""
    if "/" in response_id or not response_id.strip(".") or len(response_id) > 1024:
        raise _unknown(response_id)
    return f"{worker.info.url}{RESPONSES_PATH}/{quote(response_id, safe='')}"


async def find_holder(
    http: HttpClient, workers: list[Member], response_id: str, headers: dict[str, str]
) -> Member:
    """Return the worker that has the response, if any can have it. Raises ApiError."""
    issued = _ISSUED.fullmatch(response_id)
    if issued is not None:
        for worker in workers:
            if _mark_of(worker) == issued[1]:
                return worker
        raise _unknown(response_id, " The worker that had it has left.")

    async def has_it(worker: Member) -> bool:
        url = url_of(worker, response_id)
        with http.send("GET", url, headers=headers, timeout=_SEARCH_S) as response:
            try:
                return await response.wait_for_status() in (200, 401)  # It then says why.
            except HttpError:
                return False

    # An id that the client has chosen says nothing of its place.
    decoders = [each for each in workers if each.info.url and each.info.role != "prefill"]
    if len(decoders) == 1:
        return decoders[0]
    for worker, found in zip(decoders, await asyncio.gather(*map(has_it, decoders)), strict=True):
        if found:
            return worker
    raise _unknown(response_id)


def _unknown(response_id: str, why: str = "") -> ApiError:
    message = f"There is no stored response {response_id[:200]!r}.{why}"
    return ApiError(404, message, param="response_id")
