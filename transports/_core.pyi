"""The C core. It trusts its callers with addresses: `Connection` checks every span first."""

from socket import socket
from typing import NewType

import numpy as np
from numpy.typing import NDArray

from kvfabric.transports.encrypted import Sealing
from kvfabric.transports.interface import Transfer

Table = NewType("Table", object)
Reader = NewType("Reader", object)
Lane = NewType("Lane", object)

def pack(
    remote: NDArray[np.int64], local: NDArray[np.int64], length: NDArray[np.int64], /
) -> tuple[Table, int, int, int, int]:
    """Checks and merges spans. Also returns their count, bytes, remote end and local end."""

def unpack(table: Table, /) -> bytes: ...
def gather(table: Table, source: int, buffer: int, start: int, size: int, /) -> None:
    """The local side of the spans lies end to end, and `buffer` gets that stretch of it."""

def scatter(table: Table, buffer: int, target: int, start: int, size: int, /) -> None:
    """The other way round: `buffer` holds that stretch of their remote side."""

def read(reader: Reader, table: Table, local: int, handle: int, timeout: float, /) -> Transfer: ...
def close_reader(reader: Reader, /) -> None: ...
def shm_reader(remote: int, pid: int, lifeline: int, threads: int, keep: object, /) -> Reader:
    """`keep`, here and below, is held until the native threads have ended."""

def stream_reader(sockets: list[socket], sealing: Sealing | None, /) -> Reader: ...
def stream_serve(socket: int, address: int, size: int, sealing: Sealing | None, /) -> None: ...
def choose_copy(instruction_set: str | None = None, /) -> str | None: ...
def ucx_load(path: str, /) -> tuple[int, int, int]: ...
def ucx_open(
    one_sided: bool, streams: int, settings: dict[str, str], keep: object, /
) -> tuple[Lane, tuple[bytes, ...]]:
    """Returns the lane and the addresses of its serving workers."""

def ucx_register(
    lane: Lane, address: int, size: int, on_gpu: bool, token: bytes, /
) -> tuple[bytes, int]:
    """Returns the key for peers, and the handle for our own reads into this memory."""

def ucx_connect(
    lane: Lane, workers: tuple[bytes, ...], key: bytes, remote_base: int, /
) -> Reader: ...
def ucx_close(lane: Lane, /) -> None: ...
