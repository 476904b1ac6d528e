"""Finds what one LRU cache would hit, and what its misses cost, for every size in one pass."""

import itertools
import math
from typing import NamedTuple, cast

import numpy as np

from kvfabric.kv.keys import Key
from kvfabric.scheduler.speeds import Speeds
from kvfabric.sizing.caches import SimulatedCache
from kvfabric.sizing.traces.reading import Trace

TOLERANCE = 0.05
"""More cache buys little once the misses that it would spare cost this little. That is a share
of the prefill that no cache can save, and also of the prefill that an unbounded one saves.
"""
_POINTS = 40
_GROWTH = 1.25


class Point(NamedTuple):
    """A cache of `tokens` hits that share of all the prompts' tokens."""

    tokens: int
    cached_token_fraction: float
    relative_prefill: float
    """The time that prefill then takes, as a multiple of that with an unbounded cache."""


class ReuseCurve(NamedTuple):
    """The hits of a cache by its size. The last point is that of an unbounded one."""

    points: list[Point]
    knee: Point
    """The size past which more buys little. Unlike the points, it has our own rule of eviction."""


class _Counts:
    """A Fenwick tree, which holds for each request how many blocks it was the last to use."""

    def __init__(self, requests: int) -> None:
        self._tree = [0] * (requests + 1)

    def add(self, request: int, count: int) -> None:
        at = request + 1
        while at < len(self._tree):
            self._tree[at] += count
            at += at & -at

    def before(self, request: int) -> int:
        total = 0
        while request:
            total += self._tree[request]
            request &= request - 1
        return total


def reuse_curve(trace: Trace, speeds: Speeds) -> ReuseCurve | None:
    """Return the curve, or None if no block is used twice.

    A cache hits a block if it is large enough for all the blocks that were used since. Hits are a
    poor measure of its worth: from 96% to 98% they halve the work, and late tokens cost the most.
    """
    last_user: dict[int, int] = {}
    counts = _Counts(len(trace.entries))
    needed_blocks = []
    hit_tokens = []
    saved_s = []
    least_s = 0.0
    for number, entry in enumerate(trace.entries):
        users = [last_user.get(block) for block in entry.hash_ids]
        runs = [(user, len(list(run))) for user, run in itertools.groupby(users)]
        cached = 0
        for user, blocks in runs:
            if user is None:
                break
            needed_blocks.append(len(last_user) - counts.before(user))
            end = min(cached + blocks * trace.block_tokens, entry.input_length)
            hit_tokens.append(end - cached)
            saved_s.append(speeds.prefill_s(end, cached) - speeds.prefill_fixed_s)
            cached = end
        least_s += speeds.prefill_s(entry.input_length, cached)
        for user, blocks in runs:
            if user is not None:
                counts.add(user, -blocks)
        counts.add(number, len(users))
        last_user.update(dict.fromkeys(entry.hash_ids, number))
    if not any(hit_tokens):
        return None
    order = np.argsort(needed_blocks)
    sizes = np.maximum(np.array(needed_blocks)[order], 1) * trace.block_tokens
    all_tokens = sum(entry.input_length for entry in trace.entries)
    fractions = np.cumsum(np.array(hit_tokens)[order]) / all_tokens
    savings = np.cumsum(np.array(saved_s)[order])
    missed_s = savings[-1] - savings

    def point(tokens: int) -> Point:
        at = np.searchsorted(sizes, tokens, "right") - 1
        return Point(tokens, float(fractions[at]), float(1 + missed_s[at] / least_s))

    shown = np.unique(np.geomspace(sizes[0], sizes[-1], _POINTS).round().astype(int))
    tolerated_s = TOLERANCE * min(least_s, savings[-1])
    knee_blocks = int(sizes[np.argmax(missed_s <= tolerated_s)]) // trace.block_tokens
    # Our rule of eviction favours conversations that have returned, also once they have ended.
    # So it may need more room than LRU.
    while True:
        cached, seconds = _replay(trace, speeds, knee_blocks)
        if seconds - least_s <= tolerated_s or knee_blocks == len(last_user):
            break
        knee_blocks = min(math.ceil(knee_blocks * _GROWTH), len(last_user))
    knee = Point(knee_blocks * trace.block_tokens, cached / all_tokens, seconds / least_s)
    return ReuseCurve([point(tokens) for tokens in shown.tolist()], knee)


def _replay(trace: Trace, speeds: Speeds, blocks: int) -> tuple[int, float]:
    """Return the tokens that one cache hits under the real eviction, and the seconds of prefill."""
    cache = SimulatedCache("knee", blocks)
    all_cached = 0
    seconds = 0.0
    for entry in trace.entries:
        keys = cast(list[Key], entry.hash_ids)
        cached = min(cache.count(keys) * trace.block_tokens, entry.input_length)
        all_cached += cached
        seconds += speeds.prefill_s(entry.input_length, cached)
        cache.store(keys)
        cache.take_changes()
    return all_cached, seconds
