"""What vLLM carries between the connector's scheduler half and its ranks."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvfabric.control.messages import Receipt, Shard, Ticket
from kvfabric.handoff.pull import Wanted


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    shard: Shard


@dataclass
class Part:
    ticket: Ticket
    prompt_key: bytes
    wanted: list[Wanted]


@dataclass
class Pull:
    request: str
    parts: list[Part]
    failure: str | None
    """Set if it is known to be hopeless, and vLLM's policy is to fail it."""


@dataclass
class Write:
    """A streamed prefill's part in this step."""

    ticket: str
    announced: int
    stop: int


@dataclass
class Step(KVConnectorMetadata):
    lender: str
    pulls: list[Pull] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)


@dataclass
class Outcome:
    request: str
    receipt: Receipt
    failure: str | None


@dataclass
class Outcomes(KVConnectorWorkerMetadata):
    each: list[Outcome]

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(self.each + other.each)
