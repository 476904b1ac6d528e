"""The cache's controller, which carries out the actions of the `/cache/*` routes."""

import asyncio

import msgspec
from msgspec.structs import asdict, replace

from kvfabric.cache.options import OWN_TIERS
from kvfabric.control.messages import Manage, Prompt
from kvfabric.router.admin.cache_request import CacheRequest, parse_cache_request
from kvfabric.router.admin.explain import explain_difference, explain_miss
from kvfabric.router.admin.worker_caches import WorkerCaches
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.http.access import Caller
from kvfabric.router.membership import Cluster, Member
from kvfabric.router.prompts import Prompts
from kvfabric.router.schema import Json
from kvfabric.scheduler.scheduler import POOL

PINS_TIMEOUT_S = 1
_NEED_A_PROMPT = ("lookup", "pin", "compress", "move", "explain")


class Controller:
    """Turns each action into jobs for the workers. It keeps no state of its own.

    An action gets the request, and a `lookup` job that selects the same entries. It makes its own
    jobs from that one.
    """

    def __init__(self, cluster: Cluster, prompts: Prompts) -> None:
        self._cluster = cluster
        self._prompts = prompts
        self._caches = WorkerCaches(cluster)
        self._actions = {
            "lookup": self._lookup,
            "list": self._list,
            "pin": self._pin,
            "unpin": self._unpin,
            "compress": self._compress,
            "move": self._move,
            "clear": self._clear,
            "explain": self._explain,
        }

    async def handle(self, action: str, fields: Json, caller: Caller) -> Json:
        """Run an action for the caller, and return its answer. Raises ApiError."""
        if action not in self._actions:
            choices = ", ".join(self._actions)
            raise ApiError(404, f"There is no such action. Choose from: {choices}.")
        request = parse_cache_request(action, fields, caller)
        lookup = await self._lookup_job(request, caller)
        if lookup.prompt is None and action in _NEED_A_PROMPT:
            raise bad_request(f"To {action}, give a prompt, messages, tokens or a key.", "prompt")
        return await self._actions[action](request, lookup)

    async def pins(self) -> list[Json]:
        """List all pins for the dashboard, which does without them while a worker is stuck."""
        try:
            return await asyncio.wait_for(self._caches.ask(Manage("", "pins")), PINS_TIMEOUT_S)
        except (ApiError, TimeoutError):
            return []

    async def _lookup_job(self, request: CacheRequest, caller: Caller) -> Manage:
        info = self._cluster.common_info
        if info is None:
            raise ApiError(503, "No worker has joined the router yet.")
        self._caches.check_tier(request.tier)
        self._caches.check_tier(request.to_tier)
        # The workers' entries may name the model otherwise than the router does.
        model = info.scope.model if request.model == self._cluster.model else request.model
        job = Manage("", "lookup", tier=request.tier, tenant=request.tenant, model=model)

        if request.key is not None:
            return replace(job, prompt=await self._prompt_of_key(job, request.key))
        if request.prompt is None and request.messages is None and request.tokens is None:
            return job
        tokens = await self._prompts.tokens_of(asdict(request))
        tenant = request.tenant or caller.tenant
        return replace(job, prompt=Prompt(tokens, request.cache_salt, tenant))

    async def _prompt_of_key(self, job: Manage, key: str) -> Prompt:
        rows = await self._caches.ask(replace(job, action="resolve", key=key, tier=None))
        if not rows:
            raise ApiError(404, f"No whole prefix with the key {key} is cached.", param="key")
        return msgspec.convert(rows[0]["prompt"], Prompt)

    # ---- the actions ----

    async def _lookup(self, request: CacheRequest, lookup: Manage) -> Json:
        assert lookup.prompt is not None
        places = await self._caches.ask(lookup, request.worker)
        return {
            "tokens": len(lookup.prompt.tokens),
            "cached_tokens": _most_tokens(places),
            "locations": places,
        }

    async def _list(self, request: CacheRequest, lookup: Manage) -> Json:
        job = replace(lookup, older_than=request.older_than)
        return {
            "entries": await self._caches.ask(replace(job, action="list"), request.worker),
            "pins": await self._caches.ask(replace(job, action="pins"), request.worker),
        }

    async def _pin(self, request: CacheRequest, lookup: Manage) -> Json:
        assert lookup.prompt is not None
        tier = request.tier or POOL
        places = await self._caches.ask(replace(lookup, tier=None))
        worker = self._caches.choose_worker(request.worker, tier, places)
        job = replace(lookup, action="pin", tier=tier, name=request.name, ttl=request.ttl)
        prefix = _whole_pieces(lookup.prompt, len(lookup.prompt.tokens), _piece_size(worker, tier))
        return {"pins": await self._caches.ask_with_peer(worker, job, prefix, places)}

    async def _unpin(self, request: CacheRequest, lookup: Manage) -> Json:
        if not (lookup.prompt or request.name or request.all):
            raise bad_request("To unpin, give a name, a prompt, or all.", "name")
        job = replace(lookup, action="unpin", name=request.name)
        pins = await self._caches.ask(job, request.worker)
        if not pins and not request.all:
            raise ApiError(404, "There is no such pin.")
        return {"pins": pins}

    async def _compress(self, request: CacheRequest, lookup: Manage) -> Json:
        if request.tier == POOL:
            message = "A pool holds KV as the model reads it. Compress another tier."
            raise bad_request(message, "tier")
        job = replace(lookup, action="compress", codec=request.codec or "lossless")
        places = await self._caches.ask(job, request.worker, one_at_a_time=True)
        if not places:
            raise ApiError(404, "No tier below the pools holds a whole chunk of that prompt.")
        return {"locations": places}

    async def _move(self, request: CacheRequest, lookup: Manage) -> Json:
        """Copy the prompt to its target, and drop it at the sources once the copy is whole."""
        assert lookup.prompt is not None
        if not (request.to_worker or request.to_tier):
            raise bad_request("To move, give to_worker, to_tier or both.", "to_tier")
        tier = request.to_tier or request.tier or POOL
        if request.codec and tier == POOL:
            raise bad_request("A pool cannot be compressed. Give another to_tier.", "codec")

        places = await self._caches.ask(lookup, request.worker)
        target = self._caches.choose_worker(request.to_worker, tier, places)
        sources = _sources_of_move(request, places, target, tier)
        for place in sources:
            if place["pinned"]:
                raise ApiError(409, f"It is pinned in the {place['tier']}. Unpin it first.")
        size = _piece_size(target, tier)
        prefix = _whole_pieces(lookup.prompt, _most_tokens(places), size)
        if not prefix.tokens:
            message = f"The source holds less of that prompt than a piece of {size} tokens."
            raise ApiError(404, message)

        copy = replace(lookup, action="copy", prompt=prefix, tier=tier, codec=request.codec)
        copies = await self._caches.ask_with_peer(target, copy, prefix, places)
        if not copies or copies[0]["tokens"] < len(prefix.tokens):
            raise ApiError(503, "The copy is not whole, so the source was left as it is.")
        for place in sources:
            drop = replace(lookup, action="drop", prompt=prefix, tier=place["tier"])
            await self._caches.ask(drop, place["worker"])
        return {"from": sources, "to": copies[0]}

    async def _clear(self, request: CacheRequest, lookup: Manage) -> Json:
        job = replace(lookup, action="clear", older_than=request.older_than)
        return {"cleared": await self._caches.ask(job, request.worker, one_at_a_time=True)}

    async def _explain(self, request: CacheRequest, lookup: Manage) -> Json:
        assert lookup.prompt is not None
        tokens = lookup.prompt.tokens
        if request.other is not None:
            return await explain_difference(self._prompts, asdict(request), tokens, request.other)
        places = await self._caches.ask(replace(lookup, action="explain"), request.worker)
        return explain_miss(self._prompts, tokens, places)


def _most_tokens(places: list[Json]) -> int:
    return max((place["tokens"] for place in places), default=0)


def _piece_size(worker: Member, tier: str) -> int:
    """Return the tokens in one entry of the tier: a block in the pool, and a chunk below it."""
    return worker.info.block_tokens if tier == POOL else worker.info.chunk_tokens


def _whole_pieces(prompt: Prompt, tokens: int, piece_size: int) -> Prompt:
    """Cut the prompt to the whole pieces within its first `tokens`."""
    return replace(prompt, tokens=prompt.tokens[: tokens // piece_size * piece_size])


def _sources_of_move(
    request: CacheRequest, places: list[Json], target: Member, tier: str
) -> list[Json]:
    """Return the places that give the prompt up once the target has it."""
    target_owner = target.info.id if tier in OWN_TIERS else None
    names_only_the_target = request.to_worker and not request.worker and not request.to_tier
    sources = []
    for place in places:
        if (place["worker"], place["tier"]) == (target_owner, tier):
            continue
        if place["worker"] is None and not request.tier:
            continue  # unless it is named, a shared tier is no one's to give up
        if names_only_the_target and place["worker"] == request.to_worker:
            continue  # the target keeps what it has in its other tiers
        sources.append(place)
    return sources
