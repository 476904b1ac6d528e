"""The cache's controller: it asks the workers, which know what they hold."""

import asyncio
import contextlib
import secrets
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from kvfabric.cache.options import OWN_TIERS
from kvfabric.control.messages import Count, Failed, Manage, Managed, Prompt
from kvfabric.router.access import Caller
from kvfabric.router.cluster import Cluster, Worker
from kvfabric.router.errors import ApiError, invalid
from kvfabric.router.explain import difference, why_missed
from kvfabric.router.prompts import Prompts
from kvfabric.scheduler.scheduler import POOL

ACTIONS = ("lookup", "list", "pin", "unpin", "compress", "move", "clear", "explain")
ANSWER_TIMEOUT_S = 3600

Json = dict[str, Any]
Name = Annotated[str, Meta(min_length=1, max_length=256)]


class Address(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    tokens: list[Count] | None = None
    key: Annotated[str, Meta(pattern="^[0-9a-f]{8,64}$")] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None


class Order(Address, kw_only=True):
    tenant: Name | None = None
    worker: Name | None = None
    tier: Name | None = None
    name: Name | None = None
    ttl: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    codec: Literal["none", "lossless", "int8"] | None = None
    to_worker: Name | None = None
    to_tier: Name | None = None
    model: str | None = None
    older_than: Annotated[float, Meta(ge=0)] | None = None
    all: bool = False
    other: Json | None = None


class Controller:
    def __init__(self, cluster: Cluster, prompts: Prompts) -> None:
        self._cluster, self._prompts = cluster, prompts

    async def handle(self, action: str, fields: Json, caller: Caller) -> Json:
        if action not in ACTIONS:
            raise ApiError(404, f"There is no such action. Choose from: {', '.join(ACTIONS)}.")
        try:
            order = msgspec.convert(fields, Order)
        except msgspec.ValidationError as error:
            raise invalid(f"Invalid request: {str(error)[:300]}") from None
        choosers = order.prompt, order.messages, order.tokens, order.key, order.tenant, order.model
        if action == "clear" and not (any(choosers) or order.older_than is not None or order.all):
            raise invalid("To clear, give a prompt, tenant, model or older_than, or else all.")
        if not caller.is_admin:
            if order.tenant not in (None, caller.tenant):
                raise ApiError(403, "Another tenant's cache needs an admin key.", param="tenant")
            order.tenant = caller.tenant
        if not self._cluster.any_info:
            raise ApiError(503, "No worker has joined the router yet.")
        for tier in filter(None, (order.tier, order.to_tier)):
            tiers = dict.fromkeys([POOL, *(t for w in self._cluster.workers() for t in w.tiers)])
            if tier not in tiers:
                raise invalid(
                    f"There is no tier {tier!r}. Choose from: {', '.join(tiers)}.", "tier"
                )
        model = (
            self._cluster.any_info.scope.model
            if order.model == self._cluster.model
            else order.model
        )
        job = Manage("", "lookup", tier=order.tier, tenant=order.tenant, model=model)
        job = replace(job, prompt=await self._prompt(order, job, caller))
        if not job.prompt and action in ("lookup", "pin", "compress", "move", "explain"):
            raise invalid(f"To {action}, give a prompt, messages, tokens or a key.", "prompt")
        answer: Json = await getattr(self, f"_{action}")(order, job)
        return answer

    async def _prompt(self, order: Order, job: Manage, caller: Caller) -> Prompt | None:
        given = [
            each
            for each in (order.prompt, order.messages, order.tokens, order.key)
            if each is not None
        ]
        if len(given) > 1:
            raise invalid("Give only one of prompt, messages, tokens and key.", "prompt")
        if order.key:
            if not (
                rows := await self._ask_all(
                    None, replace(job, action="resolve", key=order.key, tier=None)
                )
            ):
                raise ApiError(
                    404, f"No whole prefix with the key {order.key} is cached.", param="key"
                )
            return msgspec.convert(rows[0]["prompt"], Prompt)
        if not given:
            return None
        tokens = await self._prompts.tokens_of(msgspec.structs.asdict(order))
        return Prompt(tokens, order.cache_salt, order.tenant or caller.tenant)

    def _named(self, name: str) -> Worker:
        if name not in (known := [worker.info.id for worker in self._cluster.workers()]):
            raise invalid(
                f"There is no worker {name!r}. Choose from: {', '.join(known)}.", "worker"
            )
        return self._cluster.named(name)

    async def _ask(self, worker: Worker, job: Manage) -> list[Json]:
        name = worker.info.id
        with self._cluster.assign(worker, replace(job, job=secrets.token_hex(8))) as asked:
            try:
                event = await asyncio.wait_for(asked.events.get(), ANSWER_TIMEOUT_S)
            except TimeoutError:
                event = Failed("", "it did not answer")
        if not isinstance(event, Managed):
            raise ApiError(503, f"{name} failed: {getattr(event, 'reason', 'it is confused')}.")
        if event.refusal:
            raise ApiError(409, f"{name} refused: {event.refusal.rstrip('.')}.")
        return event.rows

    async def _ask_all(self, name: str | None, job: Manage, *, in_turn: bool = False) -> list[Json]:
        """Workers that share a tier give the same rows for it, which are kept once."""
        workers = [self._named(name)] if name else self._cluster.workers()
        if in_turn:
            answers = [await self._ask(worker, job) for worker in workers]
        else:
            answers = await asyncio.gather(*(self._ask(worker, job) for worker in workers))
        rows: dict[object, Json] = {}
        for row in (row for answer in answers for row in answer):
            rows.setdefault(
                tuple(row.get(n) for n in ("worker", "tier", "key", "name", "tenant")), row
            )
        return list(rows.values())

    async def _lookup(self, order: Order, job: Manage) -> Json:
        assert job.prompt
        places = await self._ask_all(order.worker, job)
        cached = max((place["tokens"] for place in places), default=0)
        return {"tokens": len(job.prompt.tokens), "cached_tokens": cached, "locations": places}

    async def _list(self, order: Order, job: Manage) -> Json:
        job = replace(job, older_than=order.older_than)
        return {
            "entries": await self._ask_all(order.worker, replace(job, action="list")),
            "pins": await self._ask_all(order.worker, replace(job, action="pins")),
        }

    async def pins(self) -> list[Json]:
        """For the dashboard, which does without them while a worker is stuck."""
        try:
            return await asyncio.wait_for(self._ask_all(None, Manage("", "pins")), 1)
        except (ApiError, TimeoutError):
            return []

    async def _pin(self, order: Order, job: Manage) -> Json:
        tier, held = order.tier or POOL, await self._ask_all(None, replace(job, tier=None))
        worker = self._named(order.worker) if order.worker else self._host_for(tier, held)
        pin = replace(job, action="pin", tier=tier, name=order.name, ttl=order.ttl)
        return {"pins": await self._with_fetch(worker, pin, held)}

    def _host_for(self, tier: str, held: list[Json]) -> Worker:
        """One that computes prompts, and of those the one that holds most of this one."""

        def merit(worker: Worker) -> tuple[bool, bool, int]:
            tokens = (place["tokens"] for place in held if place["worker"] == worker.info.id)
            has_tier = tier == POOL or tier in worker.tiers
            return has_tier, worker.info.role != "decode", max(tokens, default=0)

        return max(self._cluster.workers(), key=merit)

    async def _with_fetch(self, worker: Worker, job: Manage, held: list[Json]) -> list[Json]:
        """Has the peer that holds most of the prompt lend it, if that is more than `worker` has."""
        assert job.prompt
        ours = (None, worker.info.id)
        best = max(held, key=lambda p: (p["tokens"], p["worker"] in ours), default={"worker": None})
        with contextlib.ExitStack() as stack:
            if best["worker"] not in ours and (peer := self._named(best["worker"])).info.lends:
                prompt = job.prompt
                if job.action == "pin":
                    size = (
                        worker.info.block_tokens if job.tier == POOL else worker.info.chunk_tokens
                    )
                    prompt = replace(
                        prompt, tokens=prompt.tokens[: len(prompt.tokens) // size * size]
                    )
                ticket = self._cluster.lend(peer, secrets.token_hex(8), prompt, stack)
                job = replace(job, fetch=ticket)
            return await self._ask(worker, job)

    async def _unpin(self, order: Order, job: Manage) -> Json:
        if not (job.prompt or order.name or order.all):
            raise invalid("To unpin, give a name, a prompt, or all.", "name")
        pins = await self._ask_all(order.worker, replace(job, action="unpin", name=order.name))
        if not pins and not order.all:
            raise ApiError(404, "There is no such pin.")
        return {"pins": pins}

    async def _compress(self, order: Order, job: Manage) -> Json:
        if order.tier == POOL:
            raise invalid("A pool holds KV as the model reads it. Compress another tier.", "tier")
        job = replace(job, action="compress", codec=order.codec or "lossless")
        if not (places := await self._ask_all(order.worker, job, in_turn=True)):
            raise ApiError(404, "No tier below the pools holds a whole chunk of that prompt.")
        return {"locations": places}

    async def _move(self, order: Order, job: Manage) -> Json:
        assert job.prompt
        if not (order.to_worker or order.to_tier):
            raise invalid("To move, give to_worker, to_tier or both.", "to_tier")
        tier = order.to_tier or order.tier or POOL
        if order.codec and tier == POOL:
            raise invalid("A pool cannot be compressed. Give another to_tier.", "codec")
        held = await self._ask_all(order.worker, job)
        target = self._named(order.to_worker) if order.to_worker else self._host_for(tier, held)
        goal = target.info.id if tier in OWN_TIERS else None, tier
        # Unless it is named, a shared tier is no one's to give up.
        sources = [
            p for p in held if (p["worker"], p["tier"]) != goal and (p["worker"] or order.tier)
        ]
        if order.to_worker and not order.worker and not order.to_tier:
            sources = [place for place in sources if place["worker"] != order.to_worker]
        if pinned := next((place for place in sources if place["pinned"]), None):
            raise ApiError(409, f"It is pinned in the {pinned['tier']}. Unpin it first.")
        size = target.info.block_tokens if tier == POOL else target.info.chunk_tokens
        if not (tokens := max((place["tokens"] for place in held), default=0) // size * size):
            raise ApiError(
                404, f"The source holds less of that prompt than a piece of {size} tokens."
            )
        moved = replace(job, prompt=replace(job.prompt, tokens=job.prompt.tokens[:tokens]))
        copy = replace(moved, action="copy", tier=tier, codec=order.codec)
        copies = await self._with_fetch(target, copy, held)
        if not copies or copies[0]["tokens"] < tokens:
            raise ApiError(503, "The copy is not whole, so the source was left as it is.")
        for place in sources:
            drop = replace(moved, action="drop", tier=place["tier"])
            await self._ask_all(place["worker"], drop)
        return {"from": sources, "to": copies[0]}

    async def _clear(self, order: Order, job: Manage) -> Json:
        job = replace(job, action="clear", older_than=order.older_than)
        return {"cleared": await self._ask_all(order.worker, job, in_turn=True)}

    async def _explain(self, order: Order, job: Manage) -> Json:
        assert job.prompt
        if order.other is not None:
            ours = msgspec.structs.asdict(order)
            return await difference(self._prompts, ours, job.prompt.tokens, order.other)
        places = await self._ask_all(order.worker, replace(job, action="explain"))
        return why_missed(self._prompts, job.prompt.tokens, places)
