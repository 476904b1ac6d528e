"""A stepped engine whose layers may have windows, recurrent state, or a drafter's KV."""

import threading

import numpy as np
import torch
from vllm.config import SpeculativeConfig
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import MambaSpec

from tests.engines.vllm.layers import attention_layer, state_layer
from tests.engines.vllm.stepped import LAYERS, SteppedEngine, next_token, prefix_hashes

WINDOW = 40
ATTENTION_CHUNK = 64
DRAFTED = LAYERS[-1]


class HybridEngine(SteppedEngine):
    """`layers` has a letter for each layer: full, window, chunked attention or state.

    With a `drafter`, the last layer's KV depends on the next token, and is written as on a GPU:
    after the step's output, when the next step's work or `run_drafter` makes it so.
    """

    def __init__(self, model, role, layers, *, drafter=None, caches_prefixes=True, **options):
        self.kinds = dict(zip(LAYERS, layers, strict=True))
        self.drafter, self.caches_prefixes = drafter, caches_prefixes
        self.is_drafter_stuck, self._drafts, self._events = False, [], []
        super().__init__(model, role, **{"blocks": 128, "chunk_tokens": 32} | options)
        if drafter:
            self._hasher = kv_cache_utils.get_request_block_hasher(16, sha256, 1)
            for half in self.halves:
                half._worker_side._record_event = self._record_event

    def _layers(self, spec):
        config = self.config
        config.cache_config.enable_prefix_caching = self.caches_prefixes
        if self.drafter:
            config.speculative_config = SpeculativeConfig(
                method="eagle",
                model=self.drafter,
                num_speculative_tokens=1,
                target_model_config=config.model_config,
                target_parallel_config=config.parallel_config,
            )
            config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()
        state = MambaSpec(
            shapes=((32,),),
            dtypes=(torch.float32,),
            block_size=spec.block_size,
            page_size_padded=spec.page_size_bytes,
        )
        by_kind = {
            "f": attention_layer("FullAttention", spec),
            "w": attention_layer("SlidingWindow", spec, sliding_window=WINDOW),
            "c": attention_layer(
                "ChunkedLocalAttention", spec, attention_chunk_size=ATTENTION_CHUNK
            ),
            "s": state_layer(state, config.cache_config),
        }
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        return {name: by_kind[kind] for name, kind in self.kinds.items()}

    def _record_event(self):
        self._events.append(threading.Event())
        event = self._events[-1]
        if not self._drafts:
            self.run_drafter()
        return event

    def run_drafter(self):
        for write in self._drafts:
            write()
        for event in self._events:
            event.set()
        self._drafts, self._events = [], []

    def step(self):
        if not self.is_drafter_stuck:
            self.run_drafter()
        super().step()

    def _attend(self, rank, layer, tokens, new, tables):
        groups = self.cache_config.kv_cache_groups
        table = next(tables[at] for at, group in enumerate(groups) if layer in group.layer_names)
        cache = self.caches[rank][layer].view(torch.int32)
        offset, start = 1000 * LAYERS.index(layer), len(tokens) - new
        size, kind = self.cache_config.hash_block_size, self.kinds[layer]
        if kind == "s":
            states = prefix_hashes(tokens)[:, None] + offset + 100 * rank + np.arange(32)
            states = torch.from_numpy(states.astype(np.int32))
            pages = cache[:, 0, 0, :32]
            if start:
                assert torch.equal(pages[table[(start - 1) // size]], states[start - 1]), (
                    "bad state"
                )
            pages[table[(len(tokens) - 1) // size]] = states[-1]
            return
        first = {"f": 0, "w": max(start - WINDOW + 1, 0), "c": start - start % ATTENTION_CHUNK}
        positions = np.arange(first[kind], len(tokens))
        slots = np.array(table)[positions // size] * size + positions % size
        blocks, within = map(torch.from_numpy, np.divmod(slots, self.kernel_block))
        is_drafted = self.drafter and layer == DRAFTED
        hashes = prefix_hashes(self._with_next(tokens))[1:] if is_drafted else prefix_hashes(tokens)
        heads = rank * self.heads // self.ranks + np.arange(cache.shape[1])[:, None]
        values = hashes[positions, None, None] + offset + 100 * heads
        expected = torch.from_numpy((values + np.arange(cache.shape[3])).astype(np.int32))
        old = start - first[kind]
        assert torch.equal(cache[blocks[:old], :, within[:old]], expected[:old]), "wrong KV"

        def write():
            cache[blocks[old:], :, within[old:]] = expected[old:]

        self._drafts.append(write) if is_drafted else write()

    def _with_next(self, tokens):
        """The drafter reads the prompt's next token, or else the one that has been sampled."""
        running = (self.tokens[name] for name in self.scheduler.requests)
        longer = [each for each in running if each[: len(tokens)] == tokens and each[len(tokens) :]]
        return [*tokens, longer[0][len(tokens)] if longer else next_token(tokens)]
