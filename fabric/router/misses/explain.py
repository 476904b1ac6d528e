"""Why a prompt missed the cache, and how two prompts differ."""

import json
import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvfabric.canonical import canonicalize, sort_json_keys
from kvfabric.kv.keys import shared_length
from kvfabric.router.api.schema import Json
from kvfabric.router.misses.history import Finding, Miss
from kvfabric.router.misses.ledger import PastRequest
from kvfabric.router.sessions.tokens import PagedTokens
from kvfabric.router.text.prompts import Prompts

SHOWN_TOKENS = 24
_GENERATION_PROMPT_TOKENS = 8
"""A template may write so many of a prompt's last tokens otherwise once it has been answered."""
_TIME = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./]\d\d?[./]\d{4}|\d:\d\d|\b1\d{9}"
    r"|\d\d? [A-Z][a-z]{2,8} 20\d\d|[A-Z][a-z]{2,8} \d\d?, 20\d\d"
)
_ADVICE = {
    "whitespace": "They differ in whitespace. --canonicalize evens that out.",
    "tool order": "They list the same tools in another order. --canonicalize sorts them.",
    "document order": "They list the same documents in another order. --canonicalize sorts them.",
    "JSON key order": "Their JSON has its keys in another order. --canonicalize sorts them.",
    "timestamp": "A date or time differs. Move it to the end of the prompt.",
    "chat template": "The chat template writes the same text differently, or only one uses it.",
    "truncation": "One has lost text near its start, as when a history is cut. Cut less often.",
    "cache_salt": "Their tokens are the same, but another cache_salt keeps them apart.",
    "content": "Their text differs.",
    "none": "One begins with the other, so they share a prefix.",
}
_MISSES = {
    Miss.NEW: "were new: the router has no record of a prompt that went on like this one",
    Miss.EVICTED: "had been cached, but were evicted, or lost with a worker or a tier",
    Miss.CLEARED: "had been cached, but were cleared",
    Miss.DECLINED: "were cached, but computing them was expected to be quicker than loading them",
    Miss.ANOTHER_SALT: "had been cached only under another cache_salt",
}


class _Excerpt(NamedTuple):
    """The text around the place where two prompts part."""

    before: str
    this: str
    other: str


def explain_request(request: PastRequest) -> Json:
    """Say what was cached when a past request arrived, and why no more was."""
    cached = sum(request.hits.values())
    finding = request.finding
    if finding is None:
        detail = "Nothing that could have been cached was missed."
    else:
        detail = _describe(finding, cached, request.tokens)
    return {
        "request_id": request.id,
        "tenant": request.tenant,
        "age_s": round(time.monotonic() - request.time, 1),
        "tokens": request.tokens,
        "cached_tokens": cached,
        "hits": request.hits,
        "miss": None if finding is None else finding.miss.value,
        "cause": "none" if finding is None else finding.miss.value,
        "detail": detail,
    }


def within_salt(explained: Json) -> Json:
    """Return an answer of `explain_request` without what it knows of other salts' prompts."""
    if explained["miss"] != Miss.ANOTHER_SALT:
        return explained
    detail = _describe(Finding(Miss.NEW), explained["cached_tokens"], explained["tokens"])
    return explained | {"miss": Miss.NEW.value, "cause": Miss.NEW.value, "detail": detail}


def _describe(finding: Finding, cached: int, tokens: int) -> str:
    until = min(finding.until or tokens, tokens)
    return f"The tokens from {cached} to {until} {_MISSES[finding.miss]}."


def explain_miss(prompts: Prompts, tokens: list[int], places: list[Json], finding: Finding) -> Json:
    """Say why no more of a prompt is cached now.

    `places` are the tiers' answers to an `explain` job, and `finding` is the history's.
    """
    cached = max(place["tokens"] for place in places)
    answer = {"tokens": len(tokens), "cached_tokens": cached}

    smallest_piece = min(place["piece_tokens"] for place in places)
    if cached and len(tokens) - cached < smallest_piece:
        return answer | {"cause": "none", "detail": "All of its whole blocks are cached now."}

    if finding.miss is not Miss.NEW:
        detail = _describe(finding, cached, len(tokens))
        return answer | {"cause": finding.miss.value, "detail": detail}

    nearest = max(places, key=lambda place: (place["shared_tokens"], bool(place["their_tokens"])))
    shared = nearest["shared_tokens"]
    if not nearest["their_tokens"] or shared >= len(tokens):
        lacking = "goes on like this one" if cached else "begins like this one"
        detail = f"No cached prefix of this tenant and salt {lacking}."
        return answer | {"cause": "new", "detail": detail}

    excerpt = _excerpt(prompts, tokens, shared, nearest["their_tokens"])
    cause = _guess_from_excerpt(excerpt)
    detail = f"It parts from the nearest cached prefix at token {shared}. {_ADVICE[cause]}"
    answer |= excerpt._asdict()
    return answer | {"first_difference": shared, "cause": cause, "detail": detail}


def explain_parting(
    prompts: Prompts, tokens: PagedTokens, earlier: PagedTokens, shown_unit: int | None
) -> Json:
    """Say where a turn has parted from the one before it, if it has.

    With a `shown_unit`, the answer depends only on the turn's own text, and on how many whole
    units the two share. More would give the earlier prompt away, one token after another.
    """
    shared = tokens.shared_with(earlier)
    known = shared if shown_unit is None else shared - shared % shown_unit + shown_unit - 1
    if min(len(tokens), len(earlier)) - known <= _GENERATION_PROMPT_TOKENS:
        detail = "It began as the turn before did."
        return {"first_difference": None, "difference": "none", "detail": detail}
    if shown_unit is None:
        excerpt = _excerpt(prompts, tokens, shared, earlier[shared : shared + SHOWN_TOKENS])
        cause, shown, where = _guess_from_excerpt(excerpt), excerpt._asdict(), "at token"
    else:
        shared -= shared % shown_unit
        around = tokens[max(shared - SHOWN_TOKENS, 0) : shared + shown_unit + SHOWN_TOKENS]
        cause = "timestamp" if _TIME.search(prompts.text_of(around)) else "content"
        shown, where = {}, "in the block from token"
    return shown | {
        "first_difference": shared,
        "difference": cause,
        "detail": f"It parted from the turn before {where} {shared}. {_ADVICE[cause]}",
    }


def explain_difference(
    prompts: Prompts, request: Json, tokens: list[int], other_request: Json, other_tokens: list[int]
) -> Json:
    """Say where the prompts of two requests part, and what probably makes them differ."""
    shared = shared_length(tokens, other_tokens)
    answer: Json = {"tokens": len(tokens)}
    if shared == min(len(tokens), len(other_tokens)):
        has_same_salt = request.get("cache_salt") == other_request.get("cache_salt")
        cause = "none" if has_same_salt else "cache_salt"
        return answer | {"first_difference": None, "cause": cause, "detail": _ADVICE[cause]}

    excerpt = _excerpt(prompts, tokens, shared, other_tokens[shared:])
    has_same_content = _content_of(request) == _content_of(other_request)
    cause = (
        _guess_from_fields(request, other_request)
        or _guess_from_texts(prompts.text_of(tokens), prompts.text_of(other_tokens), excerpt)
        or ("chat template" if has_same_content else "content")
    )
    detail = f"They part at token {shared}. {_ADVICE[cause]}"
    answer |= {"first_difference": shared, **excerpt._asdict()}
    return answer | {"cause": cause, "detail": detail}


def _excerpt(
    prompts: Prompts, tokens: Sequence[int], shared: int, other_rest: Sequence[int]
) -> _Excerpt:
    return _Excerpt(
        before=prompts.text_of(tokens[max(shared - SHOWN_TOKENS, 0) : shared]),
        this=prompts.text_of(tokens[shared : shared + SHOWN_TOKENS]),
        other=prompts.text_of(other_rest[:SHOWN_TOKENS]),
    )


def _guess_from_excerpt(excerpt: _Excerpt) -> str:
    """Guess the cause from the few tokens that a worker tells of the nearest cached prefix."""
    ours = _without_whitespace(excerpt.this)
    theirs = _without_whitespace(excerpt.other)
    compared = min(len(ours), len(theirs), 8)
    if ours[:compared] == theirs[:compared]:
        return "whitespace"
    return "timestamp" if _parts_in_a_timestamp(excerpt) else "content"


def _guess_from_fields(request: Json, other: Json) -> str | None:
    tools = request.get("tools")
    other_tools = other.get("tools")
    if json.dumps(tools, sort_keys=True) == json.dumps(other_tools, sort_keys=True):
        if json.dumps(tools) != json.dumps(other_tools):
            return "JSON key order"
    elif canonicalize(request).get("tools") == canonicalize(other).get("tools"):
        return "tool order"
    if bool(request.get("messages")) != bool(other.get("messages")):
        return "chat template"
    return None


def _guess_from_texts(ours: str, theirs: str, excerpt: _Excerpt) -> str | None:
    shared = shared_length(ours, theirs)
    # A guess is right if mending it makes the two agree for a good deal longer.
    good_deal_longer = len(_without_whitespace(ours[:shared])) + 24
    mends: dict[str, Callable[[str], str]] = {
        "whitespace": lambda text: text,  # every comparison leaves it out
        "JSON key order": sort_json_keys,
        "document order": lambda text: canonicalize({"prompt": text})["prompt"],
    }
    for cause, mend in mends.items():
        first = _without_whitespace(mend(ours))
        second = _without_whitespace(mend(theirs))
        if shared_length(first, second) >= min(good_deal_longer, len(first), len(second)):
            return cause
    if _parts_in_a_timestamp(excerpt):
        return "timestamp"
    for shortened, whole in ((ours, theirs), (theirs, ours)):
        continuation = shortened[shared : shared + 80]
        if len(continuation) >= 20 and continuation in whole[shared + 1 :]:
            return "truncation"
    return None


def _parts_in_a_timestamp(excerpt: _Excerpt) -> bool:
    position = len(excerpt.before)
    timestamps = _TIME.finditer(excerpt.before + excerpt.this)
    return any(match.start() - 2 <= position <= match.end() + 8 for match in timestamps)


def _content_of(request: Json) -> str:
    messages = request.get("messages") or [{"content": request.get("prompt")}]
    texts = [each.get("content") for each in messages if isinstance(each, dict)]
    texts += filter(None, map(request.get, ("system", "instructions", "input")))
    return "\n".join(map(str, texts))


def _without_whitespace(text: str) -> str:
    return "".join(text.split())
