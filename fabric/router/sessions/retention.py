"""Which session a request belongs to, and how long its client wants the KV kept.

Each API has its own words for that. They are only wishes, so one that makes no sense is taken to
ask for the default, and is never a reason to refuse a request.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from kvfabric.control.routing import Retention
from kvfabric.router.api.schema import RETENTION_FIELDS, Json

DEFAULT_S = 300.0
"""This is the default of Anthropic's API and of vLLM's hints, and the least of OpenAI's."""
LONGEST_S = 86_400.0
LONGEST_HINTED_S = 3600.0
"""vLLM's own tier grants a `cpu.retain` no more."""
LONGEST_SESSION_ID = 256
_FIELDS = RETENTION_FIELDS | {"vllm_xargs"}
_DURATION = re.compile(r"([0-9]{1,6})([smh])")
_SECONDS = {"s": 1, "m": 60, "h": 3600}


class _HintPayload(msgspec.Struct):
    lease_id: str | None = None
    ttl_s: float | None = None


class _Hint(msgspec.Struct):
    action_type: str
    payload: dict[str, Any] = {}


class _HintEnvelope(msgspec.Struct):
    """The `kv_hints` that vLLM, SGLang and Dynamo share. vLLM's HTTP routes do not read it."""

    actions: list[_Hint]


def retention_of(
    fields: Json, headers: Mapping[str, str], markers: Sequence[object] = ()
) -> Retention | None:
    """Return what a request wishes, if anything. `markers` are its parts' `cache_control`."""
    if not markers and "x-session-id" not in headers and _FIELDS.isdisjoint(fields):
        return None
    session = session_of(fields, headers)
    wishes = [*markers, fields.get("cache_control"), fields.get("prompt_cache_options")]
    durations = [_ttl_of(each) for each in wishes if each is not None]
    if fields.get("prompt_cache_retention") is not None:
        durations.append(_seconds_in(fields["prompt_cache_retention"]))
    hinted = _hinted(fields["kv_hints"], session) if fields.get("kv_hints") else None
    if hinted is not None:
        return hinted
    if session is None and not durations:
        return None
    return Retention(max(durations, default=DEFAULT_S), session)


def session_of(fields: Json, headers: Mapping[str, str]) -> str | None:
    """Return the session's id. The first three places are vLLM's, and in its order."""
    xargs = fields.get("vllm_xargs")
    for given in (
        fields.get("session_id"),
        headers.get("x-session-id"),
        xargs.get("session_id") if isinstance(xargs, dict) else None,
        fields.get("prompt_cache_key"),
    ):
        if given and isinstance(given, str):
            return given[:LONGEST_SESSION_ID]
    return None


def _ttl_of(wish: object) -> float:
    return _seconds_in(wish.get("ttl") if isinstance(wish, dict) else None)


def _seconds_in(duration: object) -> float:
    match = _DURATION.fullmatch(duration) if isinstance(duration, str) else None
    if match is None or not int(match[1]):
        return DEFAULT_S
    return min(int(match[1]) * _SECONDS[match[2]], LONGEST_S)


def _hinted(envelope: object, session: str | None) -> Retention | None:
    """Return what the last of vLLM's hints asks for. Its lease stands for the session."""
    try:
        hints = msgspec.convert(envelope, _HintEnvelope).actions
    except msgspec.ValidationError:
        return None
    for hint in reversed(hints):
        with contextlib.suppress(msgspec.ValidationError):
            payload = msgspec.convert(hint.payload, _HintPayload)
            lease = (payload.lease_id or session or "")[:LONGEST_SESSION_ID] or None
            if hint.action_type in ("cpu.release", "cpu.invalidate"):
                return Retention(0, lease)
            if hint.action_type == "cpu.retain":
                seconds = payload.ttl_s if payload.ttl_s and payload.ttl_s > 0 else DEFAULT_S
                return Retention(min(seconds, LONGEST_HINTED_S), lease)
    return None
