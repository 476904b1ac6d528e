"""A process of workers that have no engine. They join their routers with the workers' own code."""

import asyncio
import os
import random
import secrets
import socket
import sys
from collections import OrderedDict, deque
from typing import Any, cast

import msgspec
import uvloop

from kvfabric.base.lifecycle import run_until_first_ends, stop_signal, until_cancelled
from kvfabric.base.net import LOOPBACK, join_address, raise_open_file_limit
from kvfabric.bench.router.stub_server import Completion, StubServer
from kvfabric.control.records import Receipt
from kvfabric.control.routing import (
    Change,
    Expect,
    FirstToken,
    Lend,
    Loaded,
    Measured,
    Role,
    WorkerInfo,
)
from kvfabric.kv.keys import Scope
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import POOL, Load
from kvfabric.worker.adapter import Send
from kvfabric.worker.kv_worker import KVWorker
from kvfabric.worker.routers import Routers

POOL_BLOCKS = 30_000
"""Llama-3-8B leaves room for about this many blocks on a GPU of 80 GB."""
BLOCK_TOKENS = 16
_HINT_BYTES = 8
_REMEMBERED_REQUESTS = 10_000


class Fleet(msgspec.Struct):
    """Says what one process of stubs is to be."""

    model: str
    routers: str
    workers: list[tuple[str, Role, int]]
    """Each has an id, a role, and the descriptor of its listening socket."""
    is_full: bool = False
    """If this is true, each pool starts with `POOL_BLOCKS` blocks of its own."""


class _StubEvents:
    """Stands in for a `KVEventBuffer` and its pool, which forgets the oldest prompts."""

    def __init__(self) -> None:
        self._prompts: deque[bytes] = deque()
        self._blocks = 0
        self._added = b""
        self._removed = b""

    def add(self, hints: bytes) -> None:
        self._prompts.append(hints)
        self._blocks += len(hints) // _HINT_BYTES
        self._added += hints
        while self._blocks > POOL_BLOCKS:
            oldest = self._prompts.popleft()
            self._blocks -= len(oldest) // _HINT_BYTES
            self._removed += oldest

    def everything(self) -> dict[str, Change]:
        return {POOL: Change(b"".join(self._prompts), b"")}

    def changes(self) -> dict[str, Change]:
        change = Change(self._added, self._removed)
        self._added = self._removed = b""
        return {POOL: change} if change.added else {}


class _NoTiers:
    """Stands in for a `Cache`."""

    rates = use = dict

    async def flush(self) -> None:
        """There is nothing to write."""


class Stub:
    """Stands in for a `KVWorker` and its engine. It says to its routers what one in vLLM would."""

    def __init__(self, model: str, name: str, role: Role, address: str) -> None:
        self.info = WorkerInfo(
            id=name,
            incarnation=secrets.token_hex(8),
            role=role,
            pid=os.getpid(),
            model=model,
            scope=Scope(model=model, revision="stub", dtype="bfloat16"),
            context=1 << 17,
            vocabulary=1 << 17,
            handoff_address=address,
            block_tokens=BLOCK_TOKENS,
            token_bytes=1 << 17,
            chunk_tokens=256,
            lends=True,
            url=f"http://{address}",
        )
        self.engine = self
        self.cache = _NoTiers()
        self.events = _StubEvents()
        self.changed = asyncio.Event()
        self.adapters: dict[str, str] = {}
        self.send: Send = lambda message: None
        self._arrivals: OrderedDict[str, asyncio.Event] = OrderedDict()

    def blocks(self) -> BlockCounts:
        """Say that the pool is free."""
        return BlockCounts(POOL_BLOCKS, POOL_BLOCKS, 0, 0)

    def workload(self) -> Load:
        """Say that nothing waits."""
        return Load(0, POOL_BLOCKS * BLOCK_TOKENS, 10_000.0)

    def _arrival_of(self, job: str) -> asyncio.Event:
        """A job and its HTTP request may come in either order."""
        if len(self._arrivals) > _REMEMBERED_REQUESTS:
            self._arrivals.popitem(last=False)
        return self._arrivals.setdefault(job, asyncio.Event())

    def on_request(self, request: Completion) -> None:
        """Let the request's job go on. A prefill worker reports new blocks for a prompt of ids."""
        ours = request.kv_transfer_params and request.kv_transfer_params.kvfabric
        if not ours:
            return
        self._arrival_of(ours.job).set()
        if self.info.role == "prefill":
            blocks = bytes(request.prompt).count(b",") // BLOCK_TOKENS
            self.events.add(random.randbytes(blocks * _HINT_BYTES))

    async def lend(self, job: Lend) -> None:
        """Nobody comes to read."""

    async def serve(self, job: Expect, send: Send) -> None:
        """Run a job as `EngineServer` does."""
        await self._arrival_of(job.job).wait()
        del self._arrivals[job.job]
        if job.is_prefiller:
            return
        receipt = Receipt("prefill-0", self.info.id, "tcp", "tcp", 1 << 24, 127, 1, 1.0)
        receipt.timeline_ms = {"offered": 1.0, "started": 1.0, "prefilled": 2.0, "loaded": 3.0}
        self.send(Measured("prefill-0", receipt.bytes, 0.001))
        send(Loaded(job.job, receipt))
        send(FirstToken(job.job))
        await until_cancelled()


async def _serve(fleet: Fleet) -> None:
    members = []
    for name, role, descriptor in fleet.workers:
        listening = socket.socket(fileno=descriptor)
        stub = Stub(fleet.model, name, role, join_address(LOOPBACK, listening.getsockname()[1]))
        if fleet.is_full:
            stub.events.add(random.randbytes(POOL_BLOCKS * _HINT_BYTES))
        await asyncio.get_running_loop().create_server(
            lambda stub=stub: StubServer(stub.on_request),  # type: ignore[misc]
            sock=listening,
            backlog=4096,
        )
        members.append(Routers(fleet.routers, cast(KVWorker, stub)))

    async def run_all() -> Any:
        return await asyncio.gather(*(each.run() for each in members))

    async def drain_all() -> Any:
        return await asyncio.gather(*(each.drain() for each in members))

    await run_until_first_ends(run_all(), stop_signal(drain_all))


if __name__ == "__main__":
    raise_open_file_limit()
    uvloop.run(_serve(msgspec.json.decode(sys.argv[1], type=Fleet)))
