"""The types of the C core, whose source is in native/.

The C core trusts its callers with addresses, and checks each offset against its memory.
"""

from collections.abc import Callable
from socket import socket
from typing import NewType

import numpy as np
from numpy.typing import NDArray

from kvfabric.transports.interface import Fault
from kvfabric.transports.lanes.encrypted import Sealing
from kvfabric.transports.writes.reader import Lease

Table = NewType("Table", object)
MemoryMap = NewType("MemoryMap", object)
Reader = NewType("Reader", object)
Copier = NewType("Copier", object)
Lane = NewType("Lane", object)
UcxRegion = NewType("UcxRegion", object)
WriteChannel = NewType("WriteChannel", object)

Column = NDArray[np.int64]
Measured = tuple[Table, int, int, int, int]
"""A table of spans, then its span count, byte count, remote end and local end."""
Cursor = tuple[int, int, int, int]

WIRE_SPANS: int
WIRE_WORDS: int
MAX_BUFFERS: int
RING_BYTES: int
WRITE_ENTRIES: int
WRITE_GRACE_NS: int

# ---- spans and memory. Bad input raises ValueError. ----

def memory_map(places: NDArray[np.uint64], /) -> MemoryMap:
    """Describe a region to the C core. `places` has an (address, size) row for each buffer."""

def memory_id(memory: MemoryMap, /) -> int:
    """Return a number that identifies the map in a callback."""

def table_of_spans(remote: Column, local: Column, length: Column, /) -> Measured:
    """Check and merge a flat list of spans."""

def table_of_grids(grids: list[tuple[list[tuple[Column, Column]], int]], /) -> Measured:
    """Check and merge grids. Each grid is given as its axes and the length of its spans."""

def folded(table: Table, /) -> Measured | None:
    """Return a flat list as grids, or None if it has no pattern."""

def rows(table: Table, /) -> bytes:
    """List the table's spans as (remote, local, length) rows of 64-bit integers."""

def addresses(table: Table, source: MemoryMap, target: MemoryMap, /) -> bytes:
    """Do the same with addresses in place of offsets, and split spans where a buffer ends."""

def cut(
    table: Table, cursor: Cursor, max_bytes: int, max_spans: int, /
) -> tuple[Measured, Cursor] | None:
    """Return the next slice and cursor, or None at the end. The first cursor is all zeros."""

def packed(slice: Table, remote_side: bool, /) -> Measured:
    """Return the slice with one side laid end to end: the remote side, or else the local."""

def swapped(slice: Table, /) -> Measured:
    """Return the slice with its remote and its local side exchanged."""

def encode(slice: Table, /) -> bytes:
    """Serialize a slice as a request for its remote side."""

def decode(request: bytes, size: int, /) -> Measured:
    """Parse a request, and check that it lies within `size` bytes."""

def copy(table: Table, source: MemoryMap, target: MemoryMap, streaming: bool, /) -> None:
    """Copy within this process. With `streaming`, the stores bypass the CPU's caches."""

def choose_copy(instruction_set: str | None = None, /) -> str | None:
    """Choose the instruction set for streaming stores, and return its name."""

# ---- reads. A reader's sockets and memory must last until it has been closed. ----

class Transfer:
    """A native read in progress. It implements `interface.Transfer`."""

    def done(self) -> bool: ...
    def wait(self, timeout: float = ..., /) -> None: ...
    def cancel(self) -> None: ...
    def fileno(self) -> int: ...
    def fault(self) -> Fault | None: ...

def read(reader: Reader, table: Table, into: MemoryMap, timeout: float, /) -> Transfer: ...
def close_reader(reader: Reader, /) -> None: ...
def shm_reader(remote: MemoryMap, pid: int, lifeline: int, threads: int, /) -> Reader: ...
def stream_reader(
    sockets: list[socket], slice_bytes: int, sealing: Sealing | None, /
) -> Reader: ...
def stream_serve(socket: int, memory: MemoryMap, sealing: Sealing | None, /) -> None: ...
def callback_reader(move: Callable[[Measured, int, float], Fault | None], /) -> Reader:
    """`move` gets a slice, the `memory_id` of its destination, and the seconds that are left."""

# ---- writes by address ----

def locate(
    ours: bytes,
    theirs: bytes,
    sources: list[int] | Column,
    targets: list[int] | Column,
    lengths: list[int] | Column,
    count: int,
    /,
) -> list[tuple[int, int, Measured]]:
    """Return a flat table for each pair of regions. Raise LookupError for an unknown address."""

def write_channel(socket: int, sealing: Sealing, /) -> WriteChannel: ...
def write_ask(
    channel: WriteChannel,
    link: tuple[int, int, bool],
    slice: Table | None,
    deadline_ns: int,
    lead_ns: int,
    /,
) -> tuple[int, str, int]:
    """Return the verdict, its text, and at least how far the reader's clock is ahead of ours."""

def write_serve(
    channel: WriteChannel,
    find: Callable[[int, int, bool, Lease | None, float], Lease | str | None],
    /,
) -> None:
    """`find` gets a link's key, its last lease if that has failed, and the seconds that are left.

    It returns a lease, or why there is none, or None if it does not know one of the regions.
    """

# ---- GPUs ----

def copier_start(context: int, kernel: int, blocks: int, slice_bytes: int, /) -> Copier: ...
def copier_reader(copier: Copier, source: MemoryMap, lifeline: int, /) -> Reader: ...
def staging_reader(
    lane: Reader,
    gatherer: int,
    sealing: Sealing | None,
    ring_and_scatterer: tuple[MemoryMap, Reader] = ...,
    /,
) -> Reader: ...
def staging_serve(
    socket: int, sealing: Sealing | None, gatherer: Reader, size: int, ring: MemoryMap, /
) -> None: ...

# ---- UCX ----

def ucx_load(path: str, /) -> tuple[int, int, int]: ...
def ucx_open(
    one_sided: bool, streams: int, settings_by_rail: tuple[dict[str, str], ...], keep: object, /
) -> tuple[Lane, tuple[bytes, ...]]:
    """Return the lane and the addresses of its serving workers. `keep` outlives its threads."""

def ucx_register(
    lane: Lane, memory: MemoryMap, on_gpu: bool, token: bytes, /
) -> tuple[UcxRegion, tuple[bytes, ...], MemoryMap]:
    """Return the region, the keys for peers, and the map for our own reads into this memory."""

def ucx_unregister(lane: Lane, region: UcxRegion, /) -> bool:
    """Return False if replies still point into the memory. Then keep it, and call again later."""

def ucx_gets_reader(
    lane: Lane,
    workers: tuple[bytes, ...],
    remote: MemoryMap,
    keys: tuple[bytes, ...],
    lifeline: int,
    eventless_transport: str,
    /,
) -> tuple[Reader, tuple[str, ...]]:
    """Also return, for each link, the transports that UCX has chosen, with spaces between them."""

def ucx_messages_reader(
    lane: Lane, workers: tuple[bytes, ...], token: bytes, slice_bytes: int, /
) -> Reader: ...
def ucx_close(lane: Lane, /) -> None: ...
