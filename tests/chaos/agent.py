"""One side of a `KVAgent` handoff, as a process: `agent TRANSPORT HOST MEMORY [TICKET]`."""

import sys
from types import SimpleNamespace

import numpy as np

from kvfabric import KVAgent
from tests.transports.peer import contents_of, pattern, pool_of

BLOCKS, BLOCK_BYTES = 64, 4096
KV = pattern(BLOCKS * BLOCK_BYTES)
KEY = b"the key of this offer"


def main(transport, host, memory, ticket=None):
    pool = pool_of(np.zeros_like(KV) if ticket else KV, memory)
    pool.shape = BLOCKS, BLOCK_BYTES
    if memory.startswith("emulated"):
        pool.strides, pool.dtype = (BLOCK_BYTES, 1), "uint8"
        pool.data.mem = SimpleNamespace(ptr=pool.data.ptr)
    with KVAgent([pool], block_axis=0, host=host, transport=transport, verify=True) as agent:
        print(agent._own_pool().region.descriptor.hex())
        if ticket:
            receipt = agent.load(bytes.fromhex(ticket), range(BLOCKS), key=KEY).wait(60)
            assert np.array_equal(contents_of([pool]).ravel(), KV) and not receipt.fallbacks
            print(receipt.lane)
        else:
            offer = agent.offer(range(BLOCKS), key=KEY)
            offer.ready()
            print(offer.ticket.hex(), flush=True)
            offer.wait(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
