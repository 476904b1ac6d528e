"""What one router remembers of the requests that it has placed, whatever their model."""

import time
from collections import deque
from typing import NamedTuple

from kvfabric.router.api.schema import Json
from kvfabric.router.misses.history import History
from kvfabric.router.misses.past_requests import PastRequests
from kvfabric.scheduler.estimate import Estimate
from kvfabric.scheduler.scheduler import Decision

SHOWN_DECISIONS = 200


class _PastDecision(NamedTuple):
    """A decision without what it knew of every worker's cache."""

    time: float
    job: str
    prompt_tokens: int
    prefiller: str | None
    decoder: str
    peer: str | None
    estimate: Estimate


class Ledger:
    """Holds the history of prefixes, the latest requests, and the latest placements."""

    def __init__(self) -> None:
        self.history = History()
        self.past_requests = PastRequests()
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
