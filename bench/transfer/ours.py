"""kvfabric's own transports, as a contender."""

import numpy as np

from kvfabric.base.errors import LaneUnavailable
from kvfabric.bench.transfer.contender import TURN_TIMEOUT_S, TransferContender
from kvfabric.bench.transfer.workload import Pages, PageWorkload
from kvfabric.transports import Endpoint, Spans


class KVFabric(TransferContender):
    """Reads over one of kvfabric's lanes, through the public API alone."""

    def start(self) -> bytes:
        routes = f"{self.entry.name}:{self.entry.lane}"
        if self.setup.device == "cuda-to-cpu" and self.entry.name == "cuda":
            routes += ",shm:mapped"  # Host memory can be registered only with a host lane.
        self._endpoint = Endpoint(routes, host=self.host)
        self._region = self._endpoint.register(self.pool)
        return self._region.descriptor

    def connect(self, other: bytes) -> None:
        if self.setup.is_source:
            return
        self._connection = self._endpoint.connect(other, self._region)
        if self._connection.lane != self.entry.lane:
            raise LaneUnavailable("; ".join(self._connection.fallbacks) or "another lane was taken")

    def prepare(self, workload: PageWorkload) -> None:
        layer_bytes = workload.layer_pages(self.setup.pool_bytes) * workload.page_bytes
        self._layer_starts = np.arange(workload.layers) * layer_bytes

    def move(self, remote: Pages, local: Pages, page_bytes: int) -> None:
        layers = self._layer_starts
        if len(layers) == 1:
            spans = Spans(remote * page_bytes, local * page_bytes, page_bytes)
        else:
            count = len(remote) // len(layers)  # The first layer's pages are the block tables.
            blocks = remote[:count] * page_bytes, local[:count] * page_bytes
            spans = Spans.grid((layers, layers), blocks, length=page_bytes)
        self._connection.read(spans, timeout=TURN_TIMEOUT_S).wait()
