"""The least that a load or a save has to do in each tier, done without the cache."""

import contextlib
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvfabric.base import direct_io
from kvfabric.base.sizes import MIB
from kvfabric.bench.cache.pool import BenchPool
from kvfabric.cache.backends.tier import Tier
from kvfabric.cache.copier import SlabCopier, tables_for
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.format.sealing import cut_up
from kvfabric.control.ranks import Part
from kvfabric.transports import Endpoint, allocate

_NONCE = bytes(12)
_WAYS_TO_READ = (MIB, 32), (4 * MIB, 4), (4 * MIB, 16), (16 * MIB, 8)
"""A request's bytes, and how many each drive has at once."""
_WRITERS_A_DRIVE = 2, 16
_CIPHER_TRIES = 2

Item = TypeVar("Item")


class TierLimit(Protocol):
    """Each call tells how many seconds one prompt's bytes take at the least, by trying it."""

    name: str

    def save(self) -> float:
        """Move them away from the pool."""

    def load(self) -> float:
        """Move them back."""


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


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

    def save(self) -> float:
        return _timed(lambda: self._copy(to_pool=False))

    def load(self) -> float:
        return _timed(lambda: self._copy(to_pool=True))


class PinnedCopy:
    """Makes one contiguous copy between the GPU and pinned memory."""

    name = "one pinned copy"

    def __init__(self, pool: BenchPool) -> None:
        import cupyx  # type: ignore[import-not-found, import-untyped, unused-ignore]

        self._pool = pool
        self._pinned = cupyx.empty_pinned(pool.shape.size, np.uint8)

    def _copy(self, copy: Callable[[], object]) -> float:
        return _timed(copy) + _timed(self._pool.synchronize)

    def save(self) -> float:
        return self._copy(lambda: self._pool.memory.get(out=self._pinned))

    def load(self) -> float:
        return self._copy(lambda: self._pool.memory.set(self._pinned))


def _on_threads(count: int, work: Callable[[Item], object], items: Iterable[Item]) -> float:
    """Time that many threads over the items. Starting the threads is not timed."""
    queue = deque(items)
    starts: list[float] = []
    together = threading.Barrier(count, lambda: starts.append(time.perf_counter()))

    def take_turns(_: int) -> float:
        together.wait()
        while True:
            try:
                item = queue.popleft()
            except IndexError:
                return time.perf_counter()
            work(item)

    with ThreadPoolExecutor(count) as threads:
        return max(threads.map(take_turns, range(count))) - starts[0]


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    """Have the next read of each file come from its drive."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class DrivesOrCipher:
    """Tries the drives alone and the cipher alone, each in several ways, and takes each one's best.

    The slower of the two is the limit: a tier meets it only if the other costs no time at all.
    """

    name = "the slower of its drives, with raw direct I/O, and the cipher on all cores"

    def __init__(self, form: Form, size: int, folders: Sequence[Path]) -> None:
        memory = mmap.mmap(-1, size + direct_io.BLOCK, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory = memoryview(memory)
        pattern = os.urandom(MIB)  # A drive may be quicker with zeros.
        for start in range(0, size, MIB):
            self._memory[start : min(start + MIB, size)] = pattern[: size - start]
        chunks = size // form.chunk_bytes
        self._layers = cut_up(self._memory, list(form.content().layer_bytes) * chunks)
        self._drives = len(folders)
        count = chunks + -chunks % self._drives  # Each drive gets the same share.
        file_bytes = max(size // count // direct_io.BLOCK, 1) * direct_io.BLOCK
        parts = cut_up(self._memory, [file_bytes] * count)
        self._files = {folders[at % self._drives] / f"limit-{at}": parts[at] for at in range(count)}
        self._cipher = AESGCM(os.urandom(32))

    def save(self) -> float:
        """Writes are not synced, and neither are the tier's."""
        drives = min(map(self._write_files, _WRITERS_A_DRIVE))
        return max(drives, self._best_of_cipher(self._encrypt))

    def load(self, *, cold: bool = False) -> float:
        """Being `cold` matters only on a file system without direct I/O."""
        drives = min(self._read_files(*way, cold=cold) for way in _WAYS_TO_READ)
        return max(drives, self._best_of_cipher(self._decrypt))

    def _write_files(self, writers: int) -> float:
        def write(path: Path) -> None:
            with path.open("xb") as file:
                data = self._files[path]
                file.write(data[direct_io.write_blocks(file.fileno(), data) :])

        for path in self._files:
            path.unlink(missing_ok=True)
        return _on_threads(writers * self._drives, write, self._files)

    def _read_files(self, request_bytes: int, depth: int, *, cold: bool) -> float:
        if cold:
            drop_from_page_cache(self._files)
        with contextlib.ExitStack() as opened:
            requests = []
            for at, (path, data) in enumerate(self._files.items()):
                file = opened.enter_context(path.open("rb")).fileno()
                direct_io.set_direct(file, True)
                for start in range(0, len(data), request_bytes):
                    turn = at // self._drives, start  # The drives take turns, so all stay busy.
                    requests.append((turn, file, data[start : start + request_bytes], start))
            requests.sort(key=lambda request: request[0])
            return _on_threads(
                depth * self._drives,
                lambda request: direct_io.read_range(*request[1:], len(request[2])),
                requests,
            )

    def _best_of_cipher(self, work: Callable[[memoryview, bytearray], None]) -> float:
        """Each core has one sealed layer, which stays in its cache. The KV is in memory."""
        cores = len(os.sched_getaffinity(0))
        sizes = {len(layer) for layer in self._layers}
        sealed = {size: self._cipher.encrypt(_NONCE, os.urandom(size), None) for size in sizes}
        own = [{size: bytearray(data) for size, data in sealed.items()} for _ in range(cores)]

        def once() -> float:
            unclaimed, per_thread = list(own), threading.local()

            def one_layer(layer: memoryview) -> None:
                if not hasattr(per_thread, "sealed"):
                    per_thread.sealed = unclaimed.pop()
                work(layer, per_thread.sealed[len(layer)])

            return _on_threads(cores, one_layer, self._layers)

        return min(once() for _ in range(_CIPHER_TRIES))

    def _encrypt(self, layer: memoryview, sealed: bytearray) -> None:
        self._cipher.encrypt_into(_NONCE, layer, None, sealed)

    def _decrypt(self, layer: memoryview, sealed: bytearray) -> None:
        self._cipher.decrypt_into(_NONCE, sealed, None, layer)


class StoreClient:
    """Uploads and downloads whole values with the store's own client, and encrypts nothing."""

    name = "its client, in parallel"

    def __init__(self, form: Form, size: int, tier: Tier) -> None:
        buffer = np.ones(size, np.uint8).data
        self._chunks = cut_up(buffer, [form.chunk_bytes] * (size // form.chunk_bytes))
        self._layer_bytes = form.content().layer_bytes
        self._tier = tier
        self._threads = ThreadPoolExecutor(tier.parallel_calls)

    def _for_each_chunk(self, move: Callable[[int], object]) -> float:
        return _timed(lambda: list(self._threads.map(move, range(len(self._chunks)))))

    def save(self) -> float:
        return self._for_each_chunk(lambda at: self._tier.put(f"limit-{at}", [self._chunks[at]]))

    def _download(self, chunk: int) -> None:
        with self._tier.reading(f"limit-{chunk}", len(self._chunks[chunk])) as read_next:
            for size in self._layer_bytes:
                read_next(size)

    def load(self) -> float:
        return self._for_each_chunk(self._download)
