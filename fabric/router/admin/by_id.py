"""The controller's actions on a session or a past request, whose prompt some router remembers."""

from array import array
from collections.abc import Callable

from msgspec.structs import replace

from kvfabric.control.routing import Prompt
from kvfabric.router.admin.cache_request import ParsedRequest
from kvfabric.router.admin.controller import Controller
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import MEDIA_REFUSAL, ApiError, bad_request
from kvfabric.router.misses.explain import explain_parting, within_salt
from kvfabric.router.misses.ledger import REQUESTS, SESSIONS
from kvfabric.router.misses.shared_history import PastTurn, SharedHistory
from kvfabric.router.sessions.retention import LONGEST_SESSION_ID
from kvfabric.router.sessions.tokens import PagedTokens

_LONGEST_NAME = 256


async def act_by_id(
    action: str,
    request: ParsedRequest,
    history: SharedHistory,
    controller_of: Callable[[str], Controller],
) -> Json:
    """Run the action on what the id names. Another tenant's or salt's id names nothing."""
    past = await _find(request, history)
    controller = controller_of(past.model)
    if action == "explain":
        return await _explain(past, request, history, controller)
    # Under a session's name, the pin of a later turn replaces that of an earlier one.
    names = [f"request {past.request_id}"]
    if past.session is not None:
        names.insert(0 if request.session_id else 1, f"session {past.session}"[:_LONGEST_NAME])
    if action == "pin" or request.pin:
        request.name = request.name or names[0]
    request.own_pins, request.session_id = names, past.session
    is_letting_go = action in ("unpin", "release")
    request.tenant = past.owner[0]
    if is_letting_go and past.tokens is None:
        prompt = None  # Its session's id and its pins' names are enough.
    else:
        prompt = _prompt_of(past, needs_keys=not is_letting_go)
    answer = await controller.handle_past(action, request, prompt)
    return answer | {"request_id": past.request_id, "session_id": past.session}


async def _find(request: ParsedRequest, history: SharedHistory) -> PastTurn:
    owner = request.tenant, request.selected_salt
    if request.session_id is None:
        kind, name, kept = "request", str(request.request_id)[:256], REQUESTS
        found = await history.turns(*owner, request_id=name)
    else:
        kind, name, kept = "session", request.session_id[:LONGEST_SESSION_ID], SESSIONS
        found = await history.turns(*owner, session=name, model=request.model)
        if len({each.owner for each in found}) > 1:
            message = "Several tenants or salts have that session. Give its tenant and cache_salt."
            raise bad_request(message, "tenant")
    if found:
        return found[0]
    message = (
        f"The router has no record of a {kind} {name!r}. "
        f"Each router remembers the last {kept:,} that it has served since it started."
    )
    if not request.is_admins:
        message += f" If the {kind} had a cache_salt, give that too."
    raise ApiError(404, message, param=f"{kind}_id")


def _prompt_of(past: PastTurn, *, needs_keys: bool) -> Prompt:
    if past.has_media and needs_keys:
        raise bad_request(MEDIA_REFUSAL, "request_id", "unsupported_parameter")
    if past.sharing is None or past.tokens is None:
        message = "The router has forgotten that prompt. Send it again, or raise --max-memory."
        raise ApiError(410, message, param="request_id")
    return replace(past.sharing, tokens=array("I", past.tokens).tolist())


async def _explain(
    past: PastTurn, request: ParsedRequest, history: SharedHistory, controller: Controller
) -> Json:
    answer = past.explained if request.is_admins else within_salt(past.explained)
    answer |= {"session_id": past.session, "previous_request_id": None}
    earlier = await _turn_before(past, history)
    if earlier is None:
        return answer
    answer["previous_request_id"] = earlier.request_id
    if past.tokens is None or earlier.tokens is None:
        return answer
    ours, theirs = PagedTokens.of(past.tokens), PagedTokens.of(earlier.tokens)
    shown_unit = None if request.is_admins else controller.block_tokens()
    parting = explain_parting(controller.prompts, ours, theirs, shown_unit)
    return answer | parting | {"detail": f"{answer['detail']} {parting['detail']}"}


async def _turn_before(past: PastTurn, history: SharedHistory) -> PastTurn | None:
    """A session's subagents take turns, so the request that it was recognised by comes first."""
    if past.sharing is None:
        return None
    owner = past.sharing.tenant, past.sharing.salt or ""
    found = []
    if past.earlier_id is not None:
        found = await history.turns(*owner, request_id=past.earlier_id)
    if not found and past.session is not None:
        found = await history.turns(
            *owner,
            session=past.session,
            model=past.model,
            older_than=past.age_s,
            other_than=past.request_id,
        )
        if not found and past.previous_in_session is not None:
            found = await history.turns(*owner, request_id=past.previous_in_session)
    return next((each for each in found if each.owner == past.owner), None)
