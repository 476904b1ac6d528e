"""The controller's view of all routers' histories, so that it answers alike through any."""

from operator import itemgetter

import msgspec

from kvfabric.control.routing import Manage, Prompt
from kvfabric.router.api.models import Models
from kvfabric.router.api.schema import Json
from kvfabric.router.generation import variant_of
from kvfabric.router.misses.explain import explain_request
from kvfabric.router.misses.history import Finding, Miss, Trail
from kvfabric.router.misses.ledger import Ledger
from kvfabric.router.placement import Prefixes
from kvfabric.router.workers.cluster import Revision
from kvfabric.router.workers.other_routers import OtherRouters


class SharedHistory:
    """Asks and tells this router's ledger and those of the others, and answers for ours."""

    def __init__(self, models: Models, ledger: Ledger, others: OtherRouters) -> None:
        self._models = models
        self._ledger = ledger
        self._others = others
        others.topics["request"] = self._own_request
        others.topics["recall"] = self._own_finding
        others.topics["cleared"] = self._note_own_clear

    def note_cached(self, revision: Revision | None, prefix: Prompt, reused: int) -> None:
        """Note that those weights have the prefix now, and had so many of its tokens already."""
        trail = Prefixes(prefix).trail(revision, variant_of(prefix))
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

    def _trail(self, model: str, prompt: object) -> Trail:
        """In a rollout, the history is asked about the newest weights."""
        served = self._models.serving(model)
        newest = next(reversed(served.cluster.revisions.values()), None) if served else None
        asked = msgspec.convert(prompt, Prompt)
        return Prefixes(asked).trail(newest, variant_of(asked))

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
