"""SGLang's interface of a transfer engine, on top of kvfabric's."""

import logging
import os
from dataclasses import dataclass
from typing import Annotated

import msgspec
from sglang.srt.distributed.device_communicators.kv_transfer_engine import KVTransferEngine
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    get_ib_devices_for_gpu,
)

from kvfabric.base import settings
from kvfabric.base.errors import KVFabricError, describe
from kvfabric.engines.sglang.transfer.metrics import Metrics
from kvfabric.transports import Memory, TransferEngine

log = logging.getLogger(__name__)

PROBE_TIMEOUT_S = 1.0


@dataclass(frozen=True)
class TransferOptions:
    """The engine's settings, each from its variable. docs/sglang.md says what they mean."""

    host: str | None = None
    transport: str = "auto"
    require_lane: str | None = None
    encrypt: bool = False
    verify: bool = False
    # After an abort, a decode server holds the request's pages for 30 s. This must be less.
    transfer_timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 25.0


class KVFabricTransferEngine(KVTransferEngine):
    """One rank's engine. SGLang calls it from many threads, whose writes must never raise."""

    def __init__(self, hostname: str, gpu_id: int | None = None, ib_device: str | None = None):
        options = TransferOptions(**settings.read(TransferOptions, "the transfer engine", {}))
        self.ib_device = get_ib_devices_for_gpu(ib_device, gpu_id or 0)
        if self.ib_device:
            os.environ.setdefault("UCX_NET_DEVICES", self.ib_device.replace(" ", ""))
        self._timeout = options.transfer_timeout
        self._engine = TransferEngine(
            options.transport,
            host=options.host or hostname,
            require_lane=options.require_lane,
            encrypt=options.encrypt,
            verify=options.verify,
        )
        self._metrics = Metrics(self._engine)
        self.session_id = self._engine.address
        log.info("kvfabric carries the KV from prefill to decode, as %s", self.session_id)

    def register(self, ptr: int, length: int) -> None:
        self.batch_register([ptr], [length])

    def deregister(self, ptr: int) -> None:
        if self.batch_deregister([ptr]):
            raise RuntimeError(f"kvfabric could not deregister {ptr:#x}")

    def batch_register(self, ptrs: list[int], lengths: list[int]) -> None:
        try:
            self._engine.register(Memory.at(*each) for each in zip(ptrs, lengths, strict=True))
        except (KVFabricError, ValueError) as error:
            raise RuntimeError(f"kvfabric could not register a buffer: {error}") from None

    def batch_deregister(self, ptrs: list[int]) -> int:
        try:
            self._engine.unregister(ptrs)
        except KVFabricError as error:
            log.error("kvfabric could not deregister a buffer: %s", error)
            return -1
        return 0

    def batch_transfer_sync(
        self,
        session_id: str,
        buffers: list[int],
        peer_buffer_addresses: list[int],
        lengths: list[int],
        intent: object = None,
    ) -> int:
        try:
            self._engine.write(
                session_id, buffers, peer_buffer_addresses, lengths, timeout=self._timeout
            )
        except Exception as error:
            log.error("kvfabric: %s", describe(error))
            self._metrics.failures.inc()
            return -1
        return 0

    def send_probe(self, peer_session_id: str) -> int:
        try:
            self._engine.write(peer_session_id, [], [], [], timeout=PROBE_TIMEOUT_S)
        except KVFabricError as error:
            log.debug("kvfabric: %s", error)
            return -1
        return 0
