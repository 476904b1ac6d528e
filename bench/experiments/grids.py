"""What grids and regions of many buffers cost the host."""

import contextlib
import multiprocessing
import time
from collections import Counter
from statistics import median

import numpy as np
import psutil

from bench.experiments.timing import interleaved
from kvfabric.kv.layout import AXES, dense_layout
from kvfabric.kv.mapping import Placed, spans_between
from kvfabric.transports import Endpoint, Spans, allocate
from kvfabric.transports.shared_memory import HUGE_PAGE
from tests.transports.gpu import emulated
from tests.transports.peer import contents_of, pattern

TOKEN_MAJOR = ("layer", "block", "token", "part", "head")


def launch():
    """From two block tables to the launch of Llama-3-8B's KV, with a tensor for each layer."""
    for what, tokens, heads, order in [
        ("128 tokens", 128, 8, AXES),
        ("131,072 tokens", 131_072, 8, AXES),
        ("4,096 tokens of half the heads", 4096, 4, TOKEN_MAJOR),
    ]:
        with emulated.setting("skips_kernels"):
            spans, microseconds, calls = _time_launches(tokens, heads, order)
        print(f"  {what}, {len(spans):,} spans: {microseconds:.0f} µs and {calls.total()} calls")
        print(f"    {', '.join(f'{count} {name}' for name, count in calls.items())}")


def _time_launches(tokens, heads, order):
    shape = {"dtype": "bfloat16", "layers": 32, "head_size": 128, "block_tokens": 16}
    shape |= {"blocks": 8192, "order": order, "total_heads": 8}
    layouts = dense_layout(heads=8, **shape), dense_layout(heads=heads, **shape)
    pools = [[emulated.Array(each.layer_offsets[1]) for _ in range(32)] for each in layouts]
    rng, probe, samples = np.random.default_rng(0), emulated.probe(), []
    event = emulated.Event().record(emulated.Stream())
    with Endpoint("cuda") as endpoint:
        descriptor = endpoint.register(pools[0]).descriptor
        connection = endpoint.connect(descriptor, endpoint.register(pools[1]))

        def start(tables):
            source, target = map(Placed, layouts, tables)
            spans = spans_between(source, target, range(32), range(heads), range(tokens))
            return spans, connection.read(spans, after=event)

        for _ in range(1000):
            tables = [rng.permutation(8192)[: tokens // 16] for _ in layouts]
            probe.launches, started = 0, time.monotonic_ns()
            spans, read = start(tables)
            read.wait()
            samples.append((probe.first_launch_ns - started) / 1e3)
        with emulated.listing_calls() as calls:
            _, read = start(tables)
        read.wait()
    return spans, median(samples), Counter(name.removesuffix("_v2") for name in calls)


LAYERS, BLOCKS, READ_BLOCKS, PAGE, PEERS = 80, 128, 32, 32 << 10, 8
SIZE, READ_BYTES = LAYERS * BLOCKS * PAGE, LAYERS * READ_BLOCKS * PAGE
ROUTES = ["shm:mapped", "shm:cma", "ucx:cma", "tcp:tcp", "ucx:tcp", "tcp:tcp-encrypted"]


def _pools(route, buffers):
    make = allocate if route == "shm:mapped" else _aligned
    return [make(SIZE // buffers) for _ in range(buffers)]


def _aligned(size):
    """On huge pages from end to end, as nearly all of a layer of a real pool's size is."""
    array = np.zeros(size + HUGE_PAGE, np.uint8)
    return array[-array.ctypes.data % HUGE_PAGE :][:size]


def _serve(route, buffers, pipe):
    pools = _pools(route, buffers)
    for pool, part in zip(pools, np.split(pattern(SIZE), buffers), strict=True):
        pool[:] = part
    with Endpoint(route) as endpoint:
        pipe.send(endpoint.register(pools).descriptor)
        pipe.recv()


def _read(route, buffers, pipe):
    pools, starts = _pools(route, buffers), np.arange(LAYERS) * BLOCKS * PAGE
    for pool in pools:
        pool[:] = 0
    with Endpoint(route) as endpoint:
        connection = endpoint.connect(pipe.recv(), endpoint.register(pools))
        while (seed := pipe.recv()) is not None:
            rng = np.random.default_rng(seed)
            theirs, ours = (rng.permutation(BLOCKS)[:READ_BLOCKS] for _ in range(2))
            blocks = theirs * PAGE, ours * PAGE
            connection.read(Spans.grid((starts, starts), blocks, length=PAGE)).wait()
            pipe.send(None)
    expected = pattern(SIZE).reshape(LAYERS, BLOCKS, PAGE)[:, theirs]
    pipe.send(np.array_equal(contents_of(pools).reshape(LAYERS, BLOCKS, PAGE)[:, ours], expected))


class _Group:
    """One source and its readers, each a process."""

    def __init__(self, route, buffers, exits):
        self._processes = []
        descriptor = self._start(_serve, route, buffers, exits).recv()
        self._readers = [self._start(_read, route, buffers, exits) for _ in range(PEERS)]
        for reader in self._readers:
            reader.send(descriptor)
        self.time(0)

    def _start(self, work, route, buffers, exits):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(route, buffers, theirs))
        process.start()
        exits.enter_context(ours)
        exits.callback(process.kill)
        self._processes.append(psutil.Process(process.pid))
        return ours

    def _ask_all(self, question):
        for reader in self._readers:
            reader.send(question)
        return [reader.recv() for reader in self._readers]

    def time(self, seed):
        started = time.perf_counter()
        self._ask_all(seed)
        return time.perf_counter() - started

    def threads(self):
        return sum(process.num_threads() for process in self._processes)

    def verify(self):
        return all(self._ask_all(None))


def many_layers():
    """80 layers, as one buffer and as 80, read by 8 peers at once."""
    for route in ROUTES:
        with contextlib.ExitStack() as exits:
            one, many = (_Group(route, buffers, exits) for buffers in (1, LAYERS))
            seconds = interleaved({"one": one.time, "many": many.time}, 21)
            more_threads = many.threads() - one.threads()
            assert one.verify() and many.verify()
        speed, share = PEERS * READ_BYTES / seconds["many"] / 1e9, seconds["one"] / seconds["many"]
        print(f"  {route}: {speed:.1f} GB/s, {share:.0%} of one buffer's; {more_threads:+} threads")


MEASUREMENTS = launch, many_layers
