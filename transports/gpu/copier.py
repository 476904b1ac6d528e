"""Makes the GPU copy kernel a link. CUDA IPC, staging and checksums all use it."""

import contextlib
import socket
import threading
from collections.abc import Iterable

from kvfabric.transports import _core
from kvfabric.transports.gpu.device import CopyPath, device
from kvfabric.transports.gpu.pinning import pin_all
from kvfabric.transports.memory import Memory, Place, memory_map
from kvfabric.transports.native_link import NativeLink, file_of


class CopierLink(NativeLink):
    """Copies with a kernel from `source`, whose addresses the GPU must be able to reach.

    Any thread may use it. A destination in host memory is pinned when it is first used, and stays
    pinned until the link closes.
    """

    def __init__(
        self,
        gpu: int,
        path: CopyPath,
        source: Iterable[Place],
        resources: contextlib.ExitStack | None = None,
        lifeline: socket.socket | None = None,
    ) -> None:
        self._gpu = device(gpu)
        reader = _core.copier_reader(self._gpu.copier(path), memory_map(source), file_of(lifeline))
        super().__init__(reader, resources, lifeline)
        self._on_host: dict[Memory, _core.MemoryMap] = {}
        self._pinning = threading.Lock()

    def destination(self, into: Memory) -> "_core.MemoryMap":
        if into.gpu is not None:
            return into._map
        with self._pinning:
            if into not in self._on_host:
                self._on_host[into] = memory_map(pin_all(into, self._gpu, self._resources))
            return self._on_host[into]
