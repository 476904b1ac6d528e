"""Moves bytes between registered regions, and knows nothing of KV. See docs/transports.md."""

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
