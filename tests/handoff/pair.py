"""A lender and a borrower over real sockets and transports, with NumPy pools and no torch."""

import asyncio
import contextlib
import itertools

from kvfabric.control.messages import Receipt, Shard, Ticket
from kvfabric.handoff.borrower import Borrower
from kvfabric.handoff.lender import Lender
from kvfabric.handoff.pull import Wanted
from kvfabric.transports import Endpoint

KEY = b"the prompt's key"


class Pair:
    def __init__(self, lender, borrowers):
        self.lender, self.borrowers = lender, borrowers
        self._numbers = itertools.count()

    def lease(self):
        ticket = Ticket(f"t{next(self._numbers)}", "prefill-0", "life", self.lender.address)
        return ticket, self.lender.leases.expect(ticket.id, lambda: None)

    async def receive(self, ticket, table, tokens, *, rank=0, key=KEY, before=None, receipt=None):
        async def reserve(offer):
            if before:
                await before()
            return [Wanted(table, tokens)]

        receipt = receipt or Receipt()
        await self.borrowers[rank].receive(
            ticket, key, reserve, receipt, reader=str(rank), readers=len(self.borrowers)
        )
        return receipt


@contextlib.asynccontextmanager
async def pair_of(sources, targets, transport="ucx:tcp", host="127.0.0.1", **lender_options):
    with Endpoint(transport, host=host) as theirs, Endpoint(transport, host=host) as ours:
        shards = [Shard([pool.layout], theirs.register(pool.bytes).descriptor) for pool in sources]
        lender = Lender("127.0.0.1", "life", shards, **lender_options)
        borrowers = [
            Borrower("decode-0", ours, ours.register(pool.bytes), [pool.layout], rank)
            for rank, pool in enumerate(targets)
        ]
        tasks = [asyncio.create_task(part.run()) for part in (lender, *borrowers)]
        pair = Pair(lender, borrowers)
        pair.stop_lender = tasks[0].cancel
        try:
            yield pair
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
