"""SGLang's HiCache storage interface, on top of kvfabric's tiers."""

import dataclasses
import difflib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)
from sglang.srt.runtime_context import get_context

from kvfabric.base import settings
from kvfabric.base.errors import UsageError
from kvfabric.base.event_loop import EventLoop
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.opening import open_stores
from kvfabric.cache.store.store import Store
from kvfabric.engines.sglang import metrics
from kvfabric.engines.sglang.clearing import Clears
from kvfabric.engines.sglang.identity import scope_of
from kvfabric.engines.sglang.paged.cache import PagedCache
from kvfabric.engines.sglang.paged.planes import Slots
from kvfabric.engines.sglang.paged.runs import PagedForm, Pages
from kvfabric.engines.sglang.plugin import is_watching
from kvfabric.engines.sglang.pools import form_of
from kvfabric.engines.sglang.weights import WEIGHTS
from kvfabric.kv.identity.weights import is_private
from kvfabric.kv.keys import Scope

_UNSUPPORTED = ("should_split_heads", "unified_suffixes", "unified_pool_plans", "kv_sharded_store")


@dataclasses.dataclass(frozen=True)
class BackendOptions:
    """The backend's settings. docs/sglang.md says what they mean."""

    cache: CacheOptions
    tenant: str | None = None
    weights_revision: str | None = None


def _options_in(extra: dict[str, Any]) -> BackendOptions:
    """Refuse what looks like one of our settings, but is none. The rest may be SGLang's own."""
    names = [field.name for field in settings.fields_of(BackendOptions)]
    for name in extra.keys() - set(names):
        spelling = name.lower().replace("-", "_").removeprefix("kvfabric_")
        for meant in difflib.get_close_matches(spelling, names, n=1, cutoff=0.65):
            raise UsageError(f"KVFabricStorage has no setting {name!r}. Did you mean {meant!r}?")
    tenant = extra.get("tenant")
    if tenant is not None and not (isinstance(tenant, str) and tenant.strip()):
        raise UsageError(f"KVFabricStorage's tenant must be a name, and {tenant!r} is none")
    values = settings.read(BackendOptions, "KVFabricStorage", extra, no_variable=["tenant"])
    return settings.build(BackendOptions, {"host_cache": 0} | values)


class KVFabricStorage(HiCacheStorage):
    """Stores the pages of SGLang's host pools in kvfabric's tiers, as a HiCache storage backend.

    SGLang calls it from several threads of its own, where it may block. A tier's fault is a miss.
    Users name this class and its module in their configuration, so neither may move.
    """

    rank_keyed_mha_drafts = True

    def __init__(self, config: Any, _: object = None) -> None:
        extra = config.extra_config or {}
        options = _options_in(extra)
        for name in _UNSUPPORTED:
            if extra.get(name) or getattr(config, name, None):
                raise UsageError(f"KVFabricStorage does not support SGLang's {name}")
        if get_context().is_config_namespace_published("model") and not is_watching():
            raise UsageError(
                "KVFabricStorage would not notice a weight update, because its SGLang plug-in is "
                "not at work. Install kvfabric with pip. If you set SGLANG_PLUGINS, name it there."
            )
        stores = open_stores(options.cache)
        if not stores:
            raise UsageError('KVFabricStorage needs "disk_cache", "redis" or "s3" in its config')
        # SGLang reads this next, to choose the zero-copy calls.
        extra.setdefault("interface_v1", 1)
        self._config = config
        self._tenant = options.tenant
        self._named = options.weights_revision
        self._chunk_tokens = options.cache.chunk_tokens
        self._forms: dict[str, PagedForm] = {}
        self._loop = loop = EventLoop()
        self._cache = cache = loop.run(_open(stores))
        self._clears = Clears(lambda scope: loop.submit(cache.clear(scope)))
        self._loop.spawn(self._cache.run())
        if config.enable_storage_metrics:
            self._loop.spawn(metrics.publish(self._cache, config))
        self._stop = weakref.finalize(self, _stop, self._loop)
        self._stop.atexit = False

    def close(self) -> None:
        """End the backend's threads. SGLang calls this when it detaches the backend."""
        self._stop()

    # ---- pools and names ----

    def register_mem_pool_host(self, pool: Any) -> None:
        """Learn where the KV pages lie. SGLang calls this first."""
        super().register_mem_pool_host(pool)
        self.register_mem_host_pool_v2(pool, PoolName.KV)
        dtype = self._forms[PoolName.KV].dtype
        self._first_scope = scope_of(self._config, pool, dtype, self._named, self._tenant)

    def register_mem_host_pool_v2(self, pool: Any, name: str) -> None:
        """Learn of a pool, such as that of a sliding window, a recurrent state or an indexer."""
        super().register_mem_host_pool_v2(pool, name)
        self._forms[name] = form_of(self._config, name, pool, self._chunk_tokens)

    @property
    def _scope(self) -> Scope:
        return self._clears.usable(WEIGHTS.scope(self._first_scope, self._named))

    @property
    def requires_rank_local_backup(self) -> bool:
        """SGLang has one rank store latent KV for all, but no other finds it in a private scope."""
        return is_private(self._scope.revision)

    def _pages(self, name: str, keys: Sequence[str], extra_info: Any = None) -> Pages:
        before = extra_info and extra_info.prefix_keys
        return Pages(self._forms[name], self._scope, keys, before or ())

    def _slots(self, pages: Pages, host_indices: Any) -> Slots:
        size = pages.form.page_tokens
        if len(host_indices) != len(pages) * size:
            raise UsageError(f"{len(host_indices)} host indices do not fit {len(pages)} pages")
        return np.asarray(host_indices[::size].cpu(), np.int64) // size

    # ---- finding ----

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """Count the leading KV pages that the tiers hold."""
        return self._count_held(PoolName.KV, keys)

    def _count_held(self, name: str, keys: list[str]) -> int:
        return self._loop.run(self._cache.count_held(self._pages(name, keys)))

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        """Find the prefixes whose KV is held, together with all that the other pools need."""
        held = keys[: self.batch_exists(keys)]
        hits = {PoolName.KV: len(held)}
        can_end = np.ones(len(held), bool)
        for transfer in pool_transfers or ():
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:  # That never limits a hit.
                its_ends = self._possible_ends(transfer, held)
                hits[transfer.name] = int(np.flatnonzero(its_ends).max(initial=-1)) + 1
                can_end &= its_ends
        lengths = (np.flatnonzero(can_end) + 1).tolist()
        return PoolTransferResult(max(lengths, default=0), hits, lengths)

    def _possible_ends(self, transfer: Any, keys: list[str]) -> NDArray[np.bool_]:
        """Tell for each page whether one pool has what a prefix needs that ends with it."""
        positions = np.arange(len(keys))
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return positions < self._count_held(transfer.name, keys)
        window = len(transfer.keys or ()) or 1
        is_known = self._loop.run(self._cache.each_known(self._pages(transfer.name, keys), window))
        last_gap = np.maximum.accumulate(np.where(is_known, -window, positions))
        return np.asarray(positions - last_gap >= window)

    # ---- moving pages to and from the pools ----

    def _load(self, name: str, keys: list[str], host_indices: Any) -> list[bool]:
        pages = self._pages(name, keys)
        count = self._loop.run(self._cache.load(pages, self._slots(pages, host_indices)))
        return [True] * count + [False] * (len(keys) - count)

    def _save(self, name: str, keys: list[str], host_indices: Any, extra_info: Any) -> list[bool]:
        pages = self._pages(name, keys, extra_info)
        slots = self._slots(pages, host_indices)
        return [self._loop.run(self._cache.save(pages, slots))] * len(keys)

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Read KV pages into the host pool, up to the first that fails."""
        return self._load(PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Store consecutive KV pages from the host pool in every tier."""
        return self._save(PoolName.KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        """Do what `batch_get_v1` does, for each pool that is named."""
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in filter(lambda each: each.keys, transfers):
            results[each.name] += self._load(each.name, each.keys, each.host_indices)
        return results

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        """Do what `batch_set_v1` does, for each pool that is named."""
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in filter(lambda each: each.keys, transfers):
            results[each.name] += self._save(each.name, each.keys, each.host_indices, extra_info)
        return results

    def clear(self) -> None:
        """Delete the pages of these weights and this tenant from every tier, and no others."""
        self._clears.clear(WEIGHTS.scope(self._first_scope, self._named))

    # ---- SGLang's older calls, which pass each page as a flat tensor ----

    def _flat_pages(self, keys: list[str], rows: NDArray[np.uint8]) -> Pages:
        """Take an array with a row for each page as a pool of its own."""
        form = self._forms[PoolName.KV]
        ends = np.cumsum([plane.shape[1] for plane in form.planes])
        planes = np.split(rows, ends, axis=1)[:-1]
        return Pages(dataclasses.replace(form, planes=planes), self._scope, keys)

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> Any:
        """Return each page in its target or in a new tensor, or else None."""
        rows = np.empty((len(keys), self._forms[PoolName.KV].page_bytes), np.uint8)
        pages: list[Any] = []
        while len(pages) < len(keys):
            rest = self._flat_pages(keys[len(pages) :], rows)
            for row in rows[: self._loop.run(self._cache.load(rest, np.arange(len(rest))))]:
                target = target_locations[len(pages)] if target_locations else None
                pages.append(
                    self.mem_pool_host.get_dummy_flat_data_page() if target is None else target
                )
                _bytes_of(pages[-1])[:] = row
            pages.append(None)
        return pages[: len(keys)]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        """Store consecutive pages in every tier, and return whether any tier has them all now."""
        rows = np.array([_bytes_of(page.contiguous()) for page in values], np.uint8)
        rows = rows.reshape(len(keys), self._forms[PoolName.KV].page_bytes)
        return self._loop.run(self._cache.save(self._flat_pages(keys, rows), np.arange(len(keys))))

    def exists(self, key: str) -> bool:
        """Return whether any tier has the page with this hash."""
        return self.batch_exists([key]) == 1

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        """Read a page from the fastest tier into `target_location` and return it, or None."""
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        """Store one page, and return whether any tier has it now."""
        return self.batch_set([key], [value])


async def _open(stores: list[Store]) -> PagedCache:
    return PagedCache(stores)


def _stop(loop: EventLoop) -> None:
    """The garbage collector may call this on the loop itself, so it waits for nothing."""
    loop.submit(loop.cancel_tasks()).add_done_callback(lambda _: loop.post(loop.loop.stop))


def _bytes_of(page: Any) -> Any:
    return page.view(-1).view(torch.uint8).numpy()
