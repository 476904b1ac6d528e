"""SGLang's pages in our tiers, sealed and within a budget."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.huggingface import identity
from kvfabric.cache.catalog import Label
from kvfabric.cache.executor import REST_S
from kvfabric.cache.index import Selection
from kvfabric.cache.options import cache_options_from
from kvfabric.cache.scanning import scan
from kvfabric.cache.sealing import Damaged
from kvfabric.cache.store import Store, TierFull
from kvfabric.kv.keys import Key, Scope, bound_key

log = logging.getLogger(__name__)

SCAN_CHECK_S = 30.0
_UNSUPPORTED = ("interface_v1", "should_split_heads", "unified_suffixes", "kv_sharded_store")


class KVFabricStorage(HiCacheStorage):
    """Stores SGLang's KV pages in kvfabric's shared tiers, as a HiCache storage backend.

    SGLang calls it from several threads of its own, where it may block. A tier's fault is a miss.
    Users name this class and its module in their configuration, so neither may move.
    """

    def __init__(self, config: Any, _: object = None) -> None:
        extra = config.extra_config or {}
        for name in _UNSUPPORTED:
            if extra.get(name) or getattr(config, name, None):
                raise UsageError(f"KVFabricStorage does not support SGLang's {name}")
        self._config = config
        self._tenant = extra.get("tenant")
        self._named = extra.get("weights_revision") or os.environ.get("KVFABRIC_WEIGHTS_REVISION")
        self._stores = cache_options_from(extra, host_cache=0).stores()
        if not self._stores:
            raise UsageError('KVFabricStorage needs "disk_cache", "redis" or "s3" in its config')
        self._resting_until = dict.fromkeys(self._stores, 0.0)
        threading.Thread(target=_keep_scanning, args=[weakref.ref(self)], daemon=True).start()

    def register_mem_pool_host(self, pool: Any) -> None:
        """Learn the pages' format from SGLang's host pool. SGLang calls this first."""
        super().register_mem_pool_host(pool)
        page = pool.get_dummy_flat_data_page()
        self._dtype = str(page.dtype).removeprefix("torch.")
        name, revision = identity(self._config.model_name, named=self._named)
        self._scope = Scope(model=name, revision=revision, dtype=self._dtype, tenant=self._tenant)
        self._page_bytes = page.nbytes
        self._root = self._scope.root()
        self._layout = _layout_of(self._config, pool, page.nbytes)

    def _key(self, page_hash: str) -> Key:
        return bound_key(self._root, f"{self._layout}\0{page_hash}")

    def _healthy_stores(self) -> Iterator[Store]:
        return (store for store in self._stores if self._resting_until[store] < time.monotonic())

    @contextlib.contextmanager
    def _fault_as_miss(self, store: Store) -> Iterator[None]:
        """Log a tier's error and go on. Unless it is damage or lack of room, the tier rests."""
        try:
            yield
        except (Damaged, TierFull) as error:
            log.warning("the %s tier: %s", store.name, error)
        except Exception as error:
            log.warning("the %s tier failed: %s", store.name, describe(error))
            self._resting_until[store] = time.monotonic() + REST_S

    def exists(self, key: str) -> bool:
        """Return whether any tier has the page with this hash."""
        for store in self._healthy_stores():
            with self._fault_as_miss(store):
                if store.held(store.names_of([self._key(key)])):
                    return True
        return False

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        """Read a page from the fastest tier into `target_location` and return it, or None."""
        for store in self._healthy_stores():
            with self._fault_as_miss(store):
                entry = next(iter(store.held(store.names_of([self._key(key)]))), None)
                if entry is not None and entry.codec != "int8":
                    target = target_location
                    if target is None:
                        target = self.mem_pool_host.get_dummy_flat_data_page()
                    store.read(entry, _bytes_of(target).data)
                    return target
        return None

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> Any:
        """Read each page as `get` does, and mark them all as reused."""
        targets = target_locations or [None] * len(keys)
        pages = [self.get(key, target) for key, target in zip(keys, targets, strict=True)]
        for store in self._healthy_stores():
            with self._fault_as_miss(store):
                names = store.names_of([self._key(key) for key in keys])
                store.touch(names, self._page_bytes, hit=True)
        return pages

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        """Store one page, and return whether any tier has it now."""
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        """Store consecutive pages in every tier, and return whether any tier has them all now."""
        our_keys = [self._key(key) for key in keys]
        is_stored = False
        for store in self._healthy_stores():
            with self._fault_as_miss(store):
                self._write_pages(store, our_keys, values)
                is_stored = True
        return is_stored

    def _write_pages(self, store: Store, keys: list[Key], pages: list[torch.Tensor]) -> None:
        parent = self._root
        end = 0
        for key, page in zip(keys, pages, strict=False):
            end += self.mem_pool_host.page_size
            if not store.held(store.names_of([key])):
                label = Label(key, parent, key, self._scope, b"", end, time.time())
                data = _bytes_of(page.contiguous()).data
                store.write(label, self._layout, self._dtype, [data])
            parent = key
        store.touch(store.names_of(keys), self._page_bytes, hit=False)

    def _scan(self) -> None:
        for store in self._healthy_stores():
            with self._fault_as_miss(store):
                scan(store)

    def clear(self) -> None:
        """Delete the pages of this model and tenant from every tier, and leave the others."""
        for store in self._healthy_stores():
            with self._fault_as_miss(store):
                while store.sync().state().is_scanning:
                    scan(store)
                    time.sleep(0.05)
                of_model = Selection(model=store.number_of(self._scope.model))
                for names in store.index.selected(of_model, batch=1000):
                    labels = filter(None, map(store.label_of, names))
                    keys = [label.key for label in labels if label.scope == self._scope]
                    store.delete(store.names_of(keys))


def _keep_scanning(storage: "weakref.ref[KVFabricStorage]") -> None:
    """Scan the tiers whenever that is due, for as long as SGLang keeps the backend."""
    while (backend := storage()) is not None:
        backend._scan()
        del backend
        time.sleep(SCAN_CHECK_S)


def _layout_of(config: Any, pool: Any, page_bytes: int) -> str:
    """Name the pages' format. The text is hashed into each stored key, so it must not change."""
    shape = f"{pool.layout}, {pool.page_size} tokens, {page_bytes} bytes"
    ranks = "every rank" if config.is_rank_replicated else f"rank {config.tp_rank}/{config.tp_size}"
    other_splits = [
        (config.pp_rank, config.pp_size),
        (config.attn_cp_rank, config.attn_cp_size),
        (config.dcp_rank, config.dcp_size),
    ]
    return f"sglang: {shape}, {ranks}, {other_splits}"


def _bytes_of(page: torch.Tensor) -> Any:
    return page.view(-1).view(torch.uint8).numpy()
