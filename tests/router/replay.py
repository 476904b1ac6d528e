"""Replays prompts through real host tiers, with a router's `Forecast` looking on."""

import heapq
import itertools
import random
from functools import cache
from hashlib import sha256
from typing import NamedTuple

from kvfabric.cache.format.chunks import Content, Label
from kvfabric.cache.slab import Slot
from kvfabric.cache.store.host_store import HostStore
from kvfabric.cache.store.index import Spared
from kvfabric.cache.store.store import Filled
from kvfabric.control.routing import TierUse
from kvfabric.kv.keys import Scope, hints_of
from kvfabric.router.misses.forecast import FACTORS, Forecast
from kvfabric.sizing.caches import SimulatedCache

CHUNK_BYTES = 1 << 20
SLOTS = map(Slot, itertools.count(), itertools.repeat(memoryview(bytes(CHUNK_BYTES))))
SCOPE = Scope(model="m", revision="r", dtype="uint8")
REQUESTS_A_REPORT = 10


class Request(NamedTuple):
    """Its chunks are numbers, each of which names a prefix."""

    session: int
    length: float
    """The prompt's, in chunks."""
    chunks: list[int]
    answer: list[int]


class Setup(NamedTuple):
    """Sizes are in chunks, for each host."""

    slots: int
    pool: int
    hosts: int = 1
    copies: int = 1
    """This many hosts save each request, as a prefiller's and a decoder's do."""


class Result(NamedTuple):
    hit_rate: float
    forecasts: dict[int, float]


def agents(sessions, at_once, longest, seed=0):
    """Make sessions that share a few system prompts, and grow by a tool's result in each turn.

    Most pauses are short, and one in five is ten times as long.
    """
    rng, numbers = random.Random(seed), itertools.count()

    def new(count):
        return list(itertools.islice(numbers, count))

    def start(now):
        end = rng.randint(longest // 4, longest)
        heapq.heappush(waiting, (now + rng.expovariate(1), next(numbers), rng.choice(systems), end))

    systems = [new(longest // 15) for _ in range(4)]
    requests, waiting, left = [], [], sessions - at_once
    for _ in range(at_once):
        start(rng.uniform(0, 50))
    while waiting:
        now, session, chunks, end = heapq.heappop(waiting)
        chunks = chunks + new(rng.randint(1, 12))
        answer = new(rng.randint(0, 2))
        requests.append(Request(session, len(chunks) + 0.5, chunks, answer))
        if len(chunks) < end:
            pause = rng.expovariate(0.1 if rng.random() < 0.2 else 1)
            heapq.heappush(waiting, (now + pause, session, chunks + answer, end))
        elif left:
            left -= 1
            start(now)
    return requests


@cache
def key_of(number):
    return sha256(str(number).encode()).digest()


class Host:
    """Calls its store as `Finder` and `Saver` do."""

    def __init__(self, setup):
        self.store = HostStore(setup.slots * CHUNK_BYTES)
        self.pool = SimulatedCache("pool", setup.pool)

    def count(self, names):
        return next(iter(self.store.lacking(names)), len(names))

    def save(self, keys, names):
        self.pool.store(keys)
        self.pool.take_changes()
        parents = [SCOPE.root(), *keys]
        content = Content("uint8", [CHUNK_BYTES])
        chunks = [
            Filled(
                Label(keys[at], parents[at], keys[at], SCOPE, b"", at + 1, 0.0),
                content,
                next(SLOTS),
            )
            for at in self.store.lacking(names)
        ]
        if chunks:
            self.store.keep(chunks, "layout", Spared(set(names)))
        self.store.touch(names, CHUNK_BYTES, hit=False)

    def use(self):
        state = self.store.index.state()
        return TierUse(self.store.budget, state.used, state.entries, dict(self.store.counters))


def replay(requests, setup):
    """A session has its hosts, but one turn in ten goes elsewhere. Any host lends to any other."""
    rng, forecast = random.Random(0), Forecast()
    hosts = [Host(setup) for _ in range(setup.hosts)]
    hits, gains = 0, dict.fromkeys(FACTORS, 0.0)
    for number, request in enumerate(requests):
        if number % REQUESTS_A_REPORT == 0:
            forecast.follow({str(at): host.use() for at, host in enumerate(hosts)})
        first = request.session if rng.random() < 0.9 else rng.randrange(setup.hosts)
        serving = [hosts[(first + step) % setup.hosts] for step in range(setup.copies)]
        keys = list(map(key_of, request.chunks + request.answer))
        names = serving[0].store.names_of(keys)
        length = len(request.chunks)
        pooled = serving[0].pool.count(keys[:length])
        held = {host: host.count(names[:length]) for host in [serving[0], *hosts]}
        source = max(held, key=held.get)
        cached = max(pooled, held[source])
        if cached > pooled:
            source.store.touch(names[:cached], CHUNK_BYTES, hit=True)
        for host in serving:
            host.save(keys, names)
        hits += cached
        if sample := forecast.sample(hints_of(keys[:length]), pooled, cached):
            for factor, chunks in forecast.replay(sample).items():
                gains[factor] += chunks
    total = sum(request.length for request in requests)
    return Result(hits / total, {factor: (hits + gain) / total for factor, gain in gains.items()})
