"""Entries whose bytes follow from their keys."""

import hashlib

from kvfabric.cache.format.chunks import Chain
from kvfabric.cache.format.sealing import Header, cut_up
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.index import IndexPlace, Selection, open_index
from kvfabric.cache.store.opening import open_stores
from kvfabric.cache.store.scan import scan
from kvfabric.kv.keys import Scope

SECRET = "a secret for the tests alone"
LAYOUT, LAYERS, LAYER_BYTES = "a test's layout", 3, 4096
ENTRY_BYTES = LAYERS * LAYER_BYTES + 600  # at most, with its header


def chain(name, chunks=1, tenant=None):
    scope = Scope(model="m", revision="r", dtype="bfloat16", tenant=tenant)
    return Chain(scope, [name, *range(16 * chunks - 1)], 16, LAYOUT)


def branch(prefix, name, chunks):
    return Chain(prefix.scope, [*prefix.tokens, *chain(name, chunks).tokens], 16, LAYOUT)


def layers_of(key, size=LAYER_BYTES):
    return [hashlib.shake_128(key + bytes([layer])).digest(size) for layer in range(LAYERS)]


def write(store, prefix, size=LAYER_BYTES):
    for index, key in enumerate(prefix.keys):
        store.write(prefix.label(index), LAYOUT, "bfloat16", layers_of(key, size))
    store.touch(store.names_of(prefix.keys), ENTRY_BYTES, hit=False)


def entry_of(store, key):
    return next(iter(store.held(store.names_of([key]))), None)


def read(store, key, size=LAYER_BYTES):
    entry, into = entry_of(store, key), memoryview(bytearray(LAYERS * size))
    return entry and [bytes(each) for each in cut_up(into, store.read(entry, into).layer_bytes)]


def indexed(store):
    batches = store.index.selected(Selection(), 1000)
    return {store.label_of(name).key for names in batches for name in names}


def layouts_in(store):
    return {
        store.records.read(name, Header)[0].layout for name in store.names_of([*indexed(store)])
    }


def held(store, prefix):
    return sum(read(store, key) == layers_of(key) for key in prefix.keys)


def disk(folder, **options):
    (store,) = open_stores(CacheOptions(host_cache=0, disk_cache=str(folder), **options))
    scan(store)
    return store


def open_in_step(barrier, folder, epochs, with_a_file):
    """Runs in a new process, which starts sooner if it imports only this module."""
    for epoch in range(epochs):
        barrier.wait()
        with_a_file.put(open_index(IndexPlace(folder), str(epoch))[1] is not None)
