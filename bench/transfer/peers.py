"""NIXL and Mooncake as contenders, each in several settings, so as to show their best."""

import os
import time
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from kvfabric.base.net import join_address
from kvfabric.bench.transfer.contender import TURN_TIMEOUT_S, Entrant, TransferContender
from kvfabric.bench.transfer.workload import Pages, PageWorkload
from kvfabric.transports.lanes.ucx_settings import interface_of
from kvfabric.transports.memory import memory_of

PACKAGES = {"nixl": "nixl", "mooncake": "mooncake-transfer-engine-non-cuda"}

_SEGMENTS = "1 MiB segments"
_THREADS = "threads"
_BIG_SLICES = "1 MiB slices"

ENTRIES = {
    "nixl": [
        Entrant("nixl", "same-host", "read"),
        Entrant("nixl", "same-host", "write", pushes=True),
        Entrant("nixl", "same-host", f"read, {_THREADS}"),
        Entrant("nixl", "tcp", f"read, {_SEGMENTS}"),
        Entrant("nixl", "tcp", "write", pushes=True),
        Entrant("nixl", "tcp", f"write, {_SEGMENTS}", pushes=True),
    ],
    "mooncake": [
        Entrant("mooncake", "tcp", "read"),
        Entrant("mooncake", "tcp", f"read, {_BIG_SLICES}"),
        Entrant("mooncake", "tcp", f"write, {_BIG_SLICES}", pushes=True),
    ],
}


class Nixl(TransferContender):
    """Uses NIXL as vLLM does.

    It prepares the descriptor lists once, and makes each request from page numbers.
    """

    needs_polling = True

    def start(self) -> bytes:
        if self.device_is_host() or self.entry.lane == "tcp":
            os.environ.setdefault("UCX_NET_DEVICES", interface_of(self.host))
        if self.entry.lane == "tcp":
            os.environ["UCX_TLS"] = "tcp,self" + ("" if self.device_is_host() else ",cuda_copy")
        if _SEGMENTS in self.entry.setting:
            os.environ.update(UCX_TCP_TX_SEG_SIZE="1M", UCX_TCP_RX_SEG_SIZE="1M")
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        nixl = import_module("nixl")
        threads = 0
        if _THREADS in self.entry.setting and not self.setup.is_source:
            threads = min(len(os.sched_getaffinity(0)), 8)
        config = nixl.nixl_agent_config(enable_prog_thread=False, num_threads=threads)
        self._agent = nixl.nixl_agent("source" if self.setup.is_source else "reader", config)
        self._kind = "DRAM" if self.device_is_host() else "VRAM"
        self._address = memory_of(self.pool).address
        self._agent.register_memory([(self._address, self.setup.pool_bytes, 0, "")], self._kind)
        self._lists: dict[int, tuple[Any, Any]] = {}
        return msgspec.msgpack.encode((self._agent.get_agent_metadata(), self._address))

    def device_is_host(self) -> bool:
        """Tell whether both pools are in host memory."""
        return self.setup.device == "cpu"

    def connect(self, other: bytes) -> None:
        metadata, self._other_address = msgspec.msgpack.decode(other)
        self._other = self._agent.add_remote_agent(metadata)

    def prepare(self, workload: PageWorkload) -> None:
        page_bytes = workload.page_bytes

        def page_list(agent: str, address: int) -> Any:
            pages = np.zeros((self.setup.pool_bytes // page_bytes, 3), np.uint64)
            pages[:, 0] = address + page_bytes * np.arange(len(pages))
            pages[:, 1] = page_bytes
            return self._agent.prep_xfer_dlist(agent, pages, self._kind)

        if page_bytes not in self._lists:
            ours = page_list("NIXL_INIT_AGENT", self._address)
            self._lists[page_bytes] = ours, page_list(self._other, self._other_address)

    def move(self, remote: Pages, local: Pages, page_bytes: int) -> None:
        ours, theirs = self._lists[page_bytes]
        verb = "WRITE" if self.entry.pushes else "READ"
        here, there = (remote, local) if self.entry.pushes else (local, remote)
        request = self._agent.make_prepped_xfer(
            verb, ours, here.astype(np.int32), theirs, there.astype(np.int32)
        )
        state = self._agent.transfer(request)
        deadline = time.monotonic() + TURN_TIMEOUT_S
        while state == "PROC" and time.monotonic() < deadline:
            state = self._agent.check_xfer_state(request)
        self._agent.release_xfer_handle(request)
        if state != "DONE":
            raise OSError(f"NIXL's transfer ended in the state {state}")

    def poll(self) -> None:
        self._agent.get_new_notifs()
        if _THREADS in self.entry.setting:
            time.sleep(50e-6)  # Spinning would take a core from the reader's threads.


class Mooncake(TransferContender):
    """Uses the batch calls of Mooncake's transfer engine, over TCP."""

    _BATCH = 1024  # Mooncake refuses batches that are much larger.

    def start(self) -> bytes:
        os.environ.update(MC_FORCE_TCP="1", MC_TCP_BIND_ADDRESS=self.host)
        os.environ.update(MC_TCP_ENABLE_CONNECTION_POOL="1")
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        if _BIG_SLICES in self.entry.setting:
            os.environ["MC_TCP_SLICE_SIZE"] = str(1 << 20)
        self._engine = import_module("mooncake.engine").TransferEngine()
        self._address = memory_of(self.pool).address
        _check(self._engine.initialize(self.host, "P2PHANDSHAKE", "tcp", ""))
        _check(self._engine.register_memory(self._address, self.setup.pool_bytes))
        name = join_address(self.host, self._engine.get_rpc_port())
        return msgspec.msgpack.encode((name, self._address))

    def connect(self, other: bytes) -> None:
        self._other, self._other_address = msgspec.msgpack.decode(other)

    def move(self, remote: Pages, local: Pages, page_bytes: int) -> None:
        engine = self._engine
        pushes = self.entry.pushes
        transfer = engine.batch_transfer_sync_write if pushes else engine.batch_transfer_sync_read
        here, there = (remote, local) if pushes else (local, remote)
        for at in range(0, len(here), self._BATCH):
            ours = (self._address + here[at : at + self._BATCH] * page_bytes).tolist()
            theirs = (self._other_address + there[at : at + self._BATCH] * page_bytes).tolist()
            _check(transfer(self._other, ours, theirs, [page_bytes] * len(ours)))


def _check(status: int) -> None:
    if status:
        raise OSError(f"Mooncake returned {status}")
