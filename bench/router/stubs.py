"""A process of workers that have no engine. They join their routers with the workers' own code."""

import asyncio
import os
import random
import secrets
import socket
import sys
from array import array
from collections import OrderedDict, deque
from typing import Any, cast

import msgspec
import uvloop

from kvfabric.base.lifecycle import run_until_first_ends, stop_signal, until_cancelled
from kvfabric.base.net import LOOPBACK, join_address, raise_open_file_limit
from kvfabric.bench.router.stub_server import OUR_PATH, Completion, StubServer
from kvfabric.cache.store.host_store import HOST
from kvfabric.control.records import Receipt
from kvfabric.control.routing import (
    Change,
    Expect,
    FirstToken,
    Lend,
    Loaded,
    Measured,
    Role,
    TierUse,
    WorkerInfo,
    seen_prompt,
)
from kvfabric.kv.keys import Scope, block_hints
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import POOL, Load
from kvfabric.worker.adapter import Send
from kvfabric.worker.kv_worker import KVWorker
from kvfabric.worker.routers import Routers

POOL_BLOCKS = 30_000
"""Llama-3-8B leaves room for about this many blocks on a GPU of 80 GB."""
BLOCK_TOKENS = 16
CHUNK_TOKENS = 256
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
    """Stands in for a `KVEventBuffer`, a pool that forgets the oldest prompts, and a large tier."""

    def __init__(self) -> None:
        self._prompts: deque[bytes] = deque()
        self._blocks = 0
        self._added = b""
        self._removed = b""
        self._stored: set[int] = set()
        self._newly_stored = array("q")

    def store(self, hints: "array[int]") -> None:
        new = set(hints) - self._stored
        self._stored |= new
        self._newly_stored.extend(new)

    def add(self, hints: bytes) -> None:
        self._prompts.append(hints)
        self._blocks += len(hints) // _HINT_BYTES
        self._added += hints
        while self._blocks > POOL_BLOCKS:
            oldest = self._prompts.popleft()
            self._blocks -= len(oldest) // _HINT_BYTES
            self._removed += oldest

    def everything(self) -> dict[str, Change]:
        stored = {HOST: Change(array("q", self._stored).tobytes(), b"")} if self._stored else {}
        return {POOL: Change(b"".join(self._prompts), b"")} | stored

    def changes(self) -> dict[str, Change]:
        changes = {
            POOL: Change(self._added, self._removed),
            HOST: Change(self._newly_stored.tobytes(), b""),
        }
        self._added = self._removed = b""
        self._newly_stored = array("q")
        return {tier: change for tier, change in changes.items() if change.added}


class _StubCache:
    """Stands in for a `Cache`."""

    rates = dict

    def use(self) -> dict[str, TierUse]:
        """Show a full host tier of 1 TiB, so that the router makes its forecast."""
        return {HOST: TierUse(budget=1 << 40, used=1 << 40, entries=1 << 15, counters={})}

    def ticket(self) -> None:
        """There is nothing to borrow."""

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
            context=1 << 20,
            vocabulary=1 << 17,
            handoff_address=address,
            block_tokens=BLOCK_TOKENS,
            token_bytes=1 << 17,
            chunk_tokens=CHUNK_TOKENS,
            lends=True,
            url=f"http://{address}{OUR_PATH}",
        )
        self.engine = self
        self.cache = _StubCache()
        self.events = _StubEvents()
        self.changed = asyncio.Event()
        self.adapters: dict[str, str] = {}
        self.send: Send = lambda message: None
        self._arrivals: OrderedDict[str, asyncio.Future[Completion]] = OrderedDict()

    def blocks(self) -> BlockCounts:
        """Say that the pool is free."""
        return BlockCounts(POOL_BLOCKS, POOL_BLOCKS, 0, 0)

    def workload(self) -> Load:
        """Say that nothing waits."""
        return Load(0, POOL_BLOCKS * BLOCK_TOKENS, 10_000.0)

    def _arrival_of(self, job: str) -> "asyncio.Future[Completion]":
        """A job and its HTTP request may come in either order."""
        if len(self._arrivals) > _REMEMBERED_REQUESTS:
            self._arrivals.popitem(last=False)
        return self._arrivals.setdefault(job, asyncio.Future())

    def on_request(self, request: Completion) -> None:
        """Let the request's job go on.

        A prefill worker reports new blocks for a prompt of ids, and stores the chunks of a chat.
        """
        ours = request.kv_transfer_params and request.kv_transfer_params.kvfabric
        if not ours:
            return
        if not (arrival := self._arrival_of(ours.job)).done():
            arrival.set_result(request)
        if self.info.role == "prefill" and request.messages:
            self.events.store(block_hints(self.info.scope.root(), request.tokens(), CHUNK_TOKENS))
        elif self.info.role == "prefill":
            blocks = bytes(request.prompt).count(b",") // BLOCK_TOKENS
            self.events.add(random.randbytes(blocks * _HINT_BYTES))

    async def lend(self, job: Lend) -> None:
        """Nobody comes to read."""

    async def serve(self, job: Expect, send: Send) -> None:
        """Run a job as `EngineServer` does."""
        request = await self._arrival_of(job.job)
        del self._arrivals[job.job]
        if job.is_prefiller:
            return
        seen = seen_prompt(job.expected, request.tokens(), ())
        del request
        receipt = Receipt("prefill-0", self.info.id, "tcp", "tcp", 1 << 24, 127, 1, 1.0)
        receipt.timeline_ms = {"offered": 1.0, "started": 1.0, "prefilled": 2.0, "loaded": 3.0}
        self.send(Measured("prefill-0", receipt.bytes, 0.001))
        send(Loaded(job.job, receipt, seen))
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
