"""SGLang's pages in our tiers, sealed and within a budget."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.huggingface import identity
from kvfabric.cache.catalog import Label
from kvfabric.cache.executor import REST_S
from kvfabric.cache.options import cache_options_from
from kvfabric.cache.sealing import Damaged
from kvfabric.cache.store import Store, TierFull
from kvfabric.kv.keys import Key, Scope, bound_key

log = logging.getLogger(__name__)

REFRESH_S = 30.0
_UNSUPPORTED = ("interface_v1", "should_split_heads", "unified_suffixes", "kv_sharded_store")


class KVFabricStorage(HiCacheStorage):
    """SGLang calls it from threads of its own, so it may block. A fault is a miss."""

    def __init__(self, config: Any, _: object = None) -> None:
        extra = config.extra_config or {}
        for name in _UNSUPPORTED:
            if extra.get(name) or getattr(config, name, None):
                raise UsageError(f"KVFabricStorage does not support SGLang's {name}")
        self._config, self._tenant = config, extra.get("tenant")
        self._stores = cache_options_from(extra, host_cache=0).stores()
        if not self._stores:
            raise UsageError('KVFabricStorage needs "disk_cache" or "redis" in its extra config')
        self._resting_until = dict.fromkeys(self._stores, 0.0)
        self._next_refresh = 0.0

    def register_mem_pool_host(self, pool: Any) -> None:
        super().register_mem_pool_host(pool)
        config, page = self._config, pool.get_dummy_flat_data_page()
        self._dtype = str(page.dtype).removeprefix("torch.")
        name, revision = identity(config.model_name)
        self._scope = Scope(model=name, revision=revision, dtype=self._dtype, tenant=self._tenant)
        ranks = (
            "every rank" if config.is_rank_replicated else f"rank {config.tp_rank}/{config.tp_size}"
        )
        splits = [(config.pp_rank, config.pp_size), (config.attn_cp_rank, config.attn_cp_size)]
        splits.append((config.dcp_rank, config.dcp_size))
        shape = f"{pool.layout}, {pool.page_size} tokens, {page.nbytes} bytes"
        self._layout = f"sglang: {shape}, {ranks}, {splits}"
        self._root = self._scope.root()

    def _key(self, page_hash: str) -> Key:
        return bound_key(self._root, f"{self._layout}\0{page_hash}")

    def _usable(self) -> Iterator[Store]:
        return (store for store in self._stores if self._resting_until[store] < time.monotonic())

    @contextlib.contextmanager
    def _trying(self, store: Store) -> Iterator[None]:
        try:
            yield
        except (Damaged, TierFull) as error:
            log.warning("the %s tier: %s", store.name, error)
        except Exception as error:
            log.warning("the %s tier failed: %s", store.name, describe(error))
            self._resting_until[store] = time.monotonic() + REST_S

    def exists(self, key: str) -> bool:
        for store in self._usable():
            with self._trying(store):
                if store.open(self._key(key)):
                    return True
        return False

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        for store in self._usable():
            with self._trying(store):
                if (entry := store.open(self._key(key))) and entry.header.codec != "int8":
                    target = target_location
                    if target is None:
                        target = self.mem_pool_host.get_dummy_flat_data_page()
                    _bytes_of(target)[:] = np.frombuffer(store.read(entry, 0), np.uint8)
                    return target
        return None

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> Any:
        targets = target_locations or [None] * len(keys)
        pages = [self.get(key, target) for key, target in zip(keys, targets, strict=True)]
        for store in self._stores:
            store.touch([self._key(key) for key in keys], hit=True)
        return pages

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        """The pages follow one another."""
        if time.monotonic() > self._next_refresh:
            self._next_refresh = time.monotonic() + REFRESH_S
            self._refresh()
        ours, is_stored = [self._key(key) for key in keys], False
        for store in self._usable():
            with self._trying(store):
                for at, (key, parent, page) in enumerate(
                    zip(ours, [self._root, *ours], values, strict=False)
                ):
                    if not store.open(key):
                        end = (at + 1) * self.mem_pool_host.page_size
                        label = Label(key, parent, key, self._scope, b"", end, time.time())
                        store.write(
                            label, self._layout, self._dtype, [_bytes_of(page.contiguous()).data]
                        )
                store.touch(ours, hit=False)
                is_stored = True
        return is_stored

    def _refresh(self) -> None:
        for store in self._usable():
            with self._trying(store):
                store.refresh()

    def clear(self) -> None:
        """Only this model's and this tenant's pages."""
        self._refresh()
        for store in self._usable():
            with self._trying(store):
                entries = list(store.entries.items())
                store.delete(key for key, e in entries if e.header.label.scope == self._scope)


def _bytes_of(page: torch.Tensor) -> Any:
    return page.view(-1).view(torch.uint8).numpy()
