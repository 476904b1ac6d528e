"""This module copies between two memories of one process, with the copiers that lanes use."""

import contextlib

from kvfabric.transports import _core
from kvfabric.transports.connection import Opened
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import Path, device
from kvfabric.transports.gpu.pinning import pin_all, pin_in_pieces
from kvfabric.transports.interface import Link
from kvfabric.transports.memory import Memory
from kvfabric.transports.native_link import NO_SOCKET, NativeLink, reader_threads
from kvfabric.transports.registry import Route

_OUR_OWN_PROCESS = 0


def open_within(source: Memory, into: Memory, timeout: float) -> Opened:
    """Open a link from `source` to `into`. If one is on a GPU, the other is pinned in pieces."""
    route = Route("local", "cpu" if source.gpu is None and into.gpu is None else "gpu")
    return Opened(route, _link(source, into), skipped=[], staged=False)


def _link(source: Memory, into: Memory) -> Link:
    with contextlib.ExitStack() as resources:
        if into.gpu is not None:
            gpu = device(into.gpu)
            pin_in_pieces(source, gpu, resources)
            return CopierLink(gpu, Path.FROM_HOST, pin_all(source, gpu, resources), resources)
        if source.gpu is not None:
            gpu = device(source.gpu)
            pin_in_pieces(into, gpu, resources)
            return CopierLink(gpu, Path.TO_HOST, source._places, resources)
    return NativeLink(_core.shm_reader(source._map, _OUR_OWN_PROCESS, NO_SOCKET, reader_threads()))
