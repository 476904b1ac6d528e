"""What a worker is started with, and checking it before anything slow happens."""

from dataclasses import dataclass

from kvfabric.base.errors import UsageError
from kvfabric.base.net import LOOPBACK, reachable_address
from kvfabric.transports.registry import routes_for

DTYPES = ("auto", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class WorkerOptions:
    model: str
    host: str = LOOPBACK
    transport: str = "auto"
    require_lane: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    kv_memory: int | None = None
    max_model_len: int | None = None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise UsageError(f"unknown --dtype {self.dtype!r}. Choose from: {', '.join(DTYPES)}.")
        routes_for(self.transport, self.require_lane)
        reachable_address(self.host)
