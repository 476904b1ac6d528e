"""Our transports, through the public API."""

from kvfabric.bench.transfer.contender import TURN_TIMEOUT_S, Contender
from kvfabric.bench.transfer.workload import Pages
from kvfabric.transports import Endpoint, Spans


class Ours(Contender):
    def start(self) -> bytes:
        self._endpoint = Endpoint(f"{self.entry.name}:{self.entry.lane}", host=self.host)
        self._region = self._endpoint.register(self.pool)
        return self._region.descriptor

    def connect(self, other: bytes) -> None:
        if not self.setup.is_source:
            self._connection = self._endpoint.connect(other, self._region)

    def move(self, remote: Pages, local: Pages, page_bytes: int) -> None:
        spans = Spans(remote * page_bytes, local * page_bytes, page_bytes)
        self._connection.read(spans, timeout=TURN_TIMEOUT_S).wait()
