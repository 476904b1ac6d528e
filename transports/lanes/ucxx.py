"""The `ucxx` transport reaches UCX through UCXX, the continuation of ucx-py.

UCXX's Python API has no gets and no vectored sends, so pages are gathered into one tagged message
and scattered again. Requests go over a socket, because UCXX's listeners bind every interface.
"""

import socket
import time
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from kvfabric.base.errors import LaneUnavailable, TransferError, describe
from kvfabric.base.net import listen_for_peers
from kvfabric.base.sizes import KIB, MIB
from kvfabric.transports.blocking import BlockingLink
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.sockets import (
    Listener,
    check_connected,
    receive_frame,
    send_frame,
    shut_down,
)
from kvfabric.transports.lanes.ucx_library import load_ucx
from kvfabric.transports.lanes.ucx_settings import settings_for
from kvfabric.transports.memory import Memory, memory_of
from kvfabric.transports.spans import (
    REQUEST_BYTES,
    Spans,
)

MESSAGE_BYTES = 4 * MIB
_ADDRESS_BYTES = 64 * KIB
_TICK_MS = 20
_SEND_TIMEOUT_S = 600.0


class _UcxxChannel:
    """A channel is the UCXX worker and endpoint of one connection. One thread at a time uses it.

    UCX only ever touches `buffer`, and never a pool.
    """

    def __init__(self, context: Any, control: socket.socket) -> None:
        api = import_module("ucxx._lib.libucxx")
        self.buffer = np.empty(MESSAGE_BYTES, np.uint8)
        self.memory = memory_of(self.buffer)
        self._array = import_module("ucxx._lib.arr").Array
        self._tag = api.UCXXTag(0)
        self._control = control
        self._worker = api.UCXWorker(context)
        self._worker.init_blocking_progress_mode()
        send_frame(control, bytes(self._worker.address))
        address = api.UCXAddress.create_from_buffer(receive_frame(control, _ADDRESS_BYTES))
        self._endpoint = api.UCXEndpoint.create_from_worker_address(self._worker, address, True)

    def move(self, size: int, timeout: float, *, sending: bool) -> None:
        """Send or receive the first `size` bytes of the buffer, and block until that is done."""
        start = self._endpoint.tag_send if sending else self._endpoint.tag_recv
        request = start(self._array(self.buffer[:size]), self._tag)
        deadline = time.monotonic() + timeout
        while not request.completed:
            check_connected(self._control)
            if time.monotonic() > deadline:
                raise TimeoutError
            self._worker.progress_worker_event(_TICK_MS)
        request.check_error()

    def close(self) -> None:
        self._endpoint.close_blocking()
        self._worker.cancel_inflight_requests()
        del self._endpoint, self._worker


def _serve(control: socket.socket, shared: tuple[Any, Memory]) -> None:
    context, memory = shared
    tcp.tune(control)
    channel = _UcxxChannel(context, control)
    try:
        while True:
            request = receive_frame(control, REQUEST_BYTES)
            spans = Spans.from_request(request, memory.size, MESSAGE_BYTES)
            spans.gathering().copy(memory, channel.memory)
            channel.move(spans.nbytes, _SEND_TIMEOUT_S, sending=True)
    finally:
        channel.close()


class _UcxxLink(BlockingLink):
    """Requests each slice over the socket, and receives it as one UCXX message."""

    slice_bytes = MESSAGE_BYTES

    def __init__(self, context: Any, control: socket.socket) -> None:
        super().__init__()
        self._control = control
        self._channel: _UcxxChannel | None = _UcxxChannel(context, control)

    def copy(self, spans: Spans, into: Memory, timeout: float) -> None:
        assert self._channel
        self._control.settimeout(timeout)
        send_frame(self._control, spans.request())
        self._channel.move(spans.nbytes, timeout, sending=False)
        spans.scattering().copy(self._channel.memory, into, streaming=True)

    def interrupt(self) -> None:
        shut_down(self._control)

    def close(self) -> None:
        super().close()
        channel = self._channel
        self._channel = None
        if channel:
            channel.close()
        self._control.close()


class UcxxTransport(Transport):
    """Serves host memory through UCXX. It belongs to one endpoint."""

    lanes = ("rdma", "tcp")

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._contexts: dict[str, Any] = {}
        self._listener: Listener[tuple[Any, Memory]] | None = None

    def _context(self, lane: str) -> Any:
        if lane not in self._contexts:
            try:
                # Import UCXX before load_ucx runs, so that the process uses UCXX's libucp.
                api = import_module("ucxx._lib.libucxx")
            except ImportError as error:
                raise LaneUnavailable(
                    f"UCXX does not load ({describe(error)}). Install it: pip install ucxx-cu13"
                ) from None
            ours = settings_for(lane, self.host, None, load_ucx)
            # The other settings only suit the way in which our own C core uses UCX.
            names = ["TLS", "NET_DEVICES", "TCP_AF_PRIO", "TCP_PORT_RANGE"]
            names += ["TCP_TX_SEG_SIZE", "TCP_RX_SEG_SIZE", "ALLOC_PRIO"]
            settings = {name: ours[name] for name in names if name in ours}
            try:
                features = api.Feature.TAG, api.Feature.WAKEUP
                self._contexts[lane] = api.UCXContext(settings, features)
            except Exception as error:
                raise LaneUnavailable(f"UCXX could not start: {describe(error)}") from None
        return self._contexts[lane]

    def register(self, memory: Memory, lane: str) -> bytes:
        shared = self._context(lane), memory
        self._listener = self._listener or Listener(listen_for_peers(self.host), _serve)
        token = self._listener.share(memory, shared)
        return msgspec.msgpack.encode(tcp.TcpAddress(self.host, self._listener.address[1], token))

    def unregister(self, memory: Memory, lane: str) -> None:
        if self._listener:
            self._listener.withdraw(memory)

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        context = self._context(lane)
        control = tcp.dial(msgspec.msgpack.decode(address, type=tcp.TcpAddress), timeout)
        try:
            return _UcxxLink(context, control)
        except Exception as error:
            control.close()
            raise TransferError(f"UCXX could not reach the peer: {describe(error)}") from None

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._contexts.clear()
