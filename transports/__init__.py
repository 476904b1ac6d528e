"""This package reads byte ranges from another process's memory. It knows nothing of KV.

Start at `endpoint.py`. An `Endpoint` registers memory as a `Region`, and opens a `Connection` to a
peer's region. `Connection.read` takes `Spans` and returns a `Read`. A transport, such as `ucx`,
offers one or more lanes, such as `rdma`; the pair `ucx:rdma` is called a route. The manual's page
is docs/transports.md.
"""

from kvfabric.base.errors import (
    LaneUnavailable,
    TransferCancelled,
    TransferError,
    TransferTimeout,
    UsageError,
)
from kvfabric.transports.blocking import BlockingLink
from kvfabric.transports.connection import Connection, Read
from kvfabric.transports.endpoint import Endpoint
from kvfabric.transports.interface import Link, Transfer, Transport
from kvfabric.transports.memory import Memory
from kvfabric.transports.region import Region
from kvfabric.transports.shared_memory import allocate
from kvfabric.transports.spans import Spans

__all__ = [
    "BlockingLink",
    "Connection",
    "Endpoint",
    "LaneUnavailable",
    "Link",
    "Memory",
    "Read",
    "Region",
    "Spans",
    "Transfer",
    "TransferCancelled",
    "TransferError",
    "TransferTimeout",
    "Transport",
    "UsageError",
    "allocate",
]
