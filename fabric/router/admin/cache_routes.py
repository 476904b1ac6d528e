"""Giving each `/cache/*` request to the controller of its model, or to the router that knows."""

import asyncio

from kvfabric.control.routing import Manage
from kvfabric.router.admin.by_id import act_by_id
from kvfabric.router.admin.cache_request import ParsedRequest, parse_cache_request
from kvfabric.router.admin.controller import ACTIONS, Controller
from kvfabric.router.admin.pins import ask_about_pins
from kvfabric.router.admin.worker_caches import WorkerCaches
from kvfabric.router.api.bodies import read_body
from kvfabric.router.api.models import Models
from kvfabric.router.api.schema import Json, parse_json
from kvfabric.router.budget import Booking, MemoryBudget
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.http.access import Access
from kvfabric.router.http.callers import ADMIN, Caller
from kvfabric.router.http.exchange import Exchange, Response, json_response
from kvfabric.router.misses.shared_history import SharedHistory
from kvfabric.router.workers.membership import Membership

PINS_TIMEOUT_S = 1


class CacheRoutes:
    """A prompt belongs to one model. An action that names neither reaches the workers of all."""

    def __init__(
        self,
        membership: Membership,
        models: Models,
        history: SharedHistory,
        access: Access,
        budget: MemoryBudget,
    ) -> None:
        self._access = access
        self._models = models
        self._history = history
        self._budget = budget
        self._all_caches = WorkerCaches(membership.workers)

    async def answer(self, exchange: Exchange) -> Response:
        """Run one of the controller's actions. A tenant reaches only its own, under one salt."""
        action = exchange.path.removeprefix("/cache/")
        with Booking(self._budget) as booking:
            fields = parse_json(await read_body(exchange, booking) or b"{}")
            if action not in ACTIONS:
                raise ApiError(404, f"There is no such action. Choose from: {', '.join(ACTIONS)}.")
            headers = self._access.headers_for_engine(exchange)
            request = parse_cache_request(action, fields, exchange.caller, headers)
            return json_response(await self._handle(action, request, exchange.caller))

    async def _handle(self, action: str, request: ParsedRequest, caller: Caller) -> Json:
        # An id brings its own tenant.
        is_warming = (action in ("ingest", "pin", "prefetch") or request.pin) and not request.has_id
        await self._check_tenant(request, is_warming=is_warming)
        if request.has_id:
            if request.model is not None:
                request.model = self._models.for_request(request.model).cluster.model
            return await act_by_id(action, request, self._history, self._controller_of)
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
        return self._controller_of((named or self._models.for_request(request.model)).cluster.model)

    def _controller_of(self, model_name: str) -> Controller:
        model = self._models.for_request(model_name)
        return Controller(model, WorkerCaches(model.cluster.workers), self._history)
