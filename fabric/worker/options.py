"""What a worker is started with, and checking it before anything slow happens."""

from dataclasses import dataclass, field

from kvfabric.base.errors import check_choice
from kvfabric.base.net import LOOPBACK, reachable_address
from kvfabric.base.secret import check_may_listen
from kvfabric.cache.options import CacheOptions
from kvfabric.transports.registry import routes_for

DTYPES = ("auto", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class WorkerOptions:
    """Holds the settings that a worker of any engine is started with. Each field is a flag."""

    model: str
    host: str = LOOPBACK
    transport: str = "auto"
    require_lane: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    kv_memory: int | None = None
    max_model_len: int | None = None
    encrypt: bool = False
    verify: bool = False
    streaming: bool = True
    weights_revision: str | None = None
    cache: CacheOptions = field(default_factory=CacheOptions)

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, DTYPES)
        routes_for(self.transport, self.require_lane, self.encrypt)
        check_may_listen(reachable_address(self.host), insists=self.encrypt)
