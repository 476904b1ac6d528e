"""What one router remembers of the requests that it has placed, whatever their model."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from kvfabric.router.api.schema import Json
from kvfabric.router.misses.history import Finding, History, Trail
from kvfabric.scheduler.estimate import Estimate
from kvfabric.scheduler.scheduler import Decision

SHOWN_DECISIONS = 200
REQUESTS = 10_000
_LONGEST_ID = 256
_SHORTEST_ID = 8


class _PastDecision(NamedTuple):
    """A decision without what it knew of every worker's cache."""

    time: float
    job: str
    prompt_tokens: int
    prefiller: str | None
    decoder: str
    peer: str | None
    estimate: Estimate


@dataclass(slots=True)
class PastRequest:
    """What the cache did for one request. It holds none of the prompt."""

    id: str
    tenant: str | None
    salt_hash: int
    fingerprint: tuple[int, int] | None
    """Requests have the same one if their prompts have the same length and whole blocks."""
    tokens: int = 0
    hits: dict[str, int] = field(default_factory=dict)
    finding: Finding | None = None
    aliases: tuple[str, ...] = ()
    time: float = field(default_factory=time.monotonic)

    def add_alias(self, name: object) -> None:
        """Let the request be found by another id, which its client or its engine gave it."""
        if isinstance(name, str) and len(name) <= _LONGEST_ID:
            self.aliases += (name,)


def fingerprint_of(trail: Trail) -> tuple[int, int] | None:
    """Return the fingerprint of a prompt, or None if it has no whole block."""
    if not len(trail.hints):
        return None
    return len(trail.prompt.tokens), trail.hints[-1] ^ trail.variant


class Ledger:
    """Holds the history of prefixes, the latest requests, and the latest placements."""

    def __init__(self) -> None:
        self.history = History()
        self.requests: deque[PastRequest] = deque(maxlen=REQUESTS)
        self._placed: deque[_PastDecision] = deque(maxlen=SHOWN_DECISIONS)

    def note_decision(self, decision: Decision) -> None:
        """Remember a placement that has just been made."""
        placed = _PastDecision(
            time.time(),
            decision.job,
            decision.request.prompt_tokens,
            decision.prefiller.id if decision.prefiller else None,
            decision.decoder.id,
            decision.peer.id if decision.peer else None,
            decision.estimate,
        )
        self._placed.append(placed)

    def decisions(self) -> list[Json]:
        """Return the latest placements as `/decisions` shows them."""
        return list(map(_describe, self._placed))

    def request_named(
        self, request_id: str, tenant: str | None, salt: str | None
    ) -> PastRequest | None:
        """Find the latest request with this id, tenant and salt. None stands for any.

        The id may be only its end, as in the dashboard, and have the attempt, as in a decision.
        """
        end = request_id.partition("/")[0]
        by_end = None
        for request in reversed(self.requests):
            if tenant in (None, request.tenant) and (
                salt is None or hash(salt) == request.salt_hash
            ):
                if request_id == request.id or request_id in request.aliases:
                    return request
                if by_end is None and len(end) >= _SHORTEST_ID and request.id.endswith(end):
                    by_end = request
        return by_end

    def latest_request_with(self, trail: Trail) -> PastRequest | None:
        """Find the latest request with this prompt, salt and tenant."""
        fingerprint = fingerprint_of(trail)
        if fingerprint is None:
            return None
        alike = (each for each in reversed(self.requests) if each.fingerprint == fingerprint)
        return next(alike, None)


def _describe(placed: _PastDecision) -> Json:
    terms = placed.estimate._asdict()
    cached_tokens = terms.pop("cached_tokens")
    return {
        "request": placed.job,
        "time": placed.time,
        "prompt_tokens": placed.prompt_tokens,
        "cached_tokens": cached_tokens,
        "prefill": placed.prefiller,
        "decode": placed.decoder,
        "fetch_from": placed.peer,
        "ttft_s": placed.estimate.ttft,
        "terms_s": terms,
    }
