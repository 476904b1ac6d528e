"""A process that offers new KV for each line of its input, and spoils it when the offer ends."""

import sys

import numpy as np

from kvfabric import KVAgent
from tests.transports.peer import pattern

SHAPE = (64, 8192)
BLOCKS = 24


def contents(seed):
    return pattern(BLOCKS * SHAPE[1], seed).reshape(BLOCKS, -1)


def main(transport, host):
    pool = np.zeros(SHAPE, np.uint8)
    with KVAgent([pool], block_axis=0, transport=transport, host=host) as agent:
        offer = None
        for seed in map(int, sys.stdin):
            if offer is not None:
                offer.cancel()
            pool[:] = 0xEE
            blocks = np.random.default_rng(seed).permutation(SHAPE[0])[:BLOCKS]
            pool[blocks] = contents(seed)
            offer = agent.offer(blocks.tolist())
            offer.ready()
            print("ticket", offer.ticket.hex(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
