"""Entries whose bytes follow from their keys."""

import hashlib

from kvfabric.cache.catalog import Chain
from kvfabric.cache.options import CacheOptions
from kvfabric.kv.keys import Scope

SECRET = "a secret for the tests alone"
LAYOUT, LAYERS, LAYER_BYTES = "a test's layout", 3, 4096
ENTRY_BYTES = LAYERS * LAYER_BYTES + 600  # at most, with its header


def chain(name, chunks=1, tenant=None):
    scope = Scope(model="m", revision="r", dtype="bfloat16", tenant=tenant)
    return Chain(scope, [name, *range(16 * chunks - 1)], 16, LAYOUT)


def layers_of(key, size=LAYER_BYTES):
    return [hashlib.shake_128(key + bytes([layer])).digest(size) for layer in range(LAYERS)]


def write(store, prefix, size=LAYER_BYTES):
    for index, key in enumerate(prefix.keys):
        store.write(prefix.label(index), LAYOUT, "bfloat16", layers_of(key, size))
    store.touch(prefix.keys, hit=False)


def read(store, key):
    entry = store.open(key)
    return entry and [bytes(store.read(entry, layer)) for layer in range(LAYERS)]


def held(store, prefix):
    return sum(read(store, key) == layers_of(key) for key in prefix.keys)


def disk(folder, **options):
    return CacheOptions(host_cache=0, disk_cache=str(folder), **options).stores()[0]
