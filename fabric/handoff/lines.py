"""A reader's lines to lenders, and the loans that run over them."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from kvfabric.control.channel import DealerSocket
from kvfabric.control.messages import Offer, Ping, Shard, Ticket
from kvfabric.handoff.leases import TICK_S
from kvfabric.handoff.loan import Loan

IDLE_TICKS = 1200
PING_TICKS = 6


class Line:
    """Everything we have open to one life of one lender."""

    def __init__(self, address: str) -> None:
        self.spoke = DealerSocket(address, secrets.token_hex(8))
        self.loans: dict[str, list[Loan]] = {}
        """By ticket."""
        self.shards: list[Shard] | None = None
        self.route: asyncio.Task[Any] | None = None
        self.on_close: Callable[[], Awaitable[None]] | None = None
        self.idle_ticks = self._silent_ticks = 0
        self._listener = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        async for message in self.spoke:
            self._silent_ticks = 0
            if isinstance(message, Offer) and message.shards:
                self.shards = self.shards or message.shards
            for loan in self.loans.get(getattr(message, "ticket", ""), ()):
                loan.handle(message)

    def tick(self) -> None:
        for loans in self.loans.values():
            for loan in loans:
                loan.tick(lender_is_alive=not self._silent_ticks)
        self.idle_ticks += 1
        self._silent_ticks += 1
        if self.loans or self._silent_ticks % PING_TICKS == 0:
            self.spoke.send(Ping())

    @property
    def is_spent(self) -> bool:
        """A dead lender's pool stays allocated for as long as we have it mapped."""
        is_dead = self._silent_ticks > 3 * PING_TICKS
        return not self.loans and (is_dead or self.idle_ticks > IDLE_TICKS)

    async def close(self) -> None:
        self._listener.cancel()
        self.spoke.close(linger_ms=200)  # a last release may still be queued
        if self.on_close:
            await self.on_close()


class Lines:
    """`run` must be running."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], Line] = {}

    async def run(self) -> None:
        closing: set[asyncio.Task[None]] = set()
        try:
            while True:
                await asyncio.sleep(TICK_S)
                for key, line in list(self._lines.items()):
                    line.tick()
                    if line.is_spent:
                        closing.add(task := asyncio.create_task(self._lines.pop(key).close()))
                        task.add_done_callback(closing.discard)
        finally:
            while self._lines:
                await self._lines.popitem()[1].close()

    @contextlib.contextmanager
    def borrow(
        self, ticket: Ticket, reader: str, readers: int, layers: int, *, needs_shards: bool = True
    ) -> Iterator[tuple[Line, Loan]]:
        """Asks for the lease, and renews it. An exception gives it up."""
        key = ticket.address, ticket.incarnation
        if key not in self._lines:
            self._lines[key] = Line(ticket.address)
        line = self._lines[key]
        loan = Loan(ticket, reader, readers, layers, line.spoke.send)
        loan.needs_shards = needs_shards and line.shards is None
        line.loans.setdefault(ticket.id, []).append(loan)
        try:
            loan.ask()
            yield line, loan
        except BaseException:
            loan.give_up()
            raise
        finally:
            line.loans[ticket.id].remove(loan)
            if not line.loans[ticket.id]:
                del line.loans[ticket.id]
            line.idle_ticks = IDLE_TICKS if loan.went_silent else 0
