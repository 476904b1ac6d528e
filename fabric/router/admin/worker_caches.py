"""Sending the controller's jobs to the workers, which know what they hold."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable

from msgspec.structs import replace

from kvfabric.cache.store.host_store import HOST
from kvfabric.cache.store.opening import OWN_TIERS
from kvfabric.control.routing import Failed, Manage, Managed, Prompt
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.workers.members import Member
from kvfabric.scheduler.scheduler import POOL

ANSWER_TIMEOUT_S = 3600
_ROW_IDENTITY = ("worker", "tier", "key", "name", "tenant", "record")


class WorkerCaches:
    """Runs `Manage` jobs on workers, and returns the rows that they answer with.

    The rows of a lookup are called places. Each says how many `tokens` of the prompt one `tier` of
    one `worker` holds. The worker is None for a tier that all of them share.
    """

    def __init__(self, workers: Callable[[], list[Member]]) -> None:
        self.workers = workers

    def worker_named(self, worker_id: str) -> Member:
        """Return the worker that a request names, or refuse the request."""
        by_id = {worker.info.id: worker for worker in self.workers()}
        if worker_id not in by_id:
            known = ", ".join(by_id) or "none"
            raise bad_request(f"There is no worker {worker_id!r}. Choose from: {known}.", "worker")
        return by_id[worker_id]

    def check_tier(self, tier: str | None) -> None:
        """Refuse a request that names a tier which no worker has."""
        known = [POOL]
        for worker in self.workers():
            known += [name for name in worker.report.tiers if name not in known]
        if tier is not None and tier not in known:
            message = f"There is no tier {tier!r}. Choose from: {', '.join(known)}."
            raise bad_request(message, "tier")

    def choose_worker(
        self, worker_id: str | None, tier: str, prompt: Prompt, places: list[Json]
    ) -> Member:
        """Return the named worker, or else the best one to keep a prompt in the tier.

        That is one which computes prompts, and of those the one that holds most of this prompt.
        """
        if worker_id is not None:
            return self.worker_named(worker_id)

        def merit(worker: Member) -> tuple[bool, bool, bool, int]:
            adapter = prompt.adapter
            has_weights = adapter is None or worker.has_adapter(adapter)
            has_tier = tier == POOL or tier in worker.report.tiers
            held = [place["tokens"] for place in places if place["worker"] == worker.info.id]
            return has_weights, has_tier, worker.info.role != "decode", max(held, default=0)

        return max(self._everyone(), key=merit)

    def most_lasting_tier(self, worker_id: str | None, tokens: int) -> str:
        """Return the first shared tier, or else host memory. Less than a chunk fits only a pool."""
        workers = [self.worker_named(worker_id)] if worker_id else self._everyone()
        tiers = [
            tier
            for each in workers
            if tokens >= each.info.chunk_tokens
            for tier in each.report.tiers
        ]
        shared = [tier for tier in tiers if tier not in OWN_TIERS]
        if shared:
            return shared[0]
        return HOST if HOST in tiers else POOL

    async def ask(
        self, job: Manage, worker_id: str | None = None, *, one_at_a_time: bool = False
    ) -> list[Json]:
        """Run the job on the named worker, or on all. A shared tier's rows are kept only once."""
        workers = [self.worker_named(worker_id)] if worker_id else self._everyone()
        if one_at_a_time:
            answers = await self._ask_in_turn(workers, job)
        else:
            answers = await asyncio.gather(*(self._ask_one(worker, job) for worker in workers))
        rows: dict[object, Json] = {}
        for row in itertools.chain.from_iterable(answers):
            identity = str([row.get(name) for name in _ROW_IDENTITY])
            rows.setdefault(identity, row)
        return list(rows.values())

    async def ask_with_peer(
        self, worker: Member, job: Manage, prompt: Prompt, places: list[Json]
    ) -> list[Json]:
        """Run the job on one worker, while a peer that holds more of the prompt offers it."""
        peer, tier = self._peer_with_more(worker, places)
        with contextlib.ExitStack() as cleanup:
            if peer is not None:
                ticket = peer.lend(secrets.token_hex(8), prompt, tier, cleanup)
                job = replace(job, prefix_ticket=ticket)
            return await self._ask_one(worker, job)

    def is_own(self, worker: Member, place: Json) -> bool:
        """Tell whether a place is that worker's. The workers of a host share its memory."""
        return self._keeper_of(place) == _keeper(worker, place["tier"])

    def _keeper_of(self, place: Json) -> str | None:
        worker = next((each for each in self.workers() if each.info.id == place["worker"]), None)
        return _keeper(worker, place["tier"]) if worker else place["worker"]

    def once_for_each_host(self, places: list[Json]) -> list[Json]:
        """Leave out the places that an earlier worker of the same host has named already."""
        keepers = {
            (each.info.id, HOST): _keeper(each, HOST, by_layout=False) for each in self.workers()
        }
        firsts: dict[object, Json] = {}
        for place in places:
            keeper = keepers.get((place["worker"], place["tier"]), place["worker"])
            firsts.setdefault((keeper, place["tier"], place["key"], place["bytes"]), place)
        return list(firsts.values())

    def _everyone(self) -> list[Member]:
        workers = self.workers()
        if not workers:
            raise ApiError(503, "Every worker has left the router.")
        return workers

    async def _ask_in_turn(self, workers: list[Member], job: Manage) -> list[list[Json]]:
        """Run the job on each worker in turn. One that fails does not keep it from the rest."""
        answers = []
        errors = []
        for worker in workers:
            try:
                answers.append(await self._ask_one(worker, job))
            except ApiError as error:
                errors.append(error)
        if errors:
            causes = " ".join(map(str, errors))
            rest = " The other workers did their part." if answers else ""
            raise ApiError(errors[0].status, causes + rest)
        return answers

    def _peer_with_more(self, worker: Member, places: list[Json]) -> tuple[Member | None, str]:
        def is_within_reach(place: Json) -> bool:
            return place["worker"] is None or self.is_own(worker, place)

        best = max(places, key=lambda each: (each["tokens"], is_within_reach(each)), default=None)
        if best is None or is_within_reach(best):
            return None, POOL
        alike = (each for each in self.workers() if each.info.scope == worker.info.scope)
        lenders = {each.info.id: each for each in alike if each.info.lends}
        return lenders.get(best["worker"]), best["tier"]  # it may have left since it was asked

    async def _ask_one(self, worker: Member, job: Manage) -> list[Json]:
        name = worker.info.id
        with worker.assign(replace(job, job=secrets.token_hex(8))) as assigned:
            try:
                event = await asyncio.wait_for(assigned.events.get(), ANSWER_TIMEOUT_S)
            except TimeoutError:
                raise ApiError(503, f"{name} failed: it did not answer.") from None
        if isinstance(event, Failed):
            raise ApiError(503, f"{name} failed: {event.reason}.")
        if not isinstance(event, Managed):
            raise ApiError(503, f"{name} failed: it answered with {type(event).__name__}.")
        if event.refusal:
            raise ApiError(409, f"{name} refused: {event.refusal.rstrip('.')}.")
        return event.rows


def _keeper(worker: Member, tier: str, *, by_layout: bool = True) -> str:
    """Name whoever keeps the entries that a worker sees in its pool or its host memory."""
    use = worker.report.tiers.get(tier)
    if use is None or not use.owner:
        return worker.info.id
    return use.owner + (worker.info.layout if by_layout else "")


def most_tokens(places: list[Json]) -> int:
    """Return the length of the longest prefix that any of the places holds."""
    return max((place["tokens"] for place in places), default=0)


def entry_tokens(worker: Member, tier: str) -> int:
    """Return the tokens in one entry of the tier: a block in the pool, and a chunk below it."""
    return worker.info.block_tokens if tier == POOL else worker.info.chunk_tokens


def whole_entries(prompt: Prompt, tokens: int, worker: Member, tier: str) -> tuple[Prompt, int]:
    """Cut the prompt to the tier's whole entries within its first `tokens`, and count their tokens.

    With a drafter the prompt also keeps the lookahead, which names the last entry.
    """
    scope = worker.info.scope
    known = min(tokens + scope.lookahead, len(prompt.tokens))
    count = scope.named_tokens(known, entry_tokens(worker, tier))
    return replace(prompt, tokens=prompt.tokens[: count + scope.lookahead]), count
