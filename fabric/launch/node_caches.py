"""Which nodes of a Ray cluster need a cache, and how large. It follows where Ray puts workers."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

SETTLE_S = 10.0
"""While some workers have no node yet, a cache waits this long for more of them to join it."""
IDLE_S = 300.0
"""A cache stays this long after its last worker, which may be draining or may come back."""


class Node(NamedTuple):
    """A node of the Ray cluster."""

    id: str
    address: str


class NodeCaches:
    """Decides when each node's cache starts and stops. It belongs to the launcher's thread.

    A cache keeps its first size, because a new size would empty it.
    """

    def __init__(self) -> None:
        self._waiting_since: dict[Node, float] = {}
        self._last_used: dict[Node, float] = {}
        """Has the nodes whose cache runs."""

    def to_start(self, workers: Counter[Node], now: float, *, is_complete: bool) -> list[Node]:
        """Return the nodes whose cache must start now. `is_complete` if no worker lacks a node."""
        lacking = [node for node in workers if node not in self._last_used]
        self._waiting_since = {node: self._waiting_since.get(node, now) for node in lacking}
        due = [n for n in lacking if is_complete or now - self._waiting_since[n] >= SETTLE_S]
        self._last_used |= dict.fromkeys(due, now)
        return due

    def to_stop(self, in_use: Iterable[Node], now: float) -> list[Node]:
        """Return the nodes whose cache must stop now. A node that has been lost ends so too."""
        self._last_used |= {node: now for node in in_use if node in self._last_used}
        idle = [node for node, used in self._last_used.items() if now - used >= IDLE_S]
        for node in idle:
            del self._last_used[node]
        return idle
