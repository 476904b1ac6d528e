"""Choosing between the revisions of a model, while new weights roll in beside the old."""

import random
from collections.abc import Collection
from typing import NamedTuple

from kvfabric.router.cluster import Revision
from kvfabric.router.generation import Generation
from kvfabric.router.prefixes import Prefixes

_BUSIER = 2
"""A request follows its prefix to decoders that are at most this many times as busy."""
_WITHOUT_PREFILLER = 4
"""Decoders that must compute their own prompts count as this many times as busy."""


class _Option(NamedTuple):
    revision: Revision
    load: float
    """This is the number of requests that each of its decoders would have on average."""
    cached_tokens: int
    decoders: int


def choose_revision(
    revisions: Collection[Revision], generation: Generation, prefixes: Prefixes, avoid: set[str]
) -> Revision | None:
    """Return the revision for a request's next attempt, or None if none has a decoder for it.

    The revisions share the requests by their numbers of decoders, but a conversation stays where
    most of it is cached. Decoders whose prefill workers have not joined yet only help out.
    """
    options = [_option(each, generation, prefixes, avoid) for each in revisions]
    options = [each for each in options if each.decoders]
    if not options:
        return None
    least_load = min(each.load for each in options)
    options = [each for each in options if each.load <= _BUSIER * least_load]
    most_cached = max(each.cached_tokens for each in options)
    tolerated_loss = len(generation.prompt.tokens) / 2
    options = [each for each in options if most_cached - each.cached_tokens <= tolerated_loss]
    return random.choices(options, [each.decoders for each in options])[0].revision


def _option(
    revision: Revision, generation: Generation, prefixes: Prefixes, avoid: set[str]
) -> _Option:
    prompt_tokens = len(generation.prompt.tokens)
    workers = [each for each in revision.scheduler.workers.values() if each.id not in avoid]
    needed = prompt_tokens + generation.max_tokens
    decoders = [each for each in workers if each.role != "prefill" and each.context >= needed]
    load = 1 + sum(each.decoding for each in decoders) / max(len(decoders), 1)
    held = revision.scheduler.survey(prompt_tokens, generation.max_tokens, prefixes.hints(revision))
    cached_tokens = max([*held.pooled.values(), held.peer.tokens if held.peer else 0])
    if all(each.role == "decode" for each in workers):
        load *= _WITHOUT_PREFILLER
    return _Option(revision, load, cached_tokens, len(decoders))
