"""What one router remembers of the requests that it has placed, whatever their model."""

import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import xxhash

from kvfabric.router.api.schema import Json
from kvfabric.router.budget import MemoryBudget
from kvfabric.router.misses.history import Finding, History, Trail
from kvfabric.router.sessions.turns import Turn, Turns
from kvfabric.scheduler.estimate import Estimate
from kvfabric.scheduler.scheduler import Decision

SHOWN_DECISIONS = 200
REQUESTS = 10_000
SESSIONS = 20_000
_LONGEST_ID = 256
_SHORTEST_ID = 8
_time_of = attrgetter("time")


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
    previous_in_session: str | None = None
    blocks: tuple[int, int] | None = None
    """Requests have the same here if their prompts have the same length and whole blocks."""
    tokens: int = 0
    hits: dict[str, int] = field(default_factory=dict)
    finding: Finding | None = None
    aliases: tuple[str, ...] = ()
    time: float = field(default_factory=time.monotonic)

    @property
    def owner(self) -> tuple[str | None, int]:
        """Its tenant, and the hash of its salt."""
        return self.tenant, self.salt_hash

    def names(self) -> tuple[str, ...]:
        """Return all that it can be looked up by."""
        return self.id, self.id[-_SHORTEST_ID:], *self.aliases


def hash_of_salt(salt: str | None) -> int:
    """Return a number for a salt, which may be very long. It is the same in every router."""
    return xxhash.xxh3_64_intdigest(salt.encode()) if salt else 0


def last_block_of(trail: Trail) -> tuple[int, int] | None:
    """Return the `blocks` of a request with that prompt, or None if it has no whole block."""
    if not len(trail.hints):
        return None
    return len(trail.tokens), trail.hints[-1] ^ trail.variant


class _SessionKey(NamedTuple):
    session: str
    owner: tuple[str | None, int]
    model: str


class Ledger:
    """Holds the history of prefixes, and the latest requests, sessions and placements."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.history = History()
        self.turns = Turns(budget)
        self.requests: deque[PastRequest] = deque()
        self._by_name: dict[str, dict[Hashable, PastRequest]] = {}
        """For each name, this has each owner's latest request."""
        self._sessions: OrderedDict[_SessionKey, tuple[PastRequest, ...]] = OrderedDict()
        """The last two requests of each session. They outlast a pause in which many others come."""
        self._by_session: dict[str, set[_SessionKey]] = {}
        self._placed: OrderedDict[str, _PastDecision] = OrderedDict()

    def enter(self, request: PastRequest, turn: Turn | None) -> None:
        """Remember a request that has got its KV, and its prompt if that is known."""
        self.requests.append(request)
        for name in request.names():
            self._by_name.setdefault(name, {})[request.owner] = request
        if len(self.requests) > REQUESTS:
            self._forget_names(self.requests.popleft())
        if request.session is not None:
            self._enter_in_session(
                _SessionKey(request.session, request.owner, request.model), request
            )
        if turn is not None:
            self.turns.remember(turn, request.earlier_id, has_session=request.session is not None)

    def add_alias(self, request: PastRequest, name: object) -> None:
        """Let a request be found by another id, which its client or its engine gave it."""
        if isinstance(name, str) and len(name) <= _LONGEST_ID:
            request.aliases += (name,)
            if request.id in self._by_name:
                self._by_name.setdefault(name, {})[request.owner] = request

    def _forget_names(self, request: PastRequest) -> None:
        for name in request.names():
            by_owner = self._by_name.get(name, {})
            if by_owner.get(request.owner) is request:
                del by_owner[request.owner]
                if not by_owner:
                    del self._by_name[name]

    def _enter_in_session(self, key: _SessionKey, request: PastRequest) -> None:
        last = self._sessions.pop(key, ())[-1:]
        request.previous_in_session = last[0].id if last else None
        self._sessions[key] = (*last, request)
        self._by_session.setdefault(key.session, set()).add(key)
        if len(self._sessions) > SESSIONS:
            oldest, _ = self._sessions.popitem(last=False)
            self._by_session[oldest.session].remove(oldest)
            if not self._by_session[oldest.session]:
                del self._by_session[oldest.session]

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
        found = _selected(self._by_name.get(request_id, {}).values(), tenant, salt)
        end = request_id.partition("/")[0]
        if not found and len(end) >= _SHORTEST_ID:
            alike = self._by_name.get(end[-_SHORTEST_ID:], {}).values()
            found = [each for each in _selected(alike, tenant, salt) if each.id.endswith(end)]
        return found[-1] if found else None

    def requests_in(self, session: str, tenant: str | None, salt: str | None) -> list[PastRequest]:
        """Return the last two requests of each owner and model that has a session of that id."""
        keys = self._by_session.get(session, ())
        return _selected((each for key in keys for each in self._sessions[key]), tenant, salt)

    def latest_request_with(self, trail: Trail) -> PastRequest | None:
        """Find the latest request with this prompt, salt and tenant."""
        blocks = last_block_of(trail)
        if blocks is None:
            return None
        return next((each for each in reversed(self.requests) if each.blocks == blocks), None)


def _selected(
    requests: Iterable[PastRequest], tenant: str | None, salt: str | None
) -> list[PastRequest]:
    """Return those with that tenant and salt, oldest first. None stands for any."""
    salt_hash = None if salt is None else hash_of_salt(salt)
    ours = (each for each in requests if tenant in (None, each.tenant))
    return sorted((each for each in ours if salt_hash in (None, each.salt_hash)), key=_time_of)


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
