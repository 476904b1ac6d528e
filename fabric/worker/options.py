"""A worker's settings, for any engine. Making the record checks it, before anything slow."""

from dataclasses import MISSING, dataclass, field
from typing import Annotated

import msgspec

from kvfabric.base import net
from kvfabric.base.errors import UsageError, check_choice
from kvfabric.base.secret import check_may_listen, control_secret
from kvfabric.base.settings import flag
from kvfabric.cache.options import CacheOptions, Lanes

Seconds = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class WorkerOptions:
    """The flags of `up` and `worker`, and the settings of a connector inside a user's server."""

    model: str = flag(MISSING, "A Hugging Face name, or a folder.")
    host: str = net.LOOPBACK
    transport: str = flag("auto", "auto, a name (ucx), one lane (ucx:tcp), or a list of those.")
    require_lane: str | None = flag(None, "Refuse to start without this lane; use no slower one.")
    encrypt: bool = flag(False, "Let no KV leave a host unencrypted, even by RDMA or NVLink.")
    verify: bool = flag(False, "Checksum every transfer, end to end.")
    data_ports: str | None = flag(None, "Open only these ports for peers.", metavar="LOW-HIGH")
    weights_revision: str | None = flag(
        None, "Your name for weights that cannot be hashed.", metavar="NAME"
    )
    cache: CacheOptions = field(default_factory=CacheOptions)

    # For an engine that kvfabric starts. A user's own server has flags of its own for these.
    dtype: str = flag(
        "auto", "float32, float16, bfloat16, or auto: the model's on a GPU, else float32."
    )
    device: str = flag("auto", "auto, cpu, cuda or cuda:N.")
    kv_memory: int | None = flag(None, "Each worker's KV pool.", is_size=True, least=1)
    max_model_len: int | None = flag(None, "The longest prompt plus answer, in tokens.", least=2)
    streaming: bool = flag(True, "For benchmarks.", is_hidden=True)

    # For a connector. docs/vllm.md says what they mean.
    router: str | None = None
    id: str | None = None
    url: str | None = None
    peer_port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)] | None = None
    recompute: bool = True
    kv_lease_duration: Seconds = 30.0
    stall_timeout: Seconds = 60.0

    def __post_init__(self) -> None:
        from kvfabric.transports.registry import routes_for  # Late, so that --help is quick.

        check_choice("dtype", self.dtype, ("auto", "float32", "float16", "bfloat16"))
        net.parse_ports(self.data_ports)  # raises for a bad range
        routes_for(self.transport, self.require_lane, self.encrypt)
        check_may_listen(net.reachable_address(self.host), insists=self.encrypt)
        if self.peer_port and not control_secret():
            raise UsageError(
                "`peer_port` needs a cluster secret, since a request can name any address as a "
                "peer. Give every worker the same KVFABRIC_SECRET or KVFABRIC_SECRET_FILE."
            )

    @property
    def lanes(self) -> Lanes:
        """How other hosts reach the worker's memory."""
        return Lanes(self.host, self.transport, self.require_lane, self.encrypt, self.verify)
