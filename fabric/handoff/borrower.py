"""The decoder's side of the handoff: the flow of one receipt of KV."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from kvfabric.base.errors import HandoffError, KVFabricError
from kvfabric.control.messages import Offer, Receipt, Shard, Ticket
from kvfabric.handoff.lines import Line, Lines
from kvfabric.handoff.loan import Loan
from kvfabric.handoff.pull import Pull, Share, Wanted, plan_shares
from kvfabric.kv.layout import Layout
from kvfabric.transports import Connection, Endpoint, Region

CONNECT_TIMEOUT_S = 10.0

Route = tuple[list[Share], dict[int, Connection]]
Reserve = Callable[[Offer], Awaitable[Sequence[Wanted]]]
LastUse = Callable[[], object]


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
        self._lines = Lines()

    async def run(self) -> None:
        await self._lines.run()

    async def receive(
        self,
        ticket: Ticket,
        prompt_key: bytes,
        reserve: Reserve,
        receipt: Receipt,
        *,
        reader: str = "0",
        readers: int = 1,
        last_use: LastUse = lambda: None,
    ) -> Offer:
        """Waits for the offer, calls `reserve` for the blocks to fill, and fills them.

        On a GPU, `last_use` then gives an event after the last work that used those blocks.
        Only if it returns is their KV right. However it ends, nothing writes to them afterwards.
        """
        receipt.prefill = ticket.lender
        try:
            with self._lines.borrow(ticket, reader, readers, self._layouts[0].layers) as (
                line,
                loan,
            ):
                await loan.until(lambda: loan.offer and line.shards)
                filling = self._fill(line, loan, prompt_key, reserve, last_use, receipt)
                await self._while_held(loan, filling)
                await loan.confirm()
        except KVFabricError as error:
            raise HandoffError(f"{self._name} cannot read from {ticket.lender}: {error}") from error
        assert loan.offer
        loan.note("loaded")
        receipt.timeline_ms = loan.timeline_ms
        receipt.hits = dict(loan.offer.origin.hits)
        receipt.fallbacks += loan.offer.origin.fallbacks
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
        line: Line,
        loan: Loan,
        prompt_key: bytes,
        reserve: Reserve,
        last_use: LastUse,
        receipt: Receipt,
    ) -> None:
        assert loan.offer and line.shards
        shares, connections = await self._route(line, line.shards)
        if loan.offer.prompt_key != prompt_key:
            raise HandoffError(
                "it offered KV for another prompt, model or revision. "
                "Start both with the same weights."
            )
        wanted = await reserve(loan.offer)
        if len(loan.offer.blocks) != len(wanted) or any(
            each.tokens.stop > loan.offer.tokens for each in wanted
        ):
            raise HandoffError("its offer does not cover the prompt")
        await Pull(loan, self._layouts, shares, connections, wanted, last_use()).run(receipt)
        receipt.fallbacks += dict.fromkeys(f for c in connections.values() for f in c.fallbacks)

    async def _route(self, line: Line, shards: list[Shard]) -> Route:
        if line.route is None or (line.route.done() and line.route.exception()):
            line.route = asyncio.create_task(asyncio.to_thread(self._connect, shards))
            line.on_close = partial(_disconnect, line.route)
        route: Route = await asyncio.shield(line.route)  # other loans wait for it too
        return route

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


async def _disconnect(route: Awaitable[Route]) -> None:
    with contextlib.suppress(KVFabricError):
        for connection in (await route)[1].values():
            await asyncio.to_thread(connection.close)
