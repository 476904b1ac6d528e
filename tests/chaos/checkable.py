"""A model whose every token is a hash of all the KV before it, so that one wrong byte shows."""

import os
import time

import numpy as np
import torch
import xxhash

from kvfabric.engines.builtin.chunking import SMALLEST_CHUNK
from kvfabric.engines.builtin.progress import DeviceProgress
from kvfabric.engines.builtin.runner import BLOCK_TOKENS, Runner
from kvfabric.kv.layout import dense_layout
from kvfabric.transports import allocate

LAYERS, WORDS, BLOCKS, CONTEXT = 4, 32, 1024, 2048
TOKEN_BYTES = LAYERS * WORDS * 8
_SPREAD = np.arange(1, 2 * LAYERS * WORDS, 2, dtype=np.uint64).reshape(LAYERS, 1, WORDS)


def kv_of(tokens, state=1):
    """(layer, token, word). A token's first word is the state that the next one starts from."""
    states = [state := (state * 0x9E3779B97F4A7C15 + token + 1) % 2**64 for token in tokens]
    return np.array(states, np.uint64)[:, None] * _SPREAD


def next_token(kv):
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(kv)) % 256


def expected_tokens(prompt, count):
    kv, tokens = kv_of(prompt), []
    for _ in range(count):
        tokens.append(next_token(kv))
        kv = np.concatenate([kv, kv_of(tokens[-1:], int(kv[0, -1, 0]))], axis=1)
    return tokens


class CheckableRunner(Runner):
    """SECONDS_A_TOKEN in the environment slows it down."""

    def __init__(self, options, device):
        self.device, self.name, self.revision = device, "checkable", "1"
        self.progress, self.prefill_step_tokens = DeviceProgress(device), SMALLEST_CHUNK
        self.vocabulary, self.stop_tokens, self.context = 257, frozenset(), CONTEXT
        self.layout = dense_layout(
            dtype="float32",
            layers=LAYERS,
            heads=1,
            head_size=2 * WORDS,
            parts=1,
            blocks=BLOCKS,
            block_tokens=BLOCK_TOKENS,
        )
        self.memory = torch.from_numpy(allocate(BLOCKS * BLOCK_TOKENS * TOKEN_BYTES))
        self._slots = self.memory.numpy().view(np.uint64).reshape(LAYERS, -1, WORDS)
        self._delay = float(os.environ.get("SECONDS_A_TOKEN", 0))

    def run(self, pieces, on_layer=None):
        logits = torch.zeros(len(pieces), self.vocabulary)
        for row, (tokens, start, table) in enumerate(pieces):
            block, place = np.divmod(np.arange(start + len(tokens)), BLOCK_TOKENS)
            slots = np.array(table)[block] * BLOCK_TOKENS + place
            for layer in range(LAYERS):
                time.sleep(self._delay * len(tokens) / len(pieces) / LAYERS)
                if layer == 0:
                    kv = kv_of(tokens, int(self._slots[0, slots[start - 1], 0]) if start else 1)
                self._slots[layer, slots[start:]] = kv[layer]
                if on_layer:
                    on_layer(layer + 1)
            logits[row, next_token(self._slots[:, slots])] = 1
        return logits
