"""A rank's side of a load from the tiers: it copies its heads out of the staging memory."""

import asyncio
import contextlib
import secrets
from typing import Any, NamedTuple

from kvfabric.base.errors import HandoffError
from kvfabric.control.channel import DealerSocket
from kvfabric.control.messages import NextPart, Receipt, Refusal, Shard, Staged
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.handle import TaskHandle
from kvfabric.handoff.pools import Copy, PeerPool
from kvfabric.handoff.streaming import Destination
from kvfabric.handoff.tables import Blocks, destination_in

PART_TIMEOUT_S = 600.0
"""A part may have to wait for a slot behind many other loads."""


class StagingTicket(NamedTuple):
    """Tells a rank which load to ask for, where to ask, and which memory to copy from."""

    load: str
    address: str
    shard: Shard


class StagedLoads:
    """Fills one rank's blocks from its engine's one `Staging`, with its agent's pool and loop.

    Any thread may call `load`. Closing the agent cancels the loads.
    """

    def __init__(self, agent: KVAgent) -> None:
        self._pool = agent._own_pool()
        self._loop = agent._loop
        self._connecting = asyncio.Lock()
        self._staging: tuple[DealerSocket, PeerPool] | None = None
        self._answers: dict[str, asyncio.Queue[Staged | Refusal]] = {}

    def load(
        self, ticket: StagingTicket, blocks: Blocks, *, tokens: range, after: Any
    ) -> TaskHandle[Receipt]:
        """Start a load. The arguments and the result are as for `KVAgent.load`."""
        destination = destination_in(self._pool, blocks, tokens, after)
        return TaskHandle(self._loop, self._load(ticket, destination, tokens.start))

    async def _load(self, ticket: StagingTicket, destination: Destination, start: int) -> Receipt:
        socket, staging = await self._connect(ticket)
        answers = self._answers[ticket.load] = asyncio.Queue()
        receipt = Receipt()
        index = 0
        try:
            while True:
                socket.send(NextPart(ticket.load, self._pool.rank, index))
                async with asyncio.timeout(PART_TIMEOUT_S):
                    part = await answers.get()
                if isinstance(part, Refusal):
                    raise HandoffError(part.reason)
                if not part.blocks:
                    return receipt
                tokens = range(max(part.start, start), part.stop)
                copies = [
                    Copy(group, range(layout.layers), tokens, part.blocks[group], ours)
                    for group, (layout, ours) in enumerate(
                        zip(self._pool.layouts, destination.tables, strict=True)
                    )
                ]
                await staging.copy(copies, receipt, destination.after)
                index += 1
        finally:
            del self._answers[ticket.load]

    async def _connect(self, ticket: StagingTicket) -> tuple[DealerSocket, PeerPool]:
        async with self._connecting:
            if self._staging is None:
                staging = await self._pool.connect([ticket.shard])
                socket = DealerSocket(ticket.address, secrets.token_hex(8))
                self._loop.spawn(self._listen(socket))
                self._staging = socket, staging
            return self._staging

    async def _listen(self, socket: DealerSocket) -> None:
        with contextlib.closing(socket):
            async for message in socket:
                if isinstance(message, Staged | Refusal):
                    load = message.load if isinstance(message, Staged) else message.ticket
                    if load in self._answers:
                        self._answers[load].put_nowait(message)
