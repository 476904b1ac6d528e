"""Races whole handoffs: two agents, beside NIXL's read with a notification.

The pages are tiny, so that nearly all of the time is the protocol's, as it is on a GPU.
"""

import contextlib
import socket
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median

import msgspec

from kvfabric.bench.transfer.contender import Entrant, SideSetup
from kvfabric.bench.transfer.handoff_runner import POOL_BYTES, WORKLOAD, Timings
from kvfabric.bench.transfer.race import Plan
from kvfabric.bench.transfer.sides import Pair, Side

_OURS, _NIXL = "kvfabric", "nixl"


class HandoffRow(msgspec.Struct, kw_only=True):
    """A row reports one contender's median times for a whole handoff."""

    name: str
    lane: str
    layers: int = WORKLOAD.layers
    total_bytes: int = WORKLOAD.size
    idle_us: float
    busy_us: float
    idle_to_nixl: float | None = None
    busy_to_nixl: float | None = None
    """Each is this row's time divided by NIXL's, if NIXL has run."""
    verified: bool


class _HandoffPair(Pair):
    """A pair whose two processes also have a socket to each other, for the tickets."""

    def __init__(self, name: str, host: str, exits: contextlib.ExitStack) -> None:
        self._turns: dict[bool, list[Timings]] = {False: [], True: []}
        sides = []
        for end in socket.socketpair():
            with end:
                sides.append(Side.here(host, "handoff_runner", [end.fileno()]))
            exits.callback(sides[-1].close)
        super().__init__(Entrant(name, "", "handoff"), *sides)

    def take_turn(self, is_busy: bool) -> None:
        """Time one series of handoffs."""
        with self.awake():
            self.source.order("offer", is_busy)
            self._turns[is_busy].append(msgspec.convert(self.reader.call("load", is_busy), Timings))
            self.source.result()

    def row(self) -> HandoffRow:
        """Return the medians of all turns but the first of each kind, which warms up."""
        idle, busy = (
            median(each for turn in self._turns[is_busy][1:] for each in turn.seconds) * 1e6
            for is_busy in (False, True)
        )
        turns = self._turns[False] + self._turns[True]
        verified = all(turn.verified for turn in turns)
        name, lane = self.entry.name, turns[-1].lane
        return HandoffRow(name=name, lane=lane, idle_us=idle, busy_us=busy, verified=verified)


def race_handoffs(
    plan: Plan, skipped: dict[Entrant, str], on_step: Callable[[str, int], None]
) -> list[HandoffRow]:
    """Time the contenders in turns, on this host. One that fails is added to `skipped`."""
    names = [_OURS, _NIXL] if _NIXL in plan.peers and find_spec(_NIXL) else [_OURS]
    turns = [False, True] * (1 + plan.runs)
    with contextlib.ExitStack() as exits:
        pairs = [_HandoffPair(name, plan.host, exits) for name in names]
        for is_busy in [None, *turns]:  # None stands for the start.
            for pair in (each for each in pairs if each.entry not in skipped):
                on_step(f"handoffs of {pair.entry.name}", len(names) * (1 + len(turns)))
                with pair.dropped_on_failure(skipped):
                    if is_busy is None:
                        pair.start(SideSetup(pair.entry, True, POOL_BYTES, "cpu", plan.transports))
                    else:
                        pair.take_turn(is_busy)
    rows = {pair.entry.name: pair.row() for pair in pairs if pair.entry not in skipped}
    for row in rows.values() if _NIXL in rows else ():
        row.idle_to_nixl = row.idle_us / rows[_NIXL].idle_us
        row.busy_to_nixl = row.busy_us / rows[_NIXL].busy_us
    return list(rows.values())
