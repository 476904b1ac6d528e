"""The least that a load or a save has to do in each tier, done without the cache."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvfabric.bench.cache.pool import BenchPool
from kvfabric.cache.backends.tier import Tier
from kvfabric.cache.copier import SlabCopier, tables_for
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.format.sealing import cut_up
from kvfabric.control.ranks import Part
from kvfabric.transports import Endpoint, allocate

_TAG_BYTES = 16
_NONCE = bytes(12)


class TierLimit(Protocol):
    """Each call moves one prompt's bytes, and blocks until they have arrived."""

    name: str

    def save(self) -> None:
        """Move them away from the pool."""

    def load(self) -> None:
        """Move them back."""


class MappedCopy:
    """Reads the same spans as the host tier, over the lane `shm:mapped`."""

    name = "shm:mapped, on the same spans"

    def __init__(self, pool: BenchPool, form: Form, copier: SlabCopier, endpoint: Endpoint) -> None:
        self._pool = pool
        self._form = form
        self._copier = copier
        ours, other = endpoint.register(pool.memory), endpoint.register(allocate(pool.shape.size))
        self._upwards = endpoint.connect(other.descriptor, ours)
        self._downwards = endpoint.connect(ours.descriptor, other)

    def _copy(self, *, to_pool: bool) -> None:
        shape = self._pool.shape
        part = Part(0, shape.tokens, list(range(0, shape.size, self._form.chunk_bytes)))
        tables = tables_for(part, [self._pool.table], self._form)
        (spans,) = self._copier.spans(part, tables, to_pool=to_pool)
        (self._upwards if to_pool else self._downwards).read(spans).wait()

    def save(self) -> None:
        self._copy(to_pool=False)

    def load(self) -> None:
        self._copy(to_pool=True)


class PinnedCopy:
    """Makes one contiguous copy between the GPU and pinned memory."""

    name = "one pinned copy"

    def __init__(self, pool: BenchPool) -> None:
        import cupyx  # type: ignore[import-not-found, import-untyped, unused-ignore]

        self._pool = pool
        self._pinned = cupyx.empty_pinned(pool.shape.size, np.uint8)

    def save(self) -> None:
        self._pool.memory.get(out=self._pinned)
        self._pool.synchronize()

    def load(self) -> None:
        self._pool.memory.set(self._pinned)
        self._pool.synchronize()


class _InParallel:
    """The base of limits that move each chunk of a buffer in host memory on some thread."""

    def __init__(self, buffer: memoryview, form: Form, threads: int) -> None:
        self._chunks = cut_up(buffer, [form.chunk_bytes] * (len(buffer) // form.chunk_bytes))
        self._layer_bytes = form.content().layer_bytes
        self._threads = ThreadPoolExecutor(threads)

    def _for_each_chunk(self, move: Callable[[int], object]) -> None:
        list(self._threads.map(move, range(len(self._chunks))))


class FilesAndCipher(_InParallel):
    """Reads and decrypts files into host memory on all cores, or encrypts and writes them."""

    name = "the files and the cipher, on all cores"

    def __init__(self, buffer: memoryview, form: Form, tier: Tier) -> None:
        super().__init__(buffer, form, tier.parallel_calls)
        self._folder = Path(tier.place)
        self._cipher = AESGCM(os.urandom(32))
        self._per_thread = threading.local()

    def _sealed(self, layer: memoryview) -> memoryview:
        if not hasattr(self._per_thread, "buffer"):
            self._per_thread.buffer = memoryview(bytearray(max(self._layer_bytes) + _TAG_BYTES))
        buffer: memoryview = self._per_thread.buffer
        return buffer[: len(layer) + _TAG_BYTES]

    def _write(self, chunk: int) -> None:
        path = self._folder / f"limit-{chunk}"
        path.unlink(missing_ok=True)  # Some file systems flush a file that was truncated.
        with path.open("wb") as file:
            for layer in cut_up(self._chunks[chunk], self._layer_bytes):
                self._cipher.encrypt_into(_NONCE, layer, None, self._sealed(layer))
                file.write(self._sealed(layer))

    def _read(self, chunk: int) -> None:
        with open(self._folder / f"limit-{chunk}", "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            for layer in cut_up(self._chunks[chunk], self._layer_bytes):
                file.readinto(self._sealed(layer))
                self._cipher.decrypt_into(_NONCE, self._sealed(layer), None, layer)

    def save(self) -> None:
        self._for_each_chunk(self._write)

    def load(self) -> None:
        self._for_each_chunk(self._read)


class StoreClient(_InParallel):
    """Uploads and downloads whole values with the store's own client, and encrypts nothing."""

    name = "its client, in parallel"

    def __init__(self, buffer: memoryview, form: Form, tier: Tier) -> None:
        super().__init__(buffer, form, tier.parallel_calls)
        self._tier = tier

    def save(self) -> None:
        self._for_each_chunk(lambda at: self._tier.put(f"limit-{at}", [self._chunks[at]]))

    def _download(self, chunk: int) -> None:
        with self._tier.reading(f"limit-{chunk}", len(self._chunks[chunk])) as read_next:
            for size in self._layer_bytes:
                read_next(size)

    def load(self) -> None:
        self._for_each_chunk(self._download)
