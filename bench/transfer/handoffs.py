"""Races whole handoffs: two agents, beside NIXL's read with a notification.

The pages are tiny, so that nearly all of the time is the protocol's, as it is on a GPU.
"""

import contextlib
import socket
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median

import msgspec

from kvfabric.bench.transfer.contender import Entrant
from kvfabric.bench.transfer.handoff_runner import WORKLOAD, Timings
from kvfabric.bench.transfer.race import Plan
from kvfabric.bench.transfer.sides import RunnerFailed, Side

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


class _HandoffPair:
    """A pair is the two processes of one contender, which have a socket of their own."""

    def __init__(self, name: str, host: str, exits: contextlib.ExitStack) -> None:
        self.name = name
        self._turns: dict[bool, list[Timings]] = {False: [], True: []}
        self._sides: list[Side] = []
        exits.callback(self.close)
        for end in socket.socketpair():
            with end:
                self._sides.append(Side.here(host, "handoff_runner", [end.fileno()]))

    def start(self, transports: str) -> None:
        """Start the contender on both sides, and connect them."""
        source, reader = self._sides
        source_greeting = source.call("start", (self.name, transports, True))
        reader_greeting = reader.call("start", (self.name, transports, False))
        source.call("connect", reader_greeting)
        reader.call("connect", source_greeting)
        self._set_frozen(True)

    def take_turn(self, is_busy: bool) -> None:
        """Time one series of handoffs."""
        source, reader = self._sides
        self._set_frozen(False)
        source.order("offer", is_busy)
        self._turns[is_busy].append(msgspec.convert(reader.call("load", is_busy), Timings))
        source.result()
        self._set_frozen(True)

    def _set_frozen(self, frozen: bool) -> None:
        """A peer's threads may spin when idle, which would slow the contender whose turn it is."""
        for side in self._sides if self.name != _OURS else ():
            side.set_frozen(frozen)

    def close(self) -> None:
        """End both processes."""
        for side in self._sides:
            side.close()

    def row(self) -> HandoffRow:
        """Return the medians of all turns but the first of each kind, which warms up."""
        idle, busy = (
            median(each for turn in self._turns[is_busy][1:] for each in turn.seconds) * 1e6
            for is_busy in (False, True)
        )
        turns = self._turns[False] + self._turns[True]
        verified = all(turn.verified for turn in turns)
        lane = turns[-1].lane
        return HandoffRow(name=self.name, lane=lane, idle_us=idle, busy_us=busy, verified=verified)


def race_handoffs(
    plan: Plan, skipped: dict[Entrant, str], on_step: Callable[[str, int], None]
) -> list[HandoffRow]:
    """Time the contenders in turns, on this host. One that fails is added to `skipped`."""
    names = [_OURS, _NIXL] if _NIXL in plan.peers and find_spec(_NIXL) else [_OURS]
    turns = [False, True] * (1 + plan.runs)
    with contextlib.ExitStack() as exits:
        pairs = [_HandoffPair(name, plan.host, exits) for name in names]
        for is_busy in [None, *turns]:  # None stands for the start.
            for pair in list(pairs):
                on_step(f"handoffs of {pair.name}", len(names) * (1 + len(turns)))
                try:
                    if is_busy is None:
                        pair.start(plan.transports)
                    else:
                        pair.take_turn(is_busy)
                except RunnerFailed as error:
                    skipped[Entrant(pair.name, "", "handoff")] = str(error)
                    pairs.remove(pair)
                    pair.close()
    rows = {pair.name: pair.row() for pair in pairs}
    for row in rows.values() if _NIXL in rows else ():
        row.idle_to_nixl = row.idle_us / rows[_NIXL].idle_us
        row.busy_to_nixl = row.busy_us / rows[_NIXL].busy_us
    return list(rows.values())
