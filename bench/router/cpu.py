"""The CPU time that each router takes for a request and for a streamed token."""

import asyncio
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import uvloop

from kvfabric.base.errors import KVFabricError
from kvfabric.bench.router.bodies import LONG_TOKENS, SHORT_TOKENS, Agents, Chat, completions
from kvfabric.bench.router.client import LoadClient
from kvfabric.bench.router.rig import Rig, RouterProcess

WORKERS = 8
STREAMED_TOKENS = 100
_CHAT_PATH = b"/v1/chat/completions"
_PEER_POLICIES = {"vllm-router": "cache_aware", "vllm-router:round-robin": "round_robin"}
"""The first is its default, which places by prefix as we do. The second costs it the least."""


class CpuRow(msgspec.Struct):
    """A row has one router's medians."""

    name: str
    cpu_ms_per_request: float
    cpu_ms_per_long_request: float
    cpu_ms_per_chat_turn: float
    cpu_ms_per_agent_turn: float
    cpu_us_per_token: float
    memory_bytes: int
    """The most that it has had, which is when it holds all the agents' sessions."""


class _RequestMix(NamedTuple):
    bodies: Iterator[bytes]
    requests: int
    clients: int
    path: bytes = b"/v1/completions"


def race(
    model: str,
    sessions: int,
    peers: Sequence[str],
    runs: int,
    on_step: Callable[[str, int], None],
) -> list[CpuRow]:
    """Give each router each load in turn, `runs` times after one run to warm up."""
    loads = {
        "short": _RequestMix(completions(model, SHORT_TOKENS, 1), 1000, 32),
        "long": _RequestMix(completions(model, LONG_TOKENS, 1), 200, 16),
        "stream": _RequestMix(completions(model, SHORT_TOKENS, STREAMED_TOKENS + 1), 128, 128),
        "chat": _RequestMix(Chat(model).next_turns(), 100, 4, _CHAT_PATH),
    }
    with Rig(model, WORKERS) as rig:
        theirs = [rig.start_vllm_router(*each) for each in _PEER_POLICIES.items() if peers]
        contenders = [rig.ours, *theirs, rig.start_limit()]
        costs: dict[tuple[str, str], list[float]] = {}
        steps = list(itertools.product(range(runs + 1), loads, contenders))
        total = len(steps) + (runs + 1) * len(contenders)
        for _, kind, contender in steps:
            on_step(f"{contender.name}, {kind}", total)
            seconds = uvloop.run(_cost(contender, loads[kind]))
            costs.setdefault((contender.name, kind), []).append(seconds)
        # Each has sessions of its own. Their first round warms it up, and the later ones are timed.
        agents = {each: Agents(model, sessions).next_turns() for each in contenders}
        for _, contender in itertools.product(range(runs + 1), contenders):
            on_step(f"{contender.name}, agents", total)
            load = _RequestMix(agents[contender], sessions, min(sessions, 8), _CHAT_PATH)
            seconds = uvloop.run(_cost(contender, load))
            costs.setdefault((contender.name, "agents"), []).append(seconds)
        memory = {contender.name: contender.most_memory_bytes() for contender in contenders}
    medians = {key: statistics.median(seconds[1:]) for key, seconds in costs.items()}
    return [
        CpuRow(
            name,
            cpu_ms_per_request=medians[name, "short"] * 1e3,
            cpu_ms_per_long_request=medians[name, "long"] * 1e3,
            cpu_ms_per_chat_turn=medians[name, "chat"] * 1e3,
            cpu_ms_per_agent_turn=medians[name, "agents"] * 1e3,
            memory_bytes=memory[name],
            cpu_us_per_token=(medians[name, "stream"] - medians[name, "short"])
            / STREAMED_TOKENS
            * 1e6,
        )
        for name in (contender.name for contender in contenders)
    ]


async def _cost(contender: RouterProcess, load: _RequestMix) -> float:
    """Return the contender's CPU seconds for each request of the load."""
    bodies = itertools.islice(load.bodies, load.requests)
    client = LoadClient(contender.port)

    async def send_in_turn() -> None:
        for body in bodies:
            answer = await client.post(body, load.path)
            if answer.status != 200:
                raise KVFabricError(f"{contender.name} gave an answer the status {answer.status}")

    before = contender.cpu_seconds()
    await asyncio.gather(*(send_in_turn() for _ in range(load.clients)))
    spent = contender.cpu_seconds() - before
    client.close()
    return spent / load.requests
