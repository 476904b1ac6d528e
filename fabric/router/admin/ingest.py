"""The controller's `ingest`, which caches a prompt and skips whatever is done already."""

from msgspec.structs import replace

from kvfabric.cache.store.opening import OWN_TIERS
from kvfabric.control.routing import Manage
from kvfabric.router.admin.cache_request import CacheRequest
from kvfabric.router.admin.pins import with_orphans
from kvfabric.router.admin.worker_caches import (
    WorkerCaches,
    entry_tokens,
    most_tokens,
    whole_entries,
)
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.workers.members import Member


async def ingest(
    caches: WorkerCaches, request: CacheRequest, lookup: Manage, places: list[Json]
) -> tuple[Member, Json]:
    """Get the prompt of `lookup` into a tier, and pin it if asked. `places` hold some of it now.

    Returns the worker that has done it, and the answer.
    """
    prompt = lookup.prompt
    assert prompt is not None
    if not request.pin and (request.name or request.ttl):
        raise bad_request("A name or a ttl belongs to a pin. Set pin to true.", "pin")
    tokens = len(prompt.tokens)
    tier = request.tier or caches.most_lasting_tier(request.worker, tokens)
    lookup = replace(lookup, tier=tier)
    in_tier = [place for place in places if place["tier"] == tier]
    worker_id = request.worker or await _owner_of_pin(caches, request.name, lookup)
    worker = caches.choose_worker(worker_id, tier, prompt, in_tier or places)
    _check_length(tokens, worker, tier)

    prefix, count = whole_entries(prompt, tokens, worker, tier)
    within_reach = [place for place in in_tier if place["worker"] in (None, worker.info.id)]
    is_cached = most_tokens(within_reach) >= count
    pins = []
    if request.pin:
        job = replace(lookup, action="pin", name=request.name, ttl=request.ttl)
        if is_cached and request.ttl is None:
            alike = await caches.ask(replace(job, action="pins"), worker.info.id)
            pins = [pin for pin in alike if pin["expires"] is None]
        if not pins:
            job = await with_orphans(caches, job)
            pins = await caches.ask_with_peer(worker, job, prefix, places)
    elif not is_cached:
        job = replace(lookup, action="copy", prompt=prefix)
        copies = await caches.ask_with_peer(worker, job, prefix, places)
        if most_tokens(copies) < count:
            raise ApiError(409, f"The {tier} tier has no room for all of the prompt.")
    return worker, {
        "worker": worker.info.id if tier in OWN_TIERS else None,
        "tier": tier,
        "tokens": tokens,
        "cached_tokens": count,
        "skipped": is_cached,
        "pins": pins,
    }


async def _owner_of_pin(caches: WorkerCaches, name: str | None, lookup: Manage) -> str | None:
    """Find the worker that has a pin of this name, since only that one can replace it."""
    assert lookup.prompt is not None
    if name is None or lookup.tier not in OWN_TIERS:
        return None
    pins = await caches.ask(replace(lookup, action="pins", name=name, prompt=None, model=None))
    return next((pin["worker"] for pin in pins if pin["tenant"] == lookup.prompt.tenant), None)


def _check_length(tokens: int, worker: Member, tier: str) -> None:
    longest = worker.info.context - 1
    if tokens > longest:
        message = f"The prompt is too long: it has {tokens} tokens, and may have {longest}."
        raise bad_request(message, "prompt", "context_length_exceeded")
    size = entry_tokens(worker, tier)
    if not worker.info.scope.named_tokens(tokens, size):
        raise bad_request(
            f"The prompt is too short: it has {tokens} tokens, "
            f"and the {tier} tier keeps whole entries of {size}.",
            "prompt",
        )
