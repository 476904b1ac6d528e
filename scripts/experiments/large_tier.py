"""Measures a worker on a folder of a million entries."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from kvfabric.cache.format.chunks import Chain
from kvfabric.cache.format.sealing import Header
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.opening import open_stores
from kvfabric.kv.keys import Scope
from scripts.experiments.timing import timed
from tests.e2e.processes import Up
from tests.models import random_prompt, save_tiny_model
from tests.support import eventually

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
    """Start a cluster on the folder, and print what its prefill worker takes."""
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
        pids = [worker["pid"] for worker in cluster.workers().values()]
        memory = max(psutil.Process(pid).memory_info().rss for pid in pids) >> 20
        listing, _ = timed(cluster.cache.list)
    print(
        f"  {what}: ready in {seconds:.1f} s, all counted {indexed:.1f} s later, {memory} MiB, "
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


MEASUREMENTS = (million,)
