"""The cache's controller, which carries out the actions of the `/cache/*` routes."""

from collections.abc import Callable
from functools import partial
from itertools import product

import msgspec
from msgspec.structs import replace

from kvfabric.cache.store.opening import OWN_TIERS
from kvfabric.control.routing import Adapter, Manage, Prompt, Retention
from kvfabric.kv.identity.weights import name_in_keys
from kvfabric.router.admin.cache_request import ParsedRequest
from kvfabric.router.admin.ingest import ingest
from kvfabric.router.admin.naming import prefix_of
from kvfabric.router.admin.pins import ask_about_pins, with_orphans
from kvfabric.router.admin.worker_caches import (
    WorkerCaches,
    entry_tokens,
    most_tokens,
    whole_entries,
)
from kvfabric.router.api.models import Model
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.http.callers import Caller
from kvfabric.router.misses.explain import explain_difference, explain_miss, within_salt
from kvfabric.router.misses.history import Finding, Miss
from kvfabric.router.misses.shared_history import SharedHistory
from kvfabric.router.sessions.retention import session_of
from kvfabric.router.workers.members import Member
from kvfabric.scheduler.scheduler import POOL

_NEED_A_PROMPT = ("lookup", "ingest", "prefetch", "pin", "release", "compress", "move", "explain")


class Controller:
    """Turns each action into jobs for the workers. It tells the history what they did.

    An action gets the request, and a `lookup` job that selects the same entries. It makes its own
    jobs from that one.
    """

    def __init__(self, model: Model, caches: WorkerCaches, history: SharedHistory) -> None:
        self._cluster = model.cluster
        self._model = model
        self.prompts = model.prompts
        self._caches = caches
        self._history = history

    async def handle(self, action: str, request: ParsedRequest, caller: Caller) -> Json:
        """Run one of the `ACTIONS` for the caller, and return its answer. Raises ApiError."""
        if request.has_prompt and action != "list":
            self._check_model(action, request.model)
        lookup = await self._lookup_job(request, caller)
        if lookup.prompt is None and action in _NEED_A_PROMPT:
            raise bad_request(
                f"To {action}, give a prompt, messages, tokens, a key or an id.", "prompt"
            )
        return await ACTIONS[action](self, request, lookup)

    async def handle_past(self, action: str, request: ParsedRequest, prompt: Prompt | None) -> Json:
        """Run an action on the prompt of a past request, which the caller may reach."""
        self._check_places(request)
        info = self._cluster.common_info
        model = info.scope.model if info else None
        salt = (prompt.salt or "") if prompt else request.selected_salt
        job = Manage("", "lookup", prompt, tier=request.tier, tenant=request.tenant, model=model)
        return await ACTIONS[action](self, replace(request, model=None), replace(job, salt=salt))

    def block_tokens(self) -> int:
        """Return the size of the largest blocks that any worker has."""
        return max((each.info.block_tokens for each in self._cluster.workers()), default=1)

    def _check_places(self, request: ParsedRequest) -> None:
        if not self._caches.workers():
            raise ApiError(503, "No worker has joined the router yet.")
        self._caches.check_tier(request.tier)
        self._caches.check_tier(request.to_tier)

    def _check_model(self, action: str, model: str | None) -> None:
        """Refuse another model's prompt, where acting on the served model's would mislead."""
        info = self._cluster.common_info
        if info is None or self._cluster.is_base_model(model):
            return
        may_be_adapter = info.url is not None
        if self._adapter_named(model) is None and (may_be_adapter or action == "clear"):
            message = (
                f"The request is for {str(model)[:200]!r}, but the controller finds a prompt "
                f"only for {self._cluster.model!r} and the adapters that its workers have. "
                "Name one of those, or none."
            )
            raise bad_request(message, "model")

    def _adapter_named(self, model: str | None) -> Adapter | None:
        adapter = self._cluster.adapter_named(model)
        return adapter if adapter is not None and adapter.content else None

    def _models_named(self, request: ParsedRequest, lookup: Manage) -> list[str | None]:
        """Return the names in entries that `model` stands for. A rollout gives a folder two."""
        if request.has_prompt or not (request.model and self._cluster.is_base_model(request.model)):
            return [lookup.model]
        return list(dict.fromkeys(each.info.scope.model_name for each in self._cluster.workers()))

    def _parts(self, request: ParsedRequest, removal: Manage) -> list[Manage]:
        """Return the jobs that together remove what is named. A shared tier is no one worker's."""
        tiers = OWN_TIERS if request.worker and not request.tier else [request.tier]
        named = product(self._models_named(request, removal), tiers)
        return [replace(removal, model=model, tier=tier) for model, tier in named]

    def _note_cached(self, worker: Member, prefix: Prompt, places: list[Json]) -> None:
        """Tell the history that the prefix is cached, where before only `places` held any of it."""
        revision = self._cluster.revisions.get(worker.info.scope)
        self._history.note_cached(revision, prefix, reused=most_tokens(places))

    async def _lookup_job(self, request: ParsedRequest, caller: Caller) -> Manage:
        self._check_places(request)
        # The workers' entries may name the model otherwise than the router does.
        model = request.model
        adapter = self._adapter_named(model) if request.has_prompt else None
        info = self._cluster.common_info
        if info and model is not None and (adapter or self._cluster.is_base_model(model)):
            # A prompt's keys tell one folder from another by themselves.
            has_tokens = request.has_prompt and request.key is None
            model = info.scope.model if has_tokens else info.scope.model_name
        salt = request.selected_salt
        job = Manage("", "lookup", tier=request.tier, tenant=request.tenant, model=model, salt=salt)

        if request.key is not None:
            return replace(job, prompt=await self._prompt_of_key(job, request.key))
        if not request.has_prompt:
            return job
        sharing = Prompt([], request.cache_salt, request.tenant or caller.tenant, adapter=adapter)
        tokens = await prefix_of(self._model, request.body, sharing, request.headers)
        return replace(job, prompt=replace(sharing, tokens=tokens))

    async def _prompt_of_key(self, job: Manage, key: str) -> Prompt:
        rows = await self._caches.ask(replace(job, action="resolve", key=key, tier=None))
        prompt = msgspec.convert(rows[0]["prompt"], Prompt) if rows else None
        if prompt is None or not job.selects_salt(prompt.salt):
            advice = "" if job.salt is None else " If it has a cache_salt, give that too."
            message = f"No whole prefix with the key {key} is cached.{advice}"
            raise ApiError(404, message, param="key")
        if prompt.adapter is None:
            return prompt
        # An entry knows only its adapter's content.
        adapters = [worker.report.adapters for worker in self._cluster.workers()]
        names = {content: name for each in adapters for name, content in each.items()}
        content = prompt.adapter.content
        return replace(prompt, adapter=Adapter(names.get(content, ""), content))

    async def _check_pin_name(self, name: str | None, lookup: Manage) -> None:
        """A pin replaces its tenant's pin of that name, which must not be another salt's."""
        if name is None or lookup.salt is None:
            return
        assert lookup.prompt is not None
        job = Manage("", "pins", tier=lookup.tier, tenant=lookup.prompt.tenant, name=name)
        own = await ask_about_pins(self._caches, replace(job, salt=lookup.salt))
        if len(await ask_about_pins(self._caches, job)) > len(own):
            raise ApiError(409, "That name is taken. Give the pin another.", param="name")

    # ---- the actions ----

    async def _lookup(self, request: ParsedRequest, lookup: Manage) -> Json:
        assert lookup.prompt is not None
        places = await self._caches.ask(lookup, request.worker)
        return {
            "tokens": len(lookup.prompt.tokens),
            "cached_tokens": most_tokens(places),
            "locations": places,
        }

    async def _list(self, request: ParsedRequest, lookup: Manage) -> Json:
        job = replace(lookup, older_than=request.older_than)
        entries, pins = [], []
        for model in self._models_named(request, lookup):
            part = replace(job, action="list", model=model)
            entries += await self._caches.ask(part, request.worker)
            pins += await ask_about_pins(self._caches, replace(part, action="pins"), request.worker)
        return {"entries": self._caches.once_for_each_host(entries), "pins": pins}

    async def _ingest(self, request: ParsedRequest, lookup: Manage) -> Json:
        assert lookup.prompt is not None
        await self._check_pin_name(request.name, lookup)
        places = await self._caches.ask(replace(lookup, tier=None))
        worker, answer = await ingest(self._caches, request, lookup, places)
        tokens = lookup.prompt.tokens[: answer["cached_tokens"]]
        self._note_cached(worker, replace(lookup.prompt, tokens=tokens), places)
        return answer

    async def _prefetch(self, request: ParsedRequest, lookup: Manage) -> Json:
        """Ingest into a pool by default, so that the next turn has nothing to load."""
        retained_s = None if request.pin else request.ttl
        ttl = request.ttl if request.pin else None
        answer = await self._ingest(replace(request, tier=request.tier or POOL, ttl=ttl), lookup)
        if retained_s is not None:
            wish = Retention(retained_s, request.session_id)
            await self._caches.ask(replace(lookup, action="retain", tier=None, retention=wish))
        return answer

    async def _release(self, request: ParsedRequest, lookup: Manage) -> Json:
        """End what keeps a prefix: its retention, and its pins. It then ages like any other."""
        session = request.session_id or session_of(request.body, {})
        release = replace(lookup, action="retain", retention=Retention(0, session))
        places = await self._caches.ask(release, request.worker) if session or lookup.prompt else []
        return {"locations": places, "pins": await self._remove_pins(request, lookup)}

    async def _remove_pins(self, request: ParsedRequest, lookup: Manage) -> list[Json]:
        """A session's pin may be of an earlier turn, and so is also looked for by its name."""
        unpin = replace(lookup, action="unpin", name=request.name)
        jobs = [unpin]
        if request.own_pins:
            names = [request.name] if request.name else request.own_pins
            jobs = [unpin] if lookup.prompt else []
            jobs += [replace(unpin, prompt=None, name=name) for name in names]
        pins = []
        for part in (part for job in jobs for part in self._parts(request, job)):
            pins += await ask_about_pins(self._caches, part, request.worker)
        return pins

    async def _pin(self, request: ParsedRequest, lookup: Manage) -> Json:
        assert lookup.prompt is not None
        await self._check_pin_name(request.name, lookup)
        tier = request.tier or POOL
        places = await self._caches.ask(replace(lookup, tier=None))
        worker = self._caches.choose_worker(request.worker, tier, lookup.prompt, places)
        job = replace(lookup, action="pin", tier=tier, name=request.name, ttl=request.ttl)
        job = await with_orphans(self._caches, job)
        prefix, _ = whole_entries(lookup.prompt, len(lookup.prompt.tokens), worker, tier)
        pins = await self._caches.ask_with_peer(worker, job, prefix, places)
        self._note_cached(worker, prefix, places)
        return {"pins": pins}

    async def _unpin(self, request: ParsedRequest, lookup: Manage) -> Json:
        if not (lookup.prompt or request.name or request.own_pins or request.all):
            raise bad_request("To unpin, give a name, a prompt, or all.", "name")
        pins = await self._remove_pins(request, lookup)
        if not pins and not request.all:
            raise ApiError(404, "There is no such pin.")
        return {"pins": pins}

    async def _compress(self, request: ParsedRequest, lookup: Manage) -> Json:
        if request.tier == POOL:
            message = "A pool holds KV as the model reads it. Compress another tier."
            raise bad_request(message, "tier")
        job = replace(lookup, action="compress", codec=request.codec or "lossless")
        places = await self._caches.ask(job, request.worker, one_at_a_time=True)
        if not places:
            raise ApiError(404, "No tier below the pools holds a whole chunk of that prompt.")
        return {"locations": places}

    async def _move(self, request: ParsedRequest, lookup: Manage) -> Json:
        """Copy the prompt to its target, and drop it at the sources once the copy is whole."""
        assert lookup.prompt is not None
        if not (request.to_worker or request.to_tier):
            raise bad_request("To move, give to_worker, to_tier or both.", "to_tier")
        tier = request.to_tier or request.tier or POOL
        if request.codec and tier == POOL:
            raise bad_request("A pool cannot be compressed. Give another to_tier.", "codec")

        places = await self._caches.ask(lookup, request.worker)
        target = self._caches.choose_worker(request.to_worker, tier, lookup.prompt, places)
        sources = _sources_of_move(request, places, tier, partial(self._caches.is_own, target))
        for place in sources:
            if place["pinned"]:
                raise ApiError(409, f"It is pinned in the {place['tier']}. Unpin it first.")
        size = entry_tokens(target, tier)
        prefix, count = whole_entries(lookup.prompt, most_tokens(places), target, tier)
        if not count:
            message = f"The source holds less of that prompt than an entry of {size} tokens."
            raise ApiError(404, message)

        copy = replace(lookup, action="copy", prompt=prefix, tier=tier, codec=request.codec)
        copies = await self._caches.ask_with_peer(target, copy, prefix, places)
        if not copies or copies[0]["tokens"] < count:
            raise ApiError(503, "The copy is not whole, so the source was left as it is.")
        for place in sources:
            drop = replace(lookup, action="drop", prompt=prefix, tier=place["tier"])
            await self._caches.ask(drop, place["worker"])
        return {"from": sources, "to": copies[0]}

    async def _clear(self, request: ParsedRequest, lookup: Manage) -> Json:
        job = replace(lookup, action="clear", older_than=request.older_than)
        asked = self._caches.workers()
        if request.worker is not None:
            asked = [self._caches.worker_named(request.worker)]  # raises before anything is noted
        if job.model is not None and job.model != name_in_keys(job.model):
            for info in (each.info for each in asked if not each.info.tells_folders_apart):
                message = f"Upgrade {info.id} first. It cannot clear one folder's entries alone."
                raise ApiError(409, message, param="model")
        cleared = []
        try:
            for part in self._parts(request, job):
                cleared += await self._caches.ask(part, request.worker, one_at_a_time=True)
            is_served = self._cluster.is_base_model(request.model)
            is_path = not is_served and str(job.model).startswith(("/", ".", "~"))
            if is_path and not any(row["tokens"] or row["pinned_tokens"] for row in cleared):
                message = (
                    f"No worker serves {job.model!r:.200}, so the router cannot tell its entries. "
                    "Give the model's name as `list` shows it."
                )
                raise ApiError(404, message, param="model")
            return {"cleared": cleared}
        finally:
            # Even if one worker has failed, the others have cleared.
            if job.prompt is not None or self._cluster.is_base_model(request.model):
                model = self._cluster.model
                await self._history.note_cleared(model, job)

    async def _explain(self, request: ParsedRequest, lookup: Manage) -> Json:
        assert lookup.prompt is not None
        tokens = lookup.prompt.tokens
        if request.key is not None and not request.is_admins:
            message = "To explain a key needs an admin key, as it shows the text. Give the prompt."
            raise ApiError(403, message, param="key")
        if request.other is not None:
            theirs = await prefix_of(self._model, request.other, lookup.prompt, request.headers)
            return explain_difference(self.prompts, request.body, tokens, request.other, theirs)
        places = await self._caches.ask(replace(lookup, action="explain"), request.worker)
        cached = most_tokens(places)
        finding, latest = await self._history.recall(self._cluster.model, lookup.prompt, cached)
        if request.worker is not None or request.tier is not None:
            # The history is the whole cluster's, so it cannot speak for a place that has less.
            anywhere = await self._caches.ask(replace(lookup, tier=None))
            finding = Finding(Miss.NEW) if most_tokens(anywhere) > cached else finding
        if not request.is_admins:
            # Even where two prompts part would give the other away, one token after another.
            places = [place | {"their_tokens": []} for place in places]
            finding, latest = finding.within_salt(), latest and within_salt(latest)
        return explain_miss(self.prompts, tokens, places, finding) | {"last_request": latest}


ACTIONS = {
    "lookup": Controller._lookup,
    "list": Controller._list,
    "ingest": Controller._ingest,
    "prefetch": Controller._prefetch,
    "release": Controller._release,
    "pin": Controller._pin,
    "unpin": Controller._unpin,
    "compress": Controller._compress,
    "move": Controller._move,
    "clear": Controller._clear,
    "explain": Controller._explain,
}


def _sources_of_move(
    request: ParsedRequest, places: list[Json], tier: str, is_the_targets: Callable[[Json], bool]
) -> list[Json]:
    """Return the places that give the prompt up once the target has it."""
    names_only_the_target = request.to_worker and not request.worker and not request.to_tier
    sources = []
    for place in places:
        if place["tier"] == tier and (place["worker"] is None or is_the_targets(place)):
            continue
        if place["worker"] is None and not request.tier:
            continue  # unless it is named, a shared tier is no one's to give up
        if names_only_the_target and is_the_targets(place):
            continue  # the target keeps what it has in its other tiers
        sources.append(place)
    return sources
