"""Measures the tiers: their speed, beside a quick prefill too, and with a million entries."""

import asyncio
import contextlib
import os
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from kvfabric.cache.format.chunks import Chain
from kvfabric.cache.format.sealing import Header
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.opening import open_stores
from kvfabric.control.routing import Decode, Output, Prompt, Sampling
from kvfabric.engines.builtin.adapter import BuiltinAdapter
from kvfabric.engines.builtin.progress import DeviceProgress
from kvfabric.engines.builtin.runner import BLOCK_TOKENS, Runner
from kvfabric.kv.keys import Scope
from kvfabric.kv.layout import dense_layout
from kvfabric.transports import allocate
from kvfabric.worker.options import WorkerOptions
from scripts.experiments.timing import timed
from tests.e2e.processes import Up
from tests.models import random_prompt, save_tiny_model
from tests.redis_server import RedisServer
from tests.s3_server import S3Server
from tests.support import eventually, kvfabric

TOKENS = 8192
PREFILL_BYTES_PER_S = 4e9
SLOW_TIER_BYTES_PER_S = 1e9


def loads() -> None:
    """Run `kvfabric bench cache` with a Redis and an S3 server on this machine."""
    with RedisServer() as redis, S3Server() as s3:
        done = kvfabric(
            "bench",
            "cache",
            "--runs=3",
            "--redis",
            redis.url,
            "--s3",
            s3.url,
            env=s3.env,
            timeout=900,
        )
    print(done.stdout, done.stderr)


class SleepingRunner(Runner):
    """Takes as long over a token as a GPU would, and computes nothing."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.name = self.revision = "sleeping"
        self.progress = DeviceProgress(self.device)
        self.prefill_step_tokens = TOKENS
        self.vocabulary, self.stop_tokens, self.context = 1 << 17, frozenset(), TOKENS + 2
        self.layout = dense_layout(
            dtype="bfloat16",
            layers=32,
            heads=8,
            head_size=256,
            parts=1,
            blocks=TOKENS // BLOCK_TOKENS + 2,
            block_tokens=BLOCK_TOKENS,
        )
        size = self.layout.blocks * BLOCK_TOKENS * self.layout.token_bytes
        self.memory = torch.from_numpy(allocate(size))

    def run(self, pieces: Any, on_layer: Any = None) -> torch.Tensor:
        tokens = sum(len(piece.tokens) for piece in pieces)
        time.sleep(tokens * self.layout.token_bytes / PREFILL_BYTES_PER_S)
        return torch.zeros(len(pieces), 2)


@contextlib.asynccontextmanager
async def sleeping_worker(**tiers: Any) -> AsyncIterator[BuiltinAdapter]:
    """Run a real worker around a `SleepingRunner`."""
    options = WorkerOptions("sleeping", cache=CacheOptions(**{"host_cache": 0} | tiers))
    adapter = BuiltinAdapter("worker", "both", options, SleepingRunner())
    async with adapter.agent, adapter.running():
        yield adapter


def throttle(tier: Any) -> None:
    """Let all reads of a tier together have `SLOW_TIER_BYTES_PER_S`."""
    reading, link = tier.reading, threading.Lock()

    @contextlib.contextmanager
    def slowly(name: str, size: int) -> Iterator[Any]:
        with link:
            time.sleep(size / SLOW_TIER_BYTES_PER_S)
        with reading(name, size) as read_next:
            yield read_next

    tier.reading = slowly


async def first_token(adapter: BuiltinAdapter) -> tuple[float, Any]:
    """Return the TTFT and the receipt of a prompt that the pool lacks."""
    await adapter.worker.cache.flush()
    adapter.worker.evict(list(adapter.worker.catalog.labels))
    outputs: list[tuple[float, Any]] = []
    job = Decode("job", None, Prompt(list(range(TOKENS + 1))), Sampling(1))
    started = time.perf_counter()
    await adapter.serve(job, lambda message: outputs.append((time.perf_counter(), message)))
    await asyncio.sleep(0.5)  # A declined tier may be measured again meanwhile.
    return next((at - started, each.receipt) for at, each in outputs if isinstance(each, Output))


async def _ttfts(folder: str) -> None:
    async with (
        sleeping_worker() as plain,
        sleeping_worker(disk_cache=folder) as slow,
        sleeping_worker(host_cache=2 << 30) as fast,
    ):
        throttle(slow.worker.cache.tiers["disk"].store.tier)
        workers = {"no cache": plain, "a tier of 1 GB/s": slow, "the host tier": fast}
        seconds, receipts = defaultdict(list), {}
        for _ in range(11):
            for name, adapter in workers.items():
                ttft, receipts[name] = await first_token(adapter)
                seconds[name].append(ttft)
            samples = fast.worker.cache.tiers["host"].speed._large.loads
            seconds["the host tier's load alone"].append(samples[-1][1] if samples else 0)
    for name, each in seconds.items():
        receipt = receipts.get(name)
        how = f", hits {receipt.hits}, miss {receipt.miss}" if receipt else ""
        print(f"  {name}: {median(each[2:]) * 1e3:.0f} ms, at first {each[1] * 1e3:.0f} ms{how}")


def declining() -> None:
    """Print the TTFT of a cached prompt, where prefill makes 4 GB of KV a second."""
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_ttfts(folder))


ENTRIES = int(os.environ.get("ENTRIES", 1_000_000))
CHUNKS_A_PROMPT = 32


def fill(folder: str) -> None:
    """Write entries with real headers and next to no KV, and no index, as version 1 did."""
    (store,) = open_stores(CacheOptions(host_cache=0, disk_cache=folder))
    scope = Scope(model="filler", revision="1", dtype="float32")
    place = Path(folder, store.seal.namespace)
    place.mkdir()
    for number in range(ENTRIES // CHUNKS_A_PROMPT):
        chain = Chain(scope, range(number, number + 256 * CHUNKS_A_PROMPT), 256, "filler")
        for at, name in enumerate(store.names_of(chain.keys)):
            header = Header(chain.label(at), "filler", "float32", "none", [], [], bytes(16))
            (place / name).write_bytes(store.seal.pack_record(name, header))


def measure(model: str, folder: str, entries: int, what: str) -> None:
    """Start a cluster on the folder, and print what its host's cache takes."""
    seconds, cluster = timed(Up, model, "--disk-cache", folder, "--host-cache=0")
    cluster.is_quiet = True
    with cluster:
        started = time.perf_counter()
        prompt = random_prompt(1000, 0)
        cluster.complete(prompt, 1)
        eventually(lambda: cluster.cache.lookup(tokens=prompt, tier="disk")["cached_tokens"])
        lookups = [timed(cluster.cache.lookup, tokens=prompt, tier="disk")[0] for _ in range(50)]
        while cluster.workers()["prefill-0"]["tiers"]["disk"]["entries"] < entries:
            time.sleep(0.5)
        indexed = time.perf_counter() - started
        children = psutil.Process(cluster.process.pid).children()
        (service,) = (each for each in children if "serve" in each.cmdline())
        memory = service.memory_info()  # What it shares is its slab and its libraries.
        listing, _ = timed(cluster.cache.list)
    print(
        f"  {what}: ready in {seconds:.1f} s, all counted {indexed:.1f} s later, "
        f"{(memory.rss - memory.shared) >> 20} MiB, "
        f"lookup {median(lookups) * 1e3:.1f} ms, list {listing:.1f} s",
        flush=True,
    )


def million() -> None:
    """Compare an empty folder, a full one without an index, and the same with its index."""
    with tempfile.TemporaryDirectory() as root:
        model = save_tiny_model(f"{root}/model")
        fill(f"{root}/full")
        measure(model, f"{root}/empty", 0, "an empty folder")
        measure(model, f"{root}/full", ENTRIES, f"{ENTRIES} entries and no index")
        measure(model, f"{root}/full", ENTRIES, f"{ENTRIES} entries")


MEASUREMENTS = loads, declining, million
