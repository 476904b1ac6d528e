"""Timing a worker's real saves and loads in each tier, in turns with the tier's limit."""

import asyncio
import contextlib
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from kvfabric.base.errors import KVFabricError
from kvfabric.base.folders import folders_named, join_folders
from kvfabric.base.sizes import GIB
from kvfabric.bench.cache import limits
from kvfabric.bench.cache.pool import BenchPool, Shape
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.backends.redis import RedisTier
from kvfabric.cache.backends.s3 import S3Tier
from kvfabric.cache.backends.tier import Tier
from kvfabric.cache.cache import Cache
from kvfabric.cache.copier import SlabCopier, tables_for
from kvfabric.cache.format.chunks import Form, form_of_ranks
from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.host_store import HOST, HostStore
from kvfabric.cache.store.index import IndexPlace
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Store
from kvfabric.control.ranks import Part
from kvfabric.handoff.agent import KVAgent
from kvfabric.kv.keys import Scope
from kvfabric.transports import Endpoint
from kvfabric.transports.events import fence_now

CHUNK_TOKENS = CacheOptions.chunk_tokens
WARM_UPS = 2
_HEADER_BYTES = 8192
_COLD = "disk-cold"
_REMOTE_TIERS: dict[str, type[Tier]] = {"redis": RedisTier, "s3": S3Tier}


class CachePlan(NamedTuple):
    """What to measure."""

    shape: Shape
    device: str
    runs: int
    places: dict[str, str | None]
    """Gives each tier's folders or URL. The disk's is None for a temporary folder."""


class TierRow(msgspec.Struct):
    """The medians for one direction of one tier."""

    tier: str
    direction: str
    gb_per_s: float
    limit_gb_per_s: float
    verified: bool
    limit: str
    python_ms_per_gib: float
    """The CPU time of the worker's event loop."""


class _Sample(NamedTuple):
    seconds: float
    loop_seconds: float
    limit_seconds: float


def race(plan: CachePlan, on_step: Callable[[str, int], None]) -> list[TierRow]:
    """Measure each tier by itself. Nothing that the tiers hold already is read or changed."""
    for tier, place in plan.places.items():
        if place is not None and tier in _REMOTE_TIERS:
            _REMOTE_TIERS[tier](place, "check")  # Refuses a wrong URL before anything slow.

    async def measure_all() -> list[TierRow]:
        pool = BenchPool(plan.shape, plan.device)
        rows = []
        for tier, place in plan.places.items():
            async with _runs_in(pool, plan, tier, place) as runs:
                for run in range(WARM_UPS + plan.runs):
                    on_step(tier, len(plan.places) * (WARM_UPS + plan.runs))
                    await runs.run(run)
                rows += runs.rows()
        return rows

    return asyncio.run(measure_all())


@contextlib.asynccontextmanager
async def _runs_in(
    pool: BenchPool, plan: CachePlan, tier: str, place: str | None
) -> AsyncIterator["_TierRuns"]:
    async with contextlib.AsyncExitStack() as cleanup:
        parents = folders_named(place) if place and tier == "disk" else [tempfile.gettempdir()]
        folders = [
            Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=each))) for each in parents
        ]
        agent = KVAgent(pool.layers, block_axis=0, token_axis=1, loop=asyncio.get_running_loop())
        await cleanup.enter_async_context(agent)
        form = form_of_ranks("bench", agent, CHUNK_TOKENS)
        # The budget has room for one prompt, so each save evicts the one before it.
        budget = plan.shape.size + plan.shape.tokens // CHUNK_TOKENS * _HEADER_BYTES
        store = _open_store(tier, place, folders, budget)
        cleanup.callback(_empty, store.tier)
        scan(store)
        cache = Cache(CacheOptions(), [store], form, lambda *_: None)
        cleanup.callback(cache.tiers[tier].close)
        copier = SlabCopier(agent, form, cache.slab.memory)
        limit: limits.TierLimit
        if tier == HOST and plan.device == "cuda":
            limit = limits.PinnedCopy(pool)
        elif tier == HOST:
            limit = limits.MappedCopy(
                pool, form, copier, cleanup.enter_context(Endpoint("shm:mapped"))
            )
        elif tier == "disk":
            limit = limits.DrivesOrCipher(form, pool.shape.size, folders)
        else:
            limit = limits.StoreClient(form, pool.shape.size, store.tier)
        yield _TierRuns(pool, cache, copier, limit, folders)


def _open_store(tier: str, place: str | None, folders: list[Path], budget: int) -> Store:
    if tier == HOST:
        return HostStore(budget)
    seal = Seal(secrets.token_hex(32))  # A secret of its own gives it a namespace of its own.
    if place is not None and tier in _REMOTE_TIERS:
        values = _REMOTE_TIERS[tier](place, seal.namespace)
        return Store(tier, values, seal, budget, place=IndexPlace(folders[0]))
    disk = FolderTier(join_folders(list(map(str, folders))), seal.namespace)
    index_place = IndexPlace(folders[0], sees_all_writers=len(folders) == 1)
    return Store(tier, disk, seal, budget, place=index_place)


def _empty(tier: Tier) -> None:
    for name in set(tier.names()):
        tier.delete(name)


class _TierRuns:
    """One tier's runs. Each saves a new prompt, loads it into other blocks, and checks it."""

    def __init__(
        self,
        pool: BenchPool,
        cache: Cache,
        copier: SlabCopier,
        limit: limits.TierLimit,
        folders: list[Path],
    ) -> None:
        self._pool = pool
        self._cache = cache
        self._form: Form = cache.form
        self._copier = copier
        self._limit = limit
        self._folders = folders
        (self._tier,) = cache.tiers
        self._tokens = list(range(pool.shape.tokens))
        self._scope = Scope(model="bench", revision="", dtype=cache.form.content().dtype)
        self._samples: defaultdict[tuple[str, str], list[_Sample]] = defaultdict(list)
        self._is_verified = True

    async def run(self, number: int) -> None:
        self._scope = msgspec.structs.replace(self._scope, revision=str(number))
        self._pool.fill()
        await self._time(self._tier, "save", self._save, self._limit.save)
        self._pool.wipe()
        await self._time(self._tier, "load", self._load, self._limit.load)
        if isinstance(self._limit, limits.DrivesOrCipher):
            self._pool.wipe()
            for folder in self._folders:
                limits.drop_from_page_cache(folder.rglob("kv-*"))
            await self._time(_COLD, "load", self._load, partial(self._limit.load, cold=True))

    async def _time(
        self,
        tier: str,
        direction: str,
        ours: Callable[[], Awaitable[None]],
        limit: Callable[[], float],
    ) -> None:
        started, cpu_before = time.perf_counter(), time.thread_time()
        await ours()
        seconds, loop_seconds = time.perf_counter() - started, time.thread_time() - cpu_before
        if direction == "load":
            self._is_verified &= self._pool.holds_prompt()
        self._samples[tier, direction].append(_Sample(seconds, loop_seconds, limit()))

    async def _save(self) -> None:
        async def copy_out(part: Part) -> None:
            await self._copier.save(part, tables_for(part, [self._pool.table], self._form))

        await self._cache.save_behind(self._scope, self._tokens, copy_out, is_patient=True)
        await self._cache.flush()

    async def _load(self) -> None:
        found = await self._cache.find(self._scope, self._tokens, 0)
        if found.loading is None or found.loading.stop < len(self._tokens):
            raise KVFabricError(f"the {self._tier} tier did not keep the prompt. Is it full?")
        async for part in found.loading.parts(0):
            tables = tables_for(part, [self._pool.table], self._form)
            await self._copier.load(part, tables, fence_now(None, None))

    def rows(self) -> list[TierRow]:
        size = self._pool.shape.size
        rows = []
        for (tier, direction), samples in self._samples.items():
            seconds, loop_seconds, limit_seconds = map(
                median, zip(*samples[WARM_UPS:], strict=True)
            )
            row = TierRow(
                tier=tier,
                direction=direction,
                gb_per_s=size / seconds / 1e9,
                limit_gb_per_s=size / limit_seconds / 1e9,
                verified=self._is_verified,
                limit=self._limit.name,
                python_ms_per_gib=loop_seconds * 1e3 * GIB / size,
            )
            rows.append(row)
        return rows
