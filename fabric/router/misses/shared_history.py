"""The controller's view of all routers' histories, so that it answers alike through any."""

import time
from operator import attrgetter, itemgetter

import msgspec

from kvfabric.control.routing import Manage, Prompt
from kvfabric.router.api.models import Models
from kvfabric.router.api.schema import Json
from kvfabric.router.misses.explain import explain_request
from kvfabric.router.misses.history import Finding, Miss, Trail
from kvfabric.router.misses.ledger import Ledger, PastRequest
from kvfabric.router.sessions.prefixes import Prefixes
from kvfabric.router.workers.cluster import Revision
from kvfabric.router.workers.other_routers import OtherRouters


class PastTurn(msgspec.Struct):
    """What one router still knows of a past request."""

    request_id: str
    model: str
    session: str | None
    owner: tuple[str | None, int]
    """Its tenant, and a digest of its salt."""
    age_s: float
    explained: Json
    sharing: Prompt | None = None
    """This and the packed `tokens` are None once the router has forgotten the prompt."""
    tokens: bytes | None = None
    has_media: bool = False
    earlier_id: str | None = None
    """The request that it was recognised to go on from."""
    previous_in_session: str | None = None


class SharedHistory:
    """Asks and tells this router's ledger and those of the others, and answers for ours."""

    def __init__(self, models: Models, ledger: Ledger, others: OtherRouters) -> None:
        self._models = models
        self._ledger = ledger
        self._others = others
        others.topics["request"] = self._own_request
        others.topics["turn"] = self._own_turn
        others.topics["recall"] = self._own_finding
        others.topics["cleared"] = self._note_own_clear

    def note_cached(self, revision: Revision | None, prefix: Prompt, reused: int) -> None:
        """Note that those weights have the prefix now, and had so many of its tokens already."""
        trail = Prefixes(prefix).trail(revision)
        self._ledger.history.note_cached(trail, len(prefix.tokens), reused)

    async def note_cleared(self, model: str, job: Manage) -> None:
        """Tell every router of a clear, so that none takes its misses for evictions."""
        selection = {"tenant": job.tenant, "older_than": job.older_than, "salt": job.salt}
        await self._others.ask_all("cleared", model=model, prompt=job.prompt, **selection)

    async def recall(self, model: str, prompt: Prompt, cached: int) -> tuple[Finding, Json | None]:
        """Return why no more than `cached` tokens are cached, and the prompt's latest request."""
        rows = await self._others.ask_all("recall", model=model, prompt=prompt, cached=cached)
        known = (Finding(Miss(row["miss"]), row["until"]) for row in rows if row["until"])
        requests = [row["request"] for row in rows if row["request"]]
        return next(known, Finding(Miss.NEW)), min(requests, key=itemgetter("age_s"), default=None)

    async def request(self, request_id: str, tenant: str | None, salt: str | None) -> Json | None:
        """Explain a past request, if any router has a record of it."""
        rows = self._own_request(request_id, tenant, salt) or await self._others.ask(
            "request", request_id=request_id, tenant=tenant, salt=salt
        )
        return rows[0] if rows else None

    async def turns(
        self, tenant: str | None, salt: str | None, **which: str | float | None
    ) -> list[PastTurn]:
        """Return each router's answer to `_own_turn`, latest first."""
        rows = await self._others.ask_all("turn", tenant=tenant, salt=salt, **which)
        return sorted(msgspec.convert(rows, list[PastTurn]), key=attrgetter("age_s"))

    def _own_turn(
        self,
        tenant: str | None,
        salt: str | None,
        request_id: str | None = None,
        session: str = "",
        older_than: float = 0.0,
        other_than: str = "",
        model: str | None = None,
    ) -> list[Json]:
        """Find a request, or else each owner's latest in a session that is older than another."""
        ledger, now = self._ledger, time.monotonic()
        if request_id is not None:
            named = ledger.request_named(request_id, tenant, salt)
            found = [named] if named else []
        else:
            latest = {
                each.owner: each
                for each in ledger.requests_in(session, tenant, salt)
                if now - each.time > older_than
                and each.id != other_than
                and model in (None, each.model)
            }
            found = list(latest.values())[:2]  # A second owner is enough to show a doubt.
        return [msgspec.to_builtins(self._turn_of(each), builtin_types=[bytes]) for each in found]

    def _turn_of(self, past: PastRequest) -> PastTurn:
        age = time.monotonic() - past.time
        known = PastTurn(past.id, past.model, past.session, past.owner, age, explain_request(past))
        known.earlier_id, known.previous_in_session = past.earlier_id, past.previous_in_session
        turn = self._ledger.turns.of_request(past.id)
        if turn is not None:
            known.sharing, known.tokens = turn.prefixes.sharing, turn.prefixes.tokens.packed()
            known.has_media = bool(turn.prefixes.media)
        return known

    def _trail(self, model: str, prompt: object) -> Trail:
        """In a rollout, the history is asked about the newest weights."""
        served = self._models.serving(model)
        newest = next(reversed(served.cluster.revisions.values()), None) if served else None
        asked = msgspec.convert(prompt, Prompt)
        return Prefixes(asked).trail(newest)

    def _own_request(
        self, request_id: str, tenant: str | None, salt: str | None = None
    ) -> list[Json]:
        past = self._ledger.request_named(request_id, tenant, salt)
        return [] if past is None else [explain_request(past)]

    def _own_finding(self, model: str, prompt: object, cached: int) -> list[Json]:
        history = self._ledger.history
        trail = self._trail(model, prompt)
        finding = history.why_missed(history.recall(trail), cached)
        latest = self._ledger.latest_request_with(trail)
        request = None if latest is None else explain_request(latest)
        return [{"miss": finding.miss, "until": finding.until, "request": request}]

    def _note_own_clear(
        self,
        model: str,
        tenant: str | None,
        older_than: float | None,
        prompt: object,
        salt: str | None = None,
    ) -> list[Json]:
        trail = None if prompt is None else self._trail(model, prompt)
        self._ledger.history.note_cleared(tenant, older_than, trail, salt)
        return []
