"""The entry to writes by address. A write asks the other side to read, over the usual lanes."""

import threading
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, NamedTuple, Self

from numpy.typing import ArrayLike

from kvfabric.base.errors import UsageError
from kvfabric.base.net import LOOPBACK, reachable_address
from kvfabric.base.secret import check_may_listen
from kvfabric.transports.endpoint import Endpoint
from kvfabric.transports.memory import memory_of
from kvfabric.transports.registry import GPU_ONLY_LANES
from kvfabric.transports.writes.directory import Buffers
from kvfabric.transports.writes.reader import Reader
from kvfabric.transports.writes.writer import Writer

LONGEST_TIMEOUT_S = 86_400


class Totals(NamedTuple):
    """What has been `sent` or `received` over one route, and the sum of the time that it took."""

    direction: str
    transport: str
    lane: str
    bytes: int
    seconds: float


class TransferEngine:
    """Writes from this process's registered buffers to a peer's, given only their addresses.

    Any thread may use it. The arguments are those of an `Endpoint`. Peers prove to each other that
    they have the cluster's secret, and each may then write to any buffer that the other registers.
    """

    def __init__(
        self,
        transport: str = "auto",
        *,
        host: str = LOOPBACK,
        require_lane: str | None = None,
        encrypt: bool = False,
        verify: bool = False,
    ) -> None:
        host = reachable_address(host)
        check_may_listen(host, insists=encrypt)
        make = partial(Endpoint, transport, host=host, encrypt=encrypt, verify=verify)
        self._endpoints = [make(require_lane=require_lane)]
        self._closing = threading.Lock()

        @cache
        def beside_gpus() -> Endpoint:
            self._endpoints.append(make())
            return self._endpoints[-1]

        # A lane between GPUs cannot carry the metadata that an engine keeps on the host.
        self._buffers = Buffers(
            self._endpoints[0], beside_gpus if require_lane in GPU_ONLY_LANES else None
        )
        try:
            self._reader = Reader(host, self._buffers, verify)
        except BaseException:
            self._endpoints[0].close()
            raise
        self.address = self._reader.address
        """Peers write to this. It names this very engine, and not a later one on the same port."""
        self._writer = Writer(self.address, self._buffers, verify)

    def register(self, buffers: Iterable[Any]) -> None:
        """Register tensors, arrays or `Memory`, on any devices. Known ones are passed over."""
        self._buffers.add([part for each in buffers for part in memory_of(each).buffers])

    def unregister(self, addresses: Iterable[int]) -> None:
        """Withdraw the buffers that start there. Afterwards no write touches them."""
        self._buffers.remove(set(addresses))
        self._writer.wait_for_readers()

    def write(
        self,
        peer: str,
        sources: ArrayLike,
        targets: ArrayLike,
        lengths: ArrayLike,
        *,
        timeout: float = 30.0,
    ) -> None:
        """Copy `lengths[i]` bytes from our address `sources[i]` to the peer's `targets[i]`.

        Raise TransferError unless every byte has arrived. Either way, nothing copies afterwards,
        but for the slices that a frozen peer's threads have in hand. With no spans, it only asks
        whether the peer answers.
        """
        if not 0 < timeout <= LONGEST_TIMEOUT_S:
            raise UsageError(f"the timeout must be positive and at most a day, not {timeout}")
        self._writer.write(peer, (sources, targets, lengths), timeout)

    def totals(self) -> list[Totals]:
        """Count what has moved so far, by direction and route."""
        found = []
        for direction, side in ("sent", self._writer), ("received", self._reader):
            for route, (moved, spent_ns) in side.totals.copy().items():
                transport, _, lane = route.partition(":")
                found.append(Totals(direction, transport, lane, int(moved), int(spent_ns) / 1e9))
        return found

    def close(self) -> None:
        """End every write to or from this engine. Its buffers may then be freed."""
        with self._closing:
            # A writer takes a closed port for proof that nothing reads, so the reads end first.
            self._buffers.close()
            for endpoint in self._endpoints:
                endpoint.close()
            self._reader.close()
            self._writer.close()
            self._writer.wait_for_readers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
