"""Seeded traffic on one tier, through three hosts that suffer faults or through one that does not.

`python -m tests.cache.three_hosts SEEDS SCALE` prints the figures of more or larger runs.
"""

import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from kvfabric.cache.backends.host import HostTier
from kvfabric.cache.format.chunks import Chain
from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.store.index import IndexPlace, Spared
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Store
from kvfabric.kv.keys import Scope
from tests.cache.entries import SECRET

SCOPE = Scope(model="m", revision="r", dtype="bfloat16")
SEAL = Seal(SECRET)
ENTRY_BYTES = 1024
ENTRIES, REQUESTS = 400, 900


class Request(NamedTuple):
    host: int
    chunks: list[int]
    budget: int | None
    """With this, the host first restarts with that many entries as its size."""


class Outcome(NamedTuple):
    hit_rate: float
    worst_ratio: float
    """This is the most entries that one save has removed from the tier for each that it wrote."""
    fill: float
    """This is the tier's mean size, as a share of its budget."""


def traffic(seed, scale):
    """Mix chats that grow, documents that are only read again, and prompts that never return.

    A chat or a document mostly stays with one host, as the router would have it.
    """
    rng = random.Random(seed)

    def text(least, most):
        return [rng.getrandbits(32) for _ in range(rng.randint(least, most))]

    systems = [text(2, 6) for _ in range(3)]

    def prompt(least, most):
        return rng.randrange(3), rng.choice(systems) + text(least, most)

    documents = [prompt(4, 12) for _ in range(60 * scale)]
    popularity = [1 / rank for rank in range(1, len(documents) + 1)]
    chats = [prompt(1, 6) for _ in range(12 * scale)]
    for number in range(1, REQUESTS * scale):
        kind = rng.random()
        if kind < 0.35:
            host, chunks = rng.choices(documents, popularity)[0]
        elif kind < 0.8:
            at = rng.randrange(len(chats))
            host, chunks = chats[at][0], chats[at][1] + text(1, 3)
            chats[at] = prompt(1, 6) if rng.random() < 0.15 else (host, chunks)
        else:
            host, chunks = prompt(1, 10)
        resizes = number % (REQUESTS * scale // 4) == 0
        budget = int(ENTRIES * scale * rng.uniform(0.6, 1.4)) if resizes else None
        yield Request(host if rng.random() < 0.9 else rng.randrange(3), chunks, budget)


def start(tier, state, entries):
    size = entries and entries * ENTRY_BYTES
    store = Store("shared", tier, SEAL, size, place=IndexPlace(state), default_budget=1 << 40)
    scan(store)
    return store


def serve(store, chunks):
    """Search and save as a worker does. Return the chunks that were hit, and those written."""
    chain = Chain(SCOPE, chunks, 1, "layout")
    names = store.names_of(chain.keys)
    hits = len(store.held(names))
    if hits:
        store.touch(names[:hits], ENTRY_BYTES, hit=True)
    lacking = [at for at in range(hits, len(chain)) if not store.held([names[at]])]
    for at in lacking:
        store.write(chain.label(at), "layout", "bfloat16", [bytes(560)], spared=Spared(set(names)))
    store.touch(names, ENTRY_BYTES, hit=False)
    return hits, len(lacking)


def run(folder, seed, scale, hosts):
    """A single host has no faults, and so a perfect index. It gets the same budgets."""
    faults = random.Random(seed)
    tier = HostTier()
    tier.parallel_calls = 1
    states = [Path(folder, f"{seed}-{hosts}-{each}") for each in range(hosts)]
    budget = ENTRIES * scale
    stores = [start(tier, state, None if at else budget) for at, state in enumerate(states)]
    hits = asked = worst = 0
    fills = []
    for host, chunks, resized in traffic(seed, scale):
        at = host % hosts
        if resized:
            budget = resized
            stores[at] = start(tier, states[at], budget)
        elif hosts > 1 and faults.random() < 0.01 / scale:
            if faults.random() < 0.5:
                shutil.rmtree(states[at])
            stores[at] = start(tier, states[at], None)
        if hosts > 1 and faults.random() < 0.25 / scale:
            scan(faults.choice(stores), even_if_early=True)
        before = stores[at].counters["evictions"]
        hit, written = serve(stores[at], chunks)
        worst = max(worst, (stores[at].counters["evictions"] - before) / max(written, 1))
        hits, asked = hits + hit, asked + len(chunks)
        if faults.random() < 0.05:
            fills.append(len(set(tier.names())) / budget)
    return Outcome(hits / asked, worst, sum(fills) / len(fills))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(sys.argv[1])):
            print(seed, *(run(folder, seed, int(sys.argv[2]), hosts) for hosts in (1, 3)))
