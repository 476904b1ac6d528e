"""Finds how much of a trace one LRU cache would hit, for every size in one pass."""

import itertools
from typing import NamedTuple

import numpy as np

from kvfabric.sizing.traces.reading import Trace

ENOUGH = 0.95
"""More cache buys little once it hits this share of what an unbounded one would."""
_POINTS = 40


class Point(NamedTuple):
    """A cache of `tokens` hits that share of all the prompts' tokens."""

    tokens: int
    cached_token_fraction: float


class ReuseCurve(NamedTuple):
    """The hits of a cache by its size. The last point is that of an unbounded one."""

    points: list[Point]
    knee: Point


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


def reuse_curve(trace: Trace) -> ReuseCurve | None:
    """Return the curve, or None if no block is used twice.

    A cache hits a block if it is large enough for all the blocks that were used since.
    """
    last_user: dict[int, int] = {}
    counts = _Counts(len(trace.entries))
    needed_blocks = []
    hit_tokens = []
    for number, entry in enumerate(trace.entries):
        users = [last_user.get(block) for block in entry.hash_ids]
        runs = [(user, len(list(run))) for user, run in itertools.groupby(users)]
        tokens_left = entry.input_length
        for user, blocks in runs:
            if user is None:
                break
            needed_blocks.append(len(last_user) - counts.before(user))
            hit_tokens.append(min(blocks * trace.block_tokens, tokens_left))
            tokens_left -= hit_tokens[-1]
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

    def point(tokens: int) -> Point:
        return Point(tokens, float(fractions[np.searchsorted(sizes, tokens, "right") - 1]))

    shown = np.unique(np.geomspace(sizes[0], sizes[-1], _POINTS).round().astype(int))
    knee = sizes[np.searchsorted(fractions, ENOUGH * fractions[-1])]
    return ReuseCurve([point(tokens) for tokens in shown.tolist()], point(int(knee)))
