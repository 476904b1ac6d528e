"""vLLM's scheduler and our connector on a model's real pools, with a stand-in for its kernels.

Each step checks every byte that a request would read, and writes bytes that depend on the whole
prefix, the layer and the head.
"""

import itertools
import time
import zlib
from unittest import mock

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvfabric.engines.vllm import connector
from tests.engines.vllm.stepped import end_step
from tests.support import free_port

SAMPLED = 7
SCALE_BYTES = 4
_PLACES = 1 << 20
_NOISE = np.random.default_rng(0).integers(1, 256, _PLACES + (16 << 20), np.uint8)
_names = itertools.count()


def _rows(seeds, width):
    return np.lib.stride_tricks.sliding_window_view(_NOISE, width)[seeds % _PLACES]


class _Layer:
    """One rank's pool of one layer."""

    def __init__(self, built, name, spec, view, rank):
        self.name, self.spec = name, spec
        self.bytes = view.view(torch.uint8).numpy()
        heads = built.first_head(name, spec, rank) + np.arange(view.shape[1])
        self.seeds = zlib.crc32(name.encode()) + 7919 * heads
        self._tensors = [(self.bytes, self.seeds)]
        if isinstance(spec, MambaSpec) and getattr(spec, "component_specs", None):
            self._tensors = [
                (
                    part.view(torch.uint8).numpy(),
                    zlib.crc32(f"{name} {key}".encode()) + 7919 * heads,
                )
                for key, part in spec.slice_for_tp_transfer(view).items()
                for heads in [built.heads_of_state(name, key, part.shape[1], rank)]
            ]
        # An indexer's kernel puts a block's scales behind all its keys.
        self.has_scales_last = "Indexer" in type(built.layers[name]).__name__

    def state(self, block, seed, *, writes):
        for pool, seeds in self._tensors:
            _, heads, rows, width = pool.shape
            expected = _rows(seeds + seed, rows * width).reshape(heads, rows, width)
            if writes:
                pool[block] = expected
            else:
                assert np.array_equal(pool[block], expected), f"wrong state in {self.name}"

    def rows(self, slots, seeds, *, writes):
        expected = _rows(seeds[:, None] + self.seeds, self.bytes.shape[3])
        blocks, within = np.divmod(slots, self.bytes.shape[2])
        for pool, values in self._parts(expected):
            if writes:
                pool[blocks, :, within] = values
            else:
                assert np.array_equal(pool[blocks, :, within], values), f"wrong KV in {self.name}"

    def _parts(self, values):
        if not self.has_scales_last:
            return [(self.bytes, values)]
        blocks, heads, rows, width = self.bytes.shape
        flat, keys = self.bytes.reshape(blocks, heads, -1), width - SCALE_BYTES
        parts = flat[..., : rows * keys], flat[..., rows * keys :]
        pools = [part.reshape(blocks, heads, rows, -1) for part in parts]
        return zip(pools, (values[..., :keys], values[..., keys:]), strict=True)


class Engine:
    def __init__(self, built, *, lists=False, **settings):
        self.built = built
        nobody = f"127.0.0.1:{free_port()}"  # With a router it lists its prefixes. It never joins.
        settings |= {"router": nobody, "url": f"http://{nobody}"} if lists else {}
        for config in (built.config, built.worker_config):
            config.kv_transfer_config.kv_connector_extra_config = {"transport": "tcp"} | settings
        self.halves, self.pools, self._layers = [], [], []
        for rank in range(built.ranks):
            self._start_rank(rank)
        config, plan = built.config, built.scheduler_plan
        block, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=plan,
            structured_output_manager=StructuredOutputManager(config),
            block_size=block,
            hash_block_size=hashed,
        )
        if config.scheduler_config.enable_chunked_prefill:  # A prompt then takes several steps.
            self.scheduler.max_num_scheduled_tokens = max(block, 320)
        handshakes = {(0, at): each.get_handshake_metadata() for at, each in enumerate(self.halves)}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)
        self.side = self.scheduler.connector._scheduler_side
        self.worker = self.side.adapter.worker
        kv_cache_utils.init_none_hash(sha256)
        lookahead = config.num_hash_lookahead_tokens
        self._hasher = kv_cache_utils.get_request_block_hasher(hashed, sha256, lookahead)
        self._aggregator = KVOutputAggregator(built.ranks)
        self._block = block

    def _start_rank(self, rank):
        built = self.built
        pools, views = built.allocate()
        half = connector.KVFabricConnector(built.worker_config, KVConnectorRole.WORKER, built.plan)
        with (
            set_current_vllm_config(built.worker_config),
            mock.patch.object(connector, "get_tensor_model_parallel_rank", return_value=rank),
            mock.patch("kvfabric.handoff.agent.use_huge_pages"),  # That would touch the whole pool.
        ):
            half.register_kv_caches(views)
        self.halves.append(half)
        self.pools += pools
        self._layers += [
            (number, _Layer(built, name, spec, views[name], rank))
            for number, group in enumerate(built.plan.kv_cache_groups)
            for name, spec in group.kv_cache_specs.items()
        ]

    def serve(self, prompt, params=None, *, beside=()):
        """Run a request to its end. Other engines step `beside` it."""
        extra = {"kv_transfer_params": params} if params else None
        sampling = SamplingParams(max_tokens=1, ignore_eos=True, extra_args=extra)
        name = f"request-{next(_names)}"
        request = Request(name, list(prompt), sampling, None, block_hasher=self._hasher)
        self.scheduler.add_request(request)
        kv = self.side._tracked[name].kv
        hashes = itertools.accumulate(prompt, lambda sofar, token: zlib.crc32(b"%d" % token, sofar))
        self._seeds = np.array(list(hashes), np.int64)
        self.reply, self.computed, self.idle_steps = None, 0, 0
        self.run_until(lambda: self.reply, beside)
        self.receipt = kv.receipt
        return self.reply.kv_transfer_params

    def run_until(self, is_done, beside=()):
        deadline = time.monotonic() + 30
        while not is_done():
            assert time.monotonic() < deadline, "it never came to an end"
            for engine in (self, *beside):
                engine.step()
            time.sleep(0.002)

    def settle(self):
        """Wait until its saves and its loans have ended."""
        self.run_until(lambda: not self.scheduler.has_requests())
        self.worker.loop.run(self.worker.cache.flush())

    def step(self):
        if not self.scheduler.has_requests():
            return
        plan = self.scheduler.schedule()
        names, outputs, sampled = list(plan.num_scheduled_tokens), [], []
        for half in self.halves:
            half.bind_connector_metadata(plan.kv_connector_metadata)
        self._prepare_blocks(plan)
        for name, count in plan.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            start = request.num_computed_tokens - count
            count = min(count, request.num_prompt_tokens - start)  # The rest are drafts.
            self._compute(request, start, start + count)
            self._export_states(plan, name, start)
            self.computed += count
            is_done = request.num_computed_tokens >= request.num_prompt_tokens
            sampled.append([SAMPLED] if is_done else [])
        for half in self.halves:
            half.finish_forward()
            ours = end_step(half, plan)
            outputs.append(ModelRunnerOutput(names, sampled, kv_connector_output=ours))
        output = self._aggregator.aggregate(outputs)
        for each in self.scheduler.update_from_output(plan, output).values():
            self.reply = next((one for one in each.outputs if one.finished), self.reply)

    def _prepare_blocks(self, plan):
        """Do what vLLM's runner does before a forward pass: zero new blocks, and copy some."""
        tables = self.scheduler.kv_cache_manager.get_block_ids
        owned = [tables(name) for name in plan.num_scheduled_tokens]
        for group, layer in self._layers:
            ours = {block for table in owned for block in table[group]}
            by_block = layer.bytes.reshape(self.built.plan.num_blocks, -1, *layer.bytes.shape[1:])
            for block in ours.intersection(plan.new_block_ids_to_zero or ()):
                by_block[block][:] = 0
            for source, target in plan.kv_cache_block_copies or ():
                if target in ours:
                    by_block[target][:] = by_block[source]

    def _compute(self, request, start, stop):
        manager = self.scheduler.kv_cache_manager
        self.tables = [np.array(each) for each in manager.get_block_ids(request.request_id)]
        for group, layer in self._layers:
            table = self.tables[group]
            if isinstance(layer.spec, MambaSpec):
                self._advance_state(layer, table, start, stop)
                continue
            its_manager = manager.coordinator.single_type_managers[group]
            is_ring = type(its_manager).__name__ == "CircularBufferManager"
            size, each = layer.spec.block_size, layer.spec.tokens_per_state
            first, fresh = self._first_read(its_manager, request, start), start
            if is_ring:  # It holds the last tokens of a block that is not yet whole.
                first, fresh = (
                    max(start - size, start - start % self._block),
                    max(start, stop - size),
                )
            for tokens, writes in (((first, start), False), ((fresh, stop), True)):
                rows = np.arange(tokens[0] // each, tokens[1] // each)
                places, within = np.divmod(rows, size // each)
                blocks = table[0 * places if is_ring else places]
                if writes:  # A drafter's window has no blocks where it will never read.
                    rows, blocks, within = rows[blocks > 0], blocks[blocks > 0], within[blocks > 0]
                seeds = self._seeds[(rows + 1) * each - 1]
                layer.rows(blocks * (size // each) + within, seeds, writes=writes)

    def _first_read(self, manager, request, start):
        reads_only_at_the_end = type(manager).__name__ == "DFlashSlidingWindowManager"
        reader = request.num_prompt_tokens if reads_only_at_the_end else start
        first = manager.get_num_skipped_tokens(reader)
        return max(first, request.replay_start) if self._is_replayed(manager) else first

    def _is_replayed(self, manager):
        return not manager.prefix_cacheable(manager.manager_config)

    def _advance_state(self, layer, table, start, stop):
        size = layer.spec.block_size
        if start:
            layer.state(table[(start - 1) // size], self._seeds[start - 1], writes=False)
        for place in range(start // size, -(-stop // size)):
            if table[place]:
                layer.state(
                    table[place], self._seeds[min((place + 1) * size, stop) - 1], writes=True
                )

    def _export_states(self, plan, name, start):
        by_group = getattr(plan, "mamba_prefill_checkpoints", None) or {}
        for group, layer in self._layers:
            if name in by_group.get(group, ()):
                offset, block = by_group[group][name]
                layer.state(block, self._seeds[start + offset - 1], writes=True)

    def close(self):
        for half in (self.scheduler.connector, *self.halves):
            half.shutdown()
