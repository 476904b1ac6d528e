"""Compares the router's forecast for more host memory with replays that have that memory."""

import os
import sys
from pathlib import Path

from kvfabric.router.misses.forecast import FACTORS
from kvfabric.sizing.traces.reading import read_trace
from tests.router.replay import Request, Setup, agents, replay

CHUNK_TOKENS = 512


def _conversations(path: Path) -> list[Request]:
    trace = read_trace(path)
    assert trace.block_tokens == CHUNK_TOKENS
    requests = []
    for number, entry in enumerate(trace.entries):
        chunks = list(entry.hash_ids[: (entry.input_length - 1) // CHUNK_TOKENS])
        # The trace does not name an answer's chunks, so these take room and are never found.
        count = (entry.input_length + entry.output_length) // CHUNK_TOKENS - len(chunks)
        answer = [-(number << 16) - at - 1 for at in range(count)]
        session = entry.hash_ids[:2][-1]
        requests.append(Request(session, entry.input_length / CHUNK_TOKENS, chunks, answer))
    return requests


def _compare(name: str, requests: list[Request], setup: Setup, sizes: int) -> None:
    """Replay at sizes that double, so that each is the truth for the forecasts of smaller ones."""
    setups = [setup._replace(slots=setup.slots << step) for step in range(sizes + 2)]
    results = [replay(requests, each) for each in setups]
    for step in range(sizes):
        now = results[step]
        columns = [
            f"{factor}x: forecast {now.forecasts[factor]:.1%}, replay {later.hit_rate:.1%}"
            for factor, later in zip(FACTORS, results[step + 1 :], strict=False)
        ]
        tokens = setups[step].slots * setup.hosts * CHUNK_TOKENS
        print(
            f"  {name}, {setup.hosts} hosts, {tokens / 1e6:.1f}M tokens: {now.hit_rate:.1%}; "
            + "; ".join(columns),
            flush=True,
        )


def forecast() -> None:
    """Replay the trace at `TRACE`, and agents' sessions, on one host and on four."""
    path = os.environ.get("TRACE")
    if not path:
        sys.exit("Set TRACE to a trace in Mooncake's format.")
    conversations = _conversations(Path(path))
    sessions = agents(sessions=400, at_once=100, longest=150_000 // CHUNK_TOKENS)
    for name, requests in ("the trace", conversations), ("agents", sessions):
        _compare(name, requests, Setup(slots=3000, pool=1000), sizes=2)
        _compare(name, requests, Setup(slots=2000, pool=500, hosts=4, copies=2), sizes=1)


MEASUREMENTS = (forecast,)
