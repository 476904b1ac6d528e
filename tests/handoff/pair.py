"""A producer and a consumer over real sockets and transports, with NumPy pools and no torch."""

import asyncio
import contextlib

from kvfabric import KVAgent

KEY = b"the prompt's key"


class Pair:
    def __init__(self, producer, consumers):
        self.producer, self.consumers = producer, consumers

    @property
    def leases(self):
        return self.producer._producer.leases

    def lease_of(self, offer):
        return self.leases._live[offer._ticket.id]

    def load(self, offer, table, tokens, *, rank=0, key=KEY):
        return self.consumers[rank].load(offer.ticket, table, tokens=tokens, key=key)

    async def load_after(self, before, offer, table, tokens):
        """As an engine that finds room only once it has the offer. `before` stands for that."""
        load = self.consumers[0].load(offer.ticket, key=KEY)
        await asyncio.wrap_future(load.offered)
        await before()
        load.into(table, tokens=tokens)
        return await load


@contextlib.asynccontextmanager
async def pair_of(sources, targets, transport="ucx:tcp", host="127.0.0.1", **producer_options):
    """The agents run on the test's own loop, so that a test may touch their leases."""
    common = {"loop": asyncio.get_running_loop(), "host": host}
    async with contextlib.AsyncExitStack() as stack:

        async def ranks_of(pools, name):
            options = common | {"transport": transport, "name": name, "ranks": len(pools)}
            return [
                await stack.enter_async_context(KVAgent(pool.kv_group(), rank=rank, **options))
                for rank, pool in enumerate(pools)
            ]

        handshakes = [rank.handshake for rank in await ranks_of(sources, "a rank")]
        producer = KVAgent.for_ranks(handshakes, name="prefill-0", **common, **producer_options)
        await stack.enter_async_context(producer)
        yield Pair(producer, await ranks_of(targets, "decode-0"))
