"""Measures what grids, and regions of many buffers, cost the host."""

import contextlib
import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import numpy as np
import psutil

from kvfabric.base.sizes import HUGE_PAGE
from kvfabric.kv.layout import AXES, dense_layout
from kvfabric.kv.mapping import SequenceInPool, spans_between
from kvfabric.transports import Endpoint, Read, Spans, allocate
from scripts.experiments.timing import interleaved
from tests.transports.gpu import emulated
from tests.transports.peer import contents_of, pattern

TOKEN_MAJOR = ("layer", "block", "token", "part", "head")


def launch() -> None:
    """Time the way from two block tables to the kernel's launch, for Llama-3-8B's KV."""
    for what, tokens, heads, order in [
        ("128 tokens", 128, 8, AXES),
        ("131,072 tokens", 131_072, 8, AXES),
        ("4,096 tokens of half the heads", 4096, 4, TOKEN_MAJOR),
    ]:
        with emulated.setting("skips_kernels"):
            spans, microseconds, calls = _time_launches(tokens, heads, order)
        print(f"  {what}, {len(spans):,} spans: {microseconds:.0f} µs and {calls.total()} calls")
        print(f"    {', '.join(f'{count} {name}' for name, count in calls.items())}")


def _time_launches(
    tokens: int, heads: int, order: tuple[str, ...]
) -> tuple[Spans, float, Counter[str]]:
    shape = {"dtype": "bfloat16", "layers": 32, "head_size": 128, "block_tokens": 16}
    shape |= {"blocks": 8192, "order": order, "total_heads": 8}
    layouts = dense_layout(heads=8, **shape), dense_layout(heads=heads, **shape)
    pools = [[emulated.Array(each.layer_offsets[1]) for _ in range(32)] for each in layouts]
    rng = np.random.default_rng(0)
    probe = emulated.probe()
    samples = []
    event = emulated.Event().record(emulated.Stream())
    with Endpoint("cuda") as endpoint:
        descriptor = endpoint.register(pools[0]).descriptor
        connection = endpoint.connect(descriptor, endpoint.register(pools[1]))

        def start(tables: list[np.ndarray]) -> tuple[Spans, Read]:
            source, target = map(SequenceInPool, layouts, tables)
            spans = spans_between(source, target, range(32), range(heads), range(tokens))
            return spans, connection.read(spans, after=event)

        for _ in range(1000):
            tables = [rng.permutation(8192)[: tokens // 16] for _ in layouts]
            probe.launches = 0
            started = time.monotonic_ns()
            spans, read = start(tables)
            read.wait()
            samples.append((probe.first_launch_ns - started) / 1e3)
        with emulated.listing_calls() as calls:
            _, read = start(tables)
        read.wait()
    return spans, median(samples), Counter(name.removesuffix("_v2") for name in calls)


LAYERS = 80
BLOCKS = 128
READ_BLOCKS = 32
PAGE = 32 << 10
PEERS = 8
SIZE = LAYERS * BLOCKS * PAGE
READ_BYTES = LAYERS * READ_BLOCKS * PAGE
ROUTES = ["shm:mapped", "shm:cma", "ucx:cma", "tcp:tcp", "ucx:tcp", "tcp:tcp-encrypted"]


def _pools(route: str, buffers: int) -> list[np.ndarray]:
    make = allocate if route == "shm:mapped" else _aligned
    return [make(SIZE // buffers) for _ in range(buffers)]


def _aligned(size: int) -> np.ndarray:
    """Allocate memory that lies wholly on huge pages, as nearly all of a real layer does."""
    array = np.zeros(size + HUGE_PAGE, np.uint8)
    start = -array.ctypes.data % HUGE_PAGE
    return array[start : start + size]


def _serve(route: str, buffers: int, pipe: Connection) -> None:
    pools = _pools(route, buffers)
    for pool, part in zip(pools, np.split(pattern(SIZE), buffers), strict=True):
        pool[:] = part
    with Endpoint(route) as endpoint:
        pipe.send(endpoint.register(pools).descriptor)
        pipe.recv()


def _read(route: str, buffers: int, pipe: Connection) -> None:
    pools = _pools(route, buffers)
    starts = np.arange(LAYERS) * BLOCKS * PAGE
    for pool in pools:
        pool[:] = 0
    with Endpoint(route) as endpoint:
        connection = endpoint.connect(pipe.recv(), endpoint.register(pools))
        for seed in iter(pipe.recv, None):
            rng = np.random.default_rng(seed)
            theirs = rng.permutation(BLOCKS)[:READ_BLOCKS]
            ours = rng.permutation(BLOCKS)[:READ_BLOCKS]
            blocks = theirs * PAGE, ours * PAGE
            connection.read(Spans.grid((starts, starts), blocks, length=PAGE)).wait()
            pipe.send(None)
    expected = pattern(SIZE).reshape(LAYERS, BLOCKS, PAGE)[:, theirs]
    pipe.send(np.array_equal(contents_of(pools).reshape(LAYERS, BLOCKS, PAGE)[:, ours], expected))


class _Group:
    """A group is one source and its readers, each of them a process."""

    def __init__(self, route: str, buffers: int, exits: contextlib.ExitStack) -> None:
        self._processes = []
        descriptor = self._start(_serve, route, buffers, exits).recv()
        self._readers = [self._start(_read, route, buffers, exits) for _ in range(PEERS)]
        for reader in self._readers:
            reader.send(descriptor)
        self.time(0)

    def _start(
        self, work: Callable[..., None], route: str, buffers: int, exits: contextlib.ExitStack
    ) -> Connection:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(route, buffers, theirs))
        process.start()
        exits.enter_context(ours)
        exits.callback(process.kill)
        self._processes.append(psutil.Process(process.pid))
        return ours

    def _ask_all(self, question: int | None) -> list[Any]:
        for reader in self._readers:
            reader.send(question)
        return [reader.recv() for reader in self._readers]

    def time(self, seed: int) -> float:
        """Have every reader read once, and return the seconds until the last has finished."""
        started = time.perf_counter()
        self._ask_all(seed)
        return time.perf_counter() - started

    def threads(self) -> int:
        """Count the threads of all the group's processes."""
        return sum(process.num_threads() for process in self._processes)

    def verify(self) -> bool:
        """End the readers, and tell whether the last read of each was right."""
        return all(self._ask_all(None))


def many_layers() -> None:
    """Compare 80 layers in one buffer with 80 buffers, while 8 peers read at once."""
    for route in ROUTES:
        with contextlib.ExitStack() as exits:
            one = _Group(route, 1, exits)
            many = _Group(route, LAYERS, exits)
            seconds = interleaved({"one": one.time, "many": many.time}, 21)
            more_threads = many.threads() - one.threads()
            assert one.verify() and many.verify()
        speed = PEERS * READ_BYTES / seconds["many"] / 1e9
        share = seconds["one"] / seconds["many"]
        print(f"  {route}: {speed:.1f} GB/s, {share:.0%} of one buffer's; {more_threads:+} threads")


MEASUREMENTS = launch, many_layers
