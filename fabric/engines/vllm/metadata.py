"""What vLLM carries between the connector's scheduler side and its worker sides."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvfabric.cache.ranks import RankAddress
from kvfabric.engines.vllm.loads import RankLoad, RankOutcome
from kvfabric.engines.vllm.pool.groups import LayerGroup


@dataclass
class RankHandshake(KVConnectorHandshakeMetadata):
    """Describes one rank's KV cache to the scheduler side, at the start and on waking."""

    agent: bytes
    groups: list[LayerGroup]
    kernel_block_sizes: list[int]
    decided: dict[str, bool]
    """The settings that the rank's model has chosen by itself."""
    caches_prefixes: bool
    """A model's constructor may turn that off, which a scheduler in another process never sees."""
    token_bytes: int
    gpu: int | None
    pulse: str
    """The address of its `RankPulse`."""
    slab_client_address: RankAddress
    """It is told here what to copy to and from the cache."""


@dataclass
class StepOrders(KVConnectorMetadata):
    """Tells the ranks what to do in one engine step."""

    loads: list[RankLoad] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    mark: int | None = None
    """Each rank answers this once its device has finished all earlier steps."""
    writes: dict[bytes, int] = field(default_factory=dict)
    """Maps the ticket of each streamed prefill to the tokens that it has after this step."""
    written: list[bytes] = field(default_factory=list)
    """The tickets of prefills that earlier steps have finished, drafter and all."""
    sent: list[str] = field(default_factory=list)
    """The requests whose offers have ended. vLLM frees their blocks once all ranks say so."""


@dataclass
class Outcomes(KVConnectorWorkerMetadata):
    """Carries the outcomes of one step to the scheduler side."""

    each: list[RankOutcome]
    passed_marks: list[int]

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(self.each + other.each, self.passed_marks + other.passed_marks)
