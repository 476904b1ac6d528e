"""Giving each `/cache/*` request to the controller of its model, or to the router that knows."""

import asyncio

from kvfabric.control.routing import Manage
from kvfabric.router.admin.cache_request import ParsedRequest, parse_cache_request
from kvfabric.router.admin.controller import ACTIONS, Controller
from kvfabric.router.admin.pins import ask_about_pins
from kvfabric.router.admin.worker_caches import WorkerCaches
from kvfabric.router.api.models import Models
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.http.access import Access
from kvfabric.router.http.callers import ADMIN, Caller
from kvfabric.router.misses.explain import within_salt
from kvfabric.router.misses.ledger import REQUESTS, Ledger
from kvfabric.router.misses.shared_history import SharedHistory
from kvfabric.router.workers.membership import Membership
from kvfabric.router.workers.other_routers import OtherRouters

PINS_TIMEOUT_S = 1


class CacheRoutes:
    """A prompt belongs to one model. An action that names neither reaches the workers of all."""

    def __init__(
        self,
        membership: Membership,
        models: Models,
        ledger: Ledger,
        others: OtherRouters,
        access: Access,
    ) -> None:
        self._access = access
        self._models = models
        self._history = SharedHistory(models, ledger, others)
        self._all_caches = WorkerCaches(membership.workers)

    async def handle(self, action: str, fields: Json, caller: Caller) -> Json:
        """Run an action for the caller, and return its answer. Raises ApiError."""
        if action not in ACTIONS:
            raise ApiError(404, f"There is no such action. Choose from: {', '.join(ACTIONS)}.")
        request = parse_cache_request(action, fields, caller)
        await self._check_tenant(request, is_warming=action in ("ingest", "pin") or request.pin)
        if request.request_id is not None and not request.has_prompt:
            return await self._explain_past(request.request_id, request)
        if request.key is not None and request.model is None and len(self._models) > 1:
            request.model = await self._model_with(request.key, request.tenant)
        return await self._controller_for(request).handle(action, request, caller)

    async def pins(self) -> list[Json]:
        """List all pins for the dashboard, which does without them while a worker is stuck."""
        try:
            listing = ask_about_pins(self._all_caches, Manage("", "pins"))
            return await asyncio.wait_for(listing, PINS_TIMEOUT_S)
        except (ApiError, TimeoutError):
            return []

    async def _check_tenant(self, request: ParsedRequest, *, is_warming: bool) -> None:
        """Refuse an admin's request that would succeed without reaching anyone's cache."""
        if not request.is_admins:
            return
        known = self._access.tenants
        choices = f"Choose from: {', '.join(sorted(known))}."
        if request.tenant is None:
            if is_warming and request.key is None and known - {ADMIN}:
                message = f"Name the tenant whose requests are to find this cached. {choices}"
                raise bad_request(message, "tenant")
        elif request.tenant not in known:
            # One whose key is gone, or that only SGLang knows, may still have entries to manage.
            for action in () if is_warming else ("pins", "list"):
                job = Manage("", action, tenant=request.tenant, all_records=True)
                if await self._all_caches.ask(job):
                    return
            advice = choices if known else "A router without --api-keys has none."
            raise bad_request(f"There is no tenant {request.tenant!r}. {advice}", "tenant")

    async def _model_with(self, key: str, tenant: str | None) -> str | None:
        """Return the name of the model whose workers hold a prefix with this key, if any does."""
        for cluster in (model.cluster for model in self._models):
            info = cluster.common_info
            if info is None:
                continue
            job = Manage("", "resolve", key=key, tenant=tenant, model=info.scope.model_name)
            if await WorkerCaches(cluster.workers).ask(job):
                return cluster.model
        return None

    def _controller_for(self, request: ParsedRequest) -> Controller:
        named = None if request.model is None else self._models.serving(request.model)
        if named is None and not request.has_prompt:
            return Controller(self._models[0], self._all_caches, self._history)
        model = named or self._models.for_request(request.model)
        return Controller(model, WorkerCaches(model.cluster.workers), self._history)

    async def _explain_past(self, request_id: str, request: ParsedRequest) -> Json:
        """Answer for a past request. Another tenant's or salt's is like one that never was."""
        request_id = request_id[:256]
        answer = await self._history.request(request_id, request.tenant, request.selected_salt)
        if answer is None:
            message = (
                f"The router has no record of a request {request_id!r}. "
                f"Each router remembers the last {REQUESTS:,} that it has served since it started."
            )
            if not request.is_admins:
                message += " If the request had a cache_salt, give that too."
            raise ApiError(404, message, param="request_id")
        return answer if request.is_admins else within_salt(answer)
