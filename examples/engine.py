"""A toy engine that hands a prompt's KV from one process to another while it is being computed.

Run it with `python examples/engine.py`. It uses only kvfabric's public names.
"""

import multiprocessing
import time
from multiprocessing.connection import Connection

import numpy as np

from kvfabric import KVAgent

LAYERS, BLOCKS, BLOCK_TOKENS, HEADS, HEAD_SIZE = 80, 32, 16, 8, 64
PROMPT = list(range(1000, 1100))


class Engine:
    """It has what any engine has: a paged KV cache, free blocks, and a model that writes KV."""

    def __init__(self, name: str) -> None:
        shape = (2, BLOCKS, BLOCK_TOKENS, HEADS, HEAD_SIZE)
        self.kv_caches = [np.zeros(shape, np.float16) for _ in range(LAYERS)]
        self.free_blocks = np.random.default_rng().permutation(BLOCKS).tolist()
        self.agent = KVAgent(self.kv_caches, block_axis=1, token_axis=2, head_axis=3, name=name)

    def allocate(self, tokens: int) -> list[int]:
        return [self.free_blocks.pop() for _ in range(0, tokens, BLOCK_TOKENS)]

    def prefill(self, prompt: list[int], to_decoder: Connection) -> None:
        blocks = self.allocate(len(prompt))
        with self.agent.offer(blocks, tokens=len(prompt), key=key_of(prompt)) as offer:
            to_decoder.send_bytes(offer.ticket)
            for layer, cache in enumerate(self.kv_caches):
                time.sleep(0.01)  # This stands for the layer's attention and MLP.
                cache[slots(blocks, len(prompt))] = kv_of(prompt, layer)
                offer.ready(layer)  # The decoder copies this layer while we compute the next.
            outcome = offer.wait(timeout=30)
        self.free_blocks += blocks  # Only now may other requests use them.
        print(f"prefill: the offer was {outcome}; {len(self.free_blocks)} blocks are free")

    def decode(self, prompt: list[int], from_prefiller: Connection) -> None:
        blocks = self.allocate(len(prompt))
        load = self.agent.load(from_prefiller.recv_bytes(), blocks, key=key_of(prompt))
        receipt = load.wait(timeout=30)  # It raises unless the KV is right. Recompute if it does.
        right = sum(
            np.array_equal(cache[slots(blocks, len(prompt))], kv_of(prompt, layer))
            for layer, cache in enumerate(self.kv_caches)
        )
        head_start = receipt.timeline_ms["prefilled"] - receipt.timeline_ms["first_read"]
        print(f"decode: {receipt.bytes} bytes came over {receipt.transport}:{receipt.lane}")
        print(f"decode: reading began {head_start:.0f} ms before the prefill ended")
        print(f"decode: {right} of {LAYERS} layers are right")


def key_of(prompt: list[int]) -> bytes:
    """Name the KV. A real engine would hash its weights, adapter and cache salt in too."""
    return np.array(prompt, "<u4").tobytes()


def slots(blocks: list[int], tokens: int) -> tuple[slice, np.ndarray, np.ndarray]:
    """Return the index of a sequence's tokens in one layer's cache."""
    places, offsets = np.divmod(np.arange(tokens), BLOCK_TOKENS)
    return slice(None), np.array(blocks)[places], offsets


def kv_of(prompt: list[int], layer: int) -> np.ndarray:
    """Stand in for a model: the KV depends on the prompt and on the layer."""
    values = np.random.default_rng([layer, *prompt]).random((2, len(prompt), HEADS, HEAD_SIZE))
    return values.astype(np.float16)


def run_prefiller(to_decoder: Connection) -> None:
    engine = Engine("prefill-0")
    with engine.agent:
        engine.prefill(PROMPT, to_decoder)


def main() -> None:
    ours, theirs = multiprocessing.Pipe()
    prefiller = multiprocessing.get_context("spawn").Process(target=run_prefiller, args=(theirs,))
    prefiller.start()
    engine = Engine("decode-0")
    with engine.agent:
        engine.decode(PROMPT, ours)
    prefiller.join()


if __name__ == "__main__":
    main()
