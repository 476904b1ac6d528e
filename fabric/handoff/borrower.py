"""The decoder's side of the handoff: its lines to lenders, and the flow of one receipt of KV."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Sequence

from kvfabric.base.errors import HandoffError, KVFabricError
from kvfabric.control.channel import Spoke
from kvfabric.control.messages import Offer, Receipt, Shard, Ticket
from kvfabric.handoff.leases import TICK_S
from kvfabric.handoff.loan import Loan
from kvfabric.handoff.pull import Pull, Share, Wanted, plan_shares
from kvfabric.kv.layout import Layout
from kvfabric.transports import Connection, Endpoint, Region

IDLE_TICKS = 1200
CONNECT_TIMEOUT_S = 10.0

Route = tuple[list[Share], dict[int, Connection]]


class _Line:
    """Everything we have open to one life of one lender."""

    def __init__(self, address: str) -> None:
        self.spoke = Spoke(address, secrets.token_hex(8))
        self.loans: dict[Loan, None] = {}
        self.shards: list[Shard] | None = None
        self.route: asyncio.Task[Route] | None = None
        self.idle_ticks = 0
        self.listener = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        async for message in self.spoke:
            if isinstance(message, Offer) and message.shards:
                self.shards = self.shards or message.shards
            for loan in list(self.loans):
                if loan.ticket.id == getattr(message, "ticket", None):
                    loan.handle(message)

    async def close(self) -> None:
        self.listener.cancel()
        self.spoke.close(linger_ms=200)  # a last release may still be queued
        if self.route:
            with contextlib.suppress(KVFabricError):
                for connection in (await self.route)[1].values():
                    await asyncio.to_thread(connection.close)


class Borrower:
    """Fills blocks of one rank's pool from lenders. `run` must be running."""

    def __init__(
        self, name: str, endpoint: Endpoint, region: Region, layouts: list[Layout], rank: int = 0
    ) -> None:
        self._name = name
        self._endpoint = endpoint
        self._region = region
        self._layouts = layouts
        self._rank = rank
        self._lines: dict[tuple[str, str], _Line] = {}

    async def run(self) -> None:
        closing: set[asyncio.Task[None]] = set()
        try:
            while True:
                await asyncio.sleep(TICK_S)
                for key, line in list(self._lines.items()):
                    for loan in list(line.loans):
                        loan.tick()
                    line.idle_ticks += 1
                    if not line.loans and line.idle_ticks > IDLE_TICKS:
                        closing.add(task := asyncio.create_task(self._lines.pop(key).close()))
                        task.add_done_callback(closing.discard)
        finally:
            while self._lines:
                await self._lines.popitem()[1].close()

    async def receive(
        self,
        ticket: Ticket,
        prompt_key: bytes,
        reserve: Callable[[], Awaitable[Sequence[Wanted]]],
        receipt: Receipt,
        *,
        reader: str = "0",
        readers: int = 1,
    ) -> Offer:
        """Waits for the offer, calls `reserve` for the blocks to fill, and fills them.

        Only if it returns is their KV right. However it ends, nothing writes to them afterwards.
        """
        receipt.prefill = ticket.lender
        try:
            line = self._line(ticket)
            loan = Loan(ticket, reader, readers, self._layouts[0].layers, line.spoke.send)
            loan.needs_shards = line.shards is None
            line.loans[loan] = None
            try:
                loan.ask()
                await loan.until(lambda: loan.offer and line.shards)
                await self._while_held(loan, self._fill(line, loan, prompt_key, reserve, receipt))
                await loan.confirm()
            except BaseException:
                loan.give_up()
                raise
            finally:
                del line.loans[loan]
                # A lender that went silent is probably dead, and its mapped pool is worth freeing.
                line.idle_ticks = IDLE_TICKS if loan.went_silent else 0
        except KVFabricError as error:
            raise HandoffError(f"{self._name} cannot read from {ticket.lender}: {error}") from error
        assert loan.offer
        return loan.offer

    @staticmethod
    async def _while_held(loan: Loan, work: Awaitable[None]) -> None:
        """A lost lease interrupts the work, which would otherwise sit out its own deadlines."""
        try:
            async with asyncio.timeout(None) as alarm:
                loan.on_failure = lambda: alarm.reschedule(0) if not alarm.expired() else None
                await work
        except TimeoutError:
            raise HandoffError(loan.failure or "timed out") from None
        finally:
            loan.on_failure = lambda: None

    async def _fill(
        self,
        line: _Line,
        loan: Loan,
        prompt_key: bytes,
        reserve: Callable[[], Awaitable[Sequence[Wanted]]],
        receipt: Receipt,
    ) -> None:
        assert loan.offer and line.shards
        shares, connections = await self._route(line, line.shards)
        if loan.offer.prompt_key != prompt_key:
            raise HandoffError(
                "it offered KV for another prompt, model or revision. "
                "Start both with the same weights."
            )
        wanted = await reserve()
        if len(loan.offer.blocks) != len(wanted) or any(
            each.tokens.stop > loan.offer.tokens for each in wanted
        ):
            raise HandoffError("its offer does not cover the prompt")
        await Pull(loan, self._layouts, shares, connections, wanted).run(receipt)
        receipt.fallbacks += dict.fromkeys(f for c in connections.values() for f in c.fallbacks)

    def _line(self, ticket: Ticket) -> _Line:
        key = ticket.address, ticket.incarnation
        if key not in self._lines:
            self._lines[key] = _Line(ticket.address)
        return self._lines[key]

    async def _route(self, line: _Line, shards: list[Shard]) -> Route:
        if line.route is None or (line.route.done() and line.route.exception()):
            line.route = asyncio.create_task(asyncio.to_thread(self._connect, shards))
        return await asyncio.shield(line.route)  # other loans wait for the same connections

    def _connect(self, shards: list[Shard]) -> Route:
        shares = plan_shares(shards, self._layouts, self._rank)
        with contextlib.ExitStack() as on_failure:
            connections = {
                rank: on_failure.enter_context(
                    self._endpoint.connect(
                        shards[rank].descriptor, self._region, timeout=CONNECT_TIMEOUT_S
                    )
                )
                for rank in {share.rank for share in shares}
            }
            on_failure.pop_all()
        return shares, connections
