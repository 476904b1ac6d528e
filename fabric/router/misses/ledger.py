"""What one router remembers of the requests that it has placed, whatever their model."""

import time
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain

import xxhash

from kvfabric.router.api.schema import Json
from kvfabric.router.budget import MemoryBudget
from kvfabric.router.misses.history import Finding, History, Trail
from kvfabric.router.sessions.turns import Turn, Turns
from kvfabric.scheduler.estimate import Estimate
from kvfabric.scheduler.scheduler import Decision

SHOWN_DECISIONS = 200
REQUESTS = 10_000
SESSIONS = 50_000
_LONGEST_ID = 256
_SHORTEST_ID = 8


@dataclass(slots=True)
class _PastDecision:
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
    model: str
    session: str | None = None
    earlier_id: str | None = None
    """The request that it was recognised to go on from."""
    blocks: tuple[int, int] | None = None
    """Requests have the same here if their prompts have the same length and whole blocks."""
    tokens: int = 0
    hits: dict[str, int] = field(default_factory=dict)
    finding: Finding | None = None
    aliases: tuple[str, ...] = ()
    time: float = field(default_factory=time.monotonic)

    def is_of(self, tenant: str | None, salt: str | None) -> bool:
        """Tell whether it has that tenant and salt. None stands for any."""
        return tenant in (None, self.tenant) and (
            salt is None or hash_of_salt(salt) == self.salt_hash
        )

    def add_alias(self, name: object) -> None:
        """Let the request be found by another id, which its client or its engine gave it."""
        if isinstance(name, str) and len(name) <= _LONGEST_ID:
            self.aliases += (name,)


def hash_of_salt(salt: str | None) -> int:
    """Return a number for a salt, which may be very long. It is the same in every router."""
    return xxhash.xxh3_64_intdigest(salt.encode()) if salt else 0


def last_block_of(trail: Trail) -> tuple[int, int] | None:
    """Return the `blocks` of a request with that prompt, or None if it has no whole block."""
    if not len(trail.hints):
        return None
    return len(trail.tokens), trail.hints[-1] ^ trail.variant


class Ledger:
    """Holds the history of prefixes, and the latest requests, sessions and placements."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.history = History()
        self.turns = Turns(budget)
        self.requests: deque[PastRequest] = deque(maxlen=REQUESTS)
        self._sessions: OrderedDict[Hashable, tuple[PastRequest, ...]] = OrderedDict()
        """The last two requests of each session. They outlast a pause in which many others come."""
        self._placed: OrderedDict[str, _PastDecision] = OrderedDict()

    def enter(self, request: PastRequest, turn: Turn | None) -> None:
        """Remember a request that has got its KV, and its prompt if that is known."""
        self.requests.append(request)
        if request.session is not None:
            name = request.session, request.tenant, request.salt_hash
            self._sessions[name] = (*self._sessions.pop(name, ())[-1:], request)
            if len(self._sessions) > SESSIONS:
                self._sessions.popitem(last=False)
        if turn is not None:
            self.turns.remember(turn, request.earlier_id, has_session=request.session is not None)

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
        self._placed[decision.job] = placed
        if len(self._placed) > SHOWN_DECISIONS:
            self._placed.popitem(last=False)

    def note_length(self, decision: Decision, prompt_tokens: int) -> None:
        """Show a placed prompt's true length, where there was only an estimate."""
        if decision.job in self._placed:
            self._placed[decision.job].prompt_tokens = prompt_tokens

    def decisions(self) -> list[Json]:
        """Return the latest placements as `/decisions` shows them."""
        return list(map(_describe, self._placed.values()))

    def request_named(
        self, request_id: str, tenant: str | None, salt: str | None
    ) -> PastRequest | None:
        """Find the latest request with this id, tenant and salt. None stands for any.

        The id may be only its end, as in the dashboard, and have the attempt, as in a decision.
        """
        end = request_id.partition("/")[0]
        by_end = None
        for request in chain(reversed(self.requests), *self._sessions.values()):
            if request.is_of(tenant, salt):
                if request_id == request.id or request_id in request.aliases:
                    return request
                if by_end is None and len(end) >= _SHORTEST_ID and request.id.endswith(end):
                    by_end = request
        return by_end

    def response_named(self, response_id: str) -> PastRequest | None:
        """Find the latest request whose answer had this id, which is itself its owner's alone."""
        return next((each for each in reversed(self.requests) if response_id in each.aliases), None)

    def requests_in(self, session: str, tenant: str | None, salt: str | None) -> list[PastRequest]:
        """Return what is left of a session's requests, in no order."""
        lasting = (each for pair in self._sessions.values() for each in pair)
        known = {each.id: each for each in chain(self.requests, lasting) if each.session == session}
        return [request for request in known.values() if request.is_of(tenant, salt)]

    def latest_request_with(self, trail: Trail) -> PastRequest | None:
        """Find the latest request with this prompt, salt and tenant."""
        blocks = last_block_of(trail)
        if blocks is None:
            return None
        return next((each for each in reversed(self.requests) if each.blocks == blocks), None)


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
