"""Reading byte ranges from another process's memory. Nothing here knows of KV.

Start at `endpoint.py`. An `Endpoint` registers memory as a `Region`, and opens a `Connection` to a
peer's region. `Connection.read` takes `Spans` and returns a `Read`. A transport, such as `ucx`,
offers one or more lanes, such as `rdma`; the pair `ucx:rdma` is called a route. The transports
in `lanes/` implement `interface.py`, as plug-ins do, and build their links from `native_link.py`,
`blocking.py` or `gpu/copier.py`. `writes/` builds writes by address on all this. The manual's page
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
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import CopyPath
from kvfabric.transports.interface import Link, Transfer, Transport
from kvfabric.transports.memory import Memory
from kvfabric.transports.native_link import MemoryLink, StreamLink, serve_stream
from kvfabric.transports.region import Region
from kvfabric.transports.shared_memory import allocate
from kvfabric.transports.spans import Spans
from kvfabric.transports.writes.engine import TransferEngine

__all__ = [
    "BlockingLink",
    "Connection",
    "CopierLink",
    "CopyPath",
    "Endpoint",
    "LaneUnavailable",
    "Link",
    "Memory",
    "MemoryLink",
    "Read",
    "Region",
    "Spans",
    "StreamLink",
    "Transfer",
    "TransferCancelled",
    "TransferEngine",
    "TransferError",
    "TransferTimeout",
    "Transport",
    "UsageError",
    "allocate",
    "serve_stream",
]
