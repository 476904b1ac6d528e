"""Why a prompt missed the cache, and how two prompts differ."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from kvfabric.canonical import canonicalize, sort_json_keys
from kvfabric.kv.keys import shared_length
from kvfabric.router.prompts import Prompts

SHOWN_TOKENS = 24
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

Json = dict[str, Any]


def why_missed(prompts: Prompts, tokens: list[int], places: list[Json]) -> Json:
    cached = max(place["tokens"] for place in places)
    nearest = max(places, key=lambda place: (place["shared_tokens"], bool(place["their_tokens"])))
    at, answer = nearest["shared_tokens"], {"tokens": len(tokens), "cached_tokens": cached}
    evicted = [place for place in places if place["evicted"] and place["tokens"] == cached]
    if len(tokens) - cached < min(place["piece_tokens"] for place in places) and cached:
        return answer | {"cause": "none", "detail": "All of its whole blocks are cached."}
    if evicted:
        where = ", ".join(f"the {p['tier']} of {p['worker'] or 'the cluster'}" for p in evicted)
        return answer | {"cause": "evicted", "detail": f"The rest was evicted from {where}."}
    if not nearest["their_tokens"] or at >= len(tokens):
        known = "goes on from there" if cached else "has this tenant and salt"
        return answer | {"cause": "new", "detail": f"No cached prefix {known}."}
    before = tokens[max(at - SHOWN_TOKENS, 0) : at]
    parting = _parting(
        prompts, [*before, *tokens[at:]], [*before, *nearest["their_tokens"]], len(before)
    )
    ours, theirs = parting["this"], parting["other"]
    short = min(len("".join(ours.split())), len("".join(theirs.split())), 8)
    cause = (
        "whitespace" if "".join(ours.split())[:short] == "".join(theirs.split())[:short] else None
    )
    cause = cause or ("timestamp" if _is_in_time(parting) else "content")
    detail = f"It parts from the nearest cached prefix at token {at}. {_ADVICE[cause]}"
    return answer | parting | {"first_difference": at, "cause": cause, "detail": detail}


async def difference(prompts: Prompts, one: Json, ours: list[int], other: Json) -> Json:
    theirs = await prompts.tokens_of(other)
    at = shared_length(ours, theirs)
    if at == min(len(ours), len(theirs)):
        cause = "none" if one.get("cache_salt") == other.get("cache_salt") else "cache_salt"
        return {
            "tokens": len(ours),
            "first_difference": None,
            "cause": cause,
            "detail": _ADVICE[cause],
        }
    parting = _parting(prompts, ours, theirs, at)
    cause = _cause(one, other, prompts.text_of(ours), prompts.text_of(theirs), parting)
    detail = f"They part at token {at}. {_ADVICE[cause]}"
    return {
        "tokens": len(ours),
        "first_difference": at,
        **parting,
        "cause": cause,
        "detail": detail,
    }


def _parting(prompts: Prompts, ours: Sequence[int], theirs: Sequence[int], at: int) -> Json:
    return {
        "before": prompts.text_of(ours[max(at - SHOWN_TOKENS, 0) : at]),
        "this": prompts.text_of(ours[at : at + SHOWN_TOKENS]),
        "other": prompts.text_of(theirs[at : at + SHOWN_TOKENS]),
    }


def _is_in_time(parting: Json) -> bool:
    at = len(parting["before"])
    return any(
        m.start() - 2 <= at <= m.end() + 8
        for m in _TIME.finditer(parting["before"] + parting["this"])
    )


def _texts(fields: Json) -> str:
    messages = fields.get("messages") or [{"content": fields.get("prompt")}]
    return "\n".join(str(each.get("content")) for each in messages if isinstance(each, dict))


def _cause(one: Json, other: Json, ours: str, theirs: str, parting: Json) -> str:
    tools = [json.dumps(each.get("tools"), sort_keys=True) for each in (one, other)]
    plain = [canonicalize(each) for each in (one, other)]
    if tools[0] != tools[1] and plain[0].get("tools") == plain[1].get("tools"):
        return "tool order"
    if tools[0] == tools[1] and json.dumps(one.get("tools")) != json.dumps(other.get("tools")):
        return "JSON key order"
    if bool(one.get("messages")) != bool(other.get("messages")):
        return "chat template"
    # A guess is right if mending it makes the two agree for a good deal longer.
    mends: dict[str, Callable[[str], str]] = {
        "whitespace": lambda text: text,
        "JSON key order": sort_json_keys,
        "document order": lambda text: canonicalize({"prompt": text})["prompt"],
    }
    at = len("".join(ours[: shared_length(ours, theirs)].split()))
    for cause, mend in mends.items():
        first, second = ("".join(mend(text).split()) for text in (ours, theirs))
        if shared_length(first, second) >= min(at + 24, len(first), len(second)):
            return cause
    if _is_in_time(parting):
        return "timestamp"
    start = shared_length(ours, theirs)
    for short, long in ((ours, theirs), (theirs, ours)):
        if len(rest := short[start : start + 80]) >= 20 and rest in long[start + 1 :]:
            return "truncation"
    return "chat template" if _texts(one) == _texts(other) else "content"
