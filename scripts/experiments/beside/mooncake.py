"""SGLang's calls on our engine and on Mooncake's. `scripts/test-sglang --beside-mooncake` runs it.

Each contender is a pair of processes behind SGLang's own interface, and they take turns. The pages
lie shuffled in 56 buffers, as K and V of 28 layers would. Every contender's bytes are checked.
"""

import contextlib
import math
import multiprocessing
import os
import sys
import threading
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from scripts.experiments.timing import interleaved

BUFFERS = 56
RUNS = 15
KIB, MIB = 1 << 10, 1 << 20
Shape = tuple[int, int, int]
"""How many buffers a call has, how many spans in each, and their size."""
SHAPES: dict[str, Shape] = {
    "metadata, 10 x 64 B": (10, 1, 64),
    "56 x 2 MiB": (BUFFERS, 1, 2 * MIB),
    "3,584 x 32 KiB": (BUFFERS, 64, 32 * KIB),
    "57,344 x 2 KiB": (BUFFERS, 1024, 2 * KIB),
    "a slice of heads, 8,192 x 256 B": (1, 8192, 256),
}

_TUNED = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_LOG_LEVEL": "ERROR",
}
MOONCAKES = {
    f"Mooncake, {lanes} lanes, slices of {size // KIB} KiB": _TUNED
    | {"MC_TCP_LANES_PER_PEER": str(lanes), "MC_TCP_SLICE_SIZE": str(size)}
    for lanes, size in [(1, 2 * MIB), (4, 256 * KIB), (4, 2 * MIB), (16, MIB)]
}
OURS = {
    route: {"KVFABRIC_TRANSPORT": route} for route in ("tcp:tcp", "tcp:tcp-encrypted", "shm:cma")
}


class Side:
    """One process's engine and pool. It obeys the main process."""

    def __init__(self, name: str, buffer_bytes: int) -> None:
        os.environ.update((MOONCAKES | OURS)[name])
        if name in OURS:
            from kvfabric.engines.sglang.transfer.engine import KVFabricTransferEngine as Engine
        else:
            from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
                MooncakeTransferEngine as Engine,
            )
        self._engine = Engine("127.0.0.1")
        self._pool = np.ones((BUFFERS, buffer_bytes), np.uint8)
        self._engine.batch_register([b.ctypes.data for b in self._pool], [buffer_bytes] * BUFFERS)
        self._is_busy = False

    def place(self) -> tuple[str, int]:
        return self._engine.session_id, self._pool.ctypes.data

    def fill(self, seed: int) -> None:
        words = self._pool.reshape(-1).view(np.uint64)
        np.multiply(np.arange(words.size, dtype=np.uint64), np.uint64(seed), out=words)

    def digest(self, offsets: np.ndarray, size: int) -> bytes:
        return xxhash.xxh3_128_digest(self._pool.reshape(-1, size)[offsets // size])

    def prepare(self, peer: str, offsets: np.ndarray, targets: np.ndarray, size: int) -> None:
        sources = self._pool.ctypes.data + offsets
        self._call = peer, sources.tolist(), targets.tolist(), [size] * len(offsets)

    def write(self, times: int) -> float:
        began = time.perf_counter()
        failed = any(self._engine.batch_transfer_sync(*self._call) for _ in range(times))
        return math.inf if failed else (time.perf_counter() - began) / times

    def keep_busy(self, is_busy: bool) -> None:
        """Run Python without a pause, as a scheduler's loop does."""

        def spin() -> None:
            while self._is_busy:
                pass

        self._is_busy = is_busy
        threading.Thread(target=spin, daemon=True).start()


def _obey(pipe: Connection, *arguments: Any) -> None:
    side = Side(*arguments)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(side, name)(*arguments))


class Pair:
    """A contender's two processes."""

    def __init__(self, name: str, buffer_bytes: int, running: contextlib.ExitStack) -> None:
        self._buffer_bytes = buffer_bytes
        self.writer, self.reader = (self._start(name, running) for _ in range(2))

    def _start(self, name: str, running: contextlib.ExitStack) -> Any:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.Process(target=_obey, args=[theirs, name, self._buffer_bytes])
        process.start()
        theirs.close()
        running.callback(process.kill)

        def ask(method: str, *arguments: Any) -> Any:
            ours.send((method, arguments))
            return ours.recv()

        return ask

    def prepare(self, shape: Shape) -> None:
        """Make the call once, which connects, and check what has arrived."""
        size, (peer, base) = shape[2], self.reader("place")
        sources, targets = (_offsets(shape, self._buffer_bytes, seed) for seed in (0, 1))
        self.writer("fill", 0x9E3779B97F4A7C15)
        self.reader("fill", 0)
        self.writer("prepare", peer, sources, base + targets, size)
        if self.writer("write", 1) < math.inf:
            assert self.writer("digest", sources, size) == self.reader("digest", targets, size)

    def seconds(self, times: int, is_reader_busy: bool, _: int) -> float:
        self.reader("keep_busy", is_reader_busy)
        seconds = self.writer("write", times)
        self.reader("keep_busy", False)
        return float(seconds)


def _offsets(shape: Shape, buffer_bytes: int, seed: int) -> np.ndarray:
    buffers, spans, size = shape
    random = np.random.default_rng(seed)
    if size == 256:  # Each page has 64 tokens, and the target has twice the heads.
        stride = size << seed
        pages = random.permutation(buffer_bytes // (64 * stride))[: spans // 64]
        return ((64 * pages[:, None] + np.arange(64)) * stride).ravel()
    pages = random.permutation(buffer_bytes // size)[:spans]
    return (np.arange(buffers)[:, None] * buffer_bytes + pages * size).ravel()


def compare(scale: int, contenders: list[str], runs: int) -> None:
    """Print a line for each shape, with `scale` times as many spans."""
    with contextlib.ExitStack() as running:
        pairs = {name: Pair(name, 4 * MIB * scale, running) for name in contenders}
        for title, (buffers, spans, size) in SHAPES.items():
            is_metadata = size == 64
            if is_metadata and scale > 1:
                continue
            for pair in pairs.values():
                pair.prepare((buffers, spans * scale, size))
            for is_busy in (False, True) if is_metadata else (False,):
                times = 200 if is_metadata else 1
                turns = {name: partial(p.seconds, times, is_busy) for name, p in pairs.items()}
                seconds = interleaved(turns, runs)
                best = min((name for name in pairs if name in MOONCAKES), key=seconds.__getitem__)
                print(f"{title}, x{scale}{', beside a busy scheduler' * is_busy}")
                for name, each in seconds.items():
                    ratio = f"{seconds[best] / each:7.2f}x" if seconds[best] < math.inf else ""
                    figure = f"{each * 1e3:10.3f} ms" if each < math.inf else "its call fails"
                    print(f"  {name:42} {figure} {ratio}")


def main() -> None:
    """Compare at the usual size, and at ten times that with fewer of Mooncake's settings."""
    import sglang.srt.distributed.device_communicators.mooncake_transfer_engine  # noqa: F401

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # In this network namespace only. On loopback, BBR's pacing would slow Mooncake by a fifth.
    assert "ISOLATED_NETWORK" in os.environ, "run this under scripts/isolated"
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    compare(1, [*MOONCAKES, *OURS], RUNS)
    compare(10, [*list(MOONCAKES)[2:], "tcp:tcp"], 3)


if __name__ == "__main__":
    main()
