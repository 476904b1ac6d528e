"""vLLM's real scheduler, allocator and cache views, stepped by hand, with our connector's halves.

In place of a model, each step checks every byte of the KV that a request attends to, and writes
bytes that depend on the whole prefix, the layer and the head.
"""

import contextlib
import itertools
import time
import zlib
from collections import deque
from functools import partial
from unittest import mock

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVEventsConfig, KVTransferConfig, LoRAConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from kvfabric.engines.vllm import connector
from kvfabric.engines.vllm.pool import layout
from kvfabric.engines.vllm.pool.groups import layer_groups_of
from kvfabric.engines.vllm.pool.modules import Modules
from tests.engines.vllm.layers import attention_layer, plan_stages
from tests.support import free_port

LAYERS = [f"model.layers.{index}.self_attn.attn" for index in range(4)]
_numbers = itertools.count()


def prefix_hashes(tokens):
    hashes = itertools.accumulate(tokens, lambda sofar, t: zlib.crc32(b"%d," % t, sofar), initial=0)
    return np.array(list(hashes)[1:], np.int64)


def next_token(tokens):
    return int(prefix_hashes(tokens)[-1] % 200)


def end_step(half, plan):
    """Return what vLLM's runner collects from a rank's connector after a forward pass."""
    half.wait_for_save()
    results = half.get_transfer_results(plan.finished_req_ids)
    return KVConnectorOutput(
        finished_sending=results.finished_sending,
        finished_recving=results.finished_recving,
        failed_recving=results.failed_recving,
        kv_connector_worker_meta=half.build_connector_worker_meta(),
    )


@contextlib.contextmanager
def as_on_a_gpu():
    with (
        mock.patch.object(layout, "get_current_attn_backends", return_value=[]),
        mock.patch.object(layout.current_platform, "is_cpu", return_value=False),
        mock.patch.object(Modules, "is_generic", return_value=True),
    ):
        yield


class SteppedEngine:
    def __init__(
        self,
        model,
        role,
        *,
        ranks=1,
        stages=(4,),
        heads=2,
        block=16,
        kernel_block=None,
        blocks=64,
        order="LBHNC",
        dtype=torch.float32,
        window=None,
        mla=False,
        overlap=False,
        step_tokens=64,
        context=256,
        most_requests=8,
        policy="fcfs",
        loras=None,
        events=None,
        **settings,
    ):
        # With a router the connector lists its prefixes. It never joins, as no server answers.
        nobody = f"127.0.0.1:{free_port()}"
        settings = {"router": nobody, "url": f"http://{nobody}", "id": role} | settings
        transfer = KVTransferConfig(
            kv_connector="KVFabricConnector", kv_role=role, kv_connector_extra_config=settings
        )
        self.config = config = EngineArgs(
            model,
            dtype="float32",
            max_model_len=context,
            max_num_seqs=most_requests,
            scheduling_policy=policy,
            max_num_batched_tokens=step_tokens,
            enforce_eager=True,
            kv_transfer_config=transfer,
            kv_events_config=events
            and KVEventsConfig(enable_kv_cache_events=True, endpoint=events),
            hf_overrides={"num_attention_heads": 8, "num_key_value_heads": heads},
        ).create_engine_config()
        config.lora_config = loras and LoRAConfig(max_cpu_loras=loras)
        # As on a GPU, which has small blocks, any order of axes and asynchronous scheduling.
        config.parallel_config.tensor_parallel_size = ranks
        config.scheduler_config.async_scheduling = overlap
        config.cache_config.block_size, config.cache_config.kv_cache_layout = block, order
        config.cache_config.num_gpu_blocks_override = config.cache_config.num_gpu_blocks = blocks
        self.window, self.ranks, self.heads = window, ranks, 1 if mla else heads
        geometry = {"block_size": block, "head_size": 4, "dtype": dtype}
        spec = (
            MLAAttentionSpec(num_kv_heads=1, max_tp_shards=1, **geometry)
            if mla
            else AttentionSpec(num_kv_heads=max(heads // ranks, 1), **geometry)
        )
        edges = itertools.pairwise([0, *itertools.accumulate(stages)])
        self.stages = [LAYERS[first:stop] for first, stop in edges]
        config.parallel_config.pipeline_parallel_size = len(self.stages)
        layers = self._layers(spec)
        by_stage = [{name: layers[name] for name in stage} for stage in self.stages]
        self.cache_config, self._plans = plan_stages(config, by_stage, block)
        self.kernel_block = kernel_block or block
        self._start(KVCacheLayout[order], overlap)

    def _layers(self, spec):
        return {
            name: attention_layer("SlidingWindow", spec, sliding_window=self.window)
            if self.window and index % 2
            else attention_layer("FullAttention", spec)
            for index, name in enumerate(LAYERS)
        }

    def _start(self, order, overlap):
        plans, block = self._plans, self.cache_config.hash_block_size
        kernel_blocks = [self.kernel_block] * len(self.cache_config.kv_cache_groups)
        self.caches, self.halves = [{} for _ in range(self.ranks)], []
        for stage, rank in itertools.product(range(len(plans)), range(self.ranks)):
            views = allocate_kv_cache(plans[stage], torch.device("cpu"), order, kernel_blocks)
            self.caches[rank] |= views
            half = connector.KVFabricConnector(self.config, KVConnectorRole.WORKER, plans[stage])
            self.halves.append(half)
            with (
                mock.patch.object(connector, "get_tensor_model_parallel_rank", return_value=rank),
                mock.patch.object(connector, "_gather_stages", partial(self._gather_stages, stage)),
                mock.patch.object(Modules, "_total_heads", return_value=self.heads),
                as_on_a_gpu(),
            ):
                half.register_kv_caches(views)
        kind = AsyncScheduler if overlap else Scheduler
        self.scheduler = kind(
            self.config, self.cache_config, StructuredOutputManager(self.config), block, block
        )
        self.shake_hands()
        self.side = self.scheduler.connector._scheduler_side
        self.worker = self.side.adapter.worker
        self.pool = self.scheduler.kv_cache_manager.block_pool
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(block, sha256)
        self._aggregator = KVOutputAggregator(len(self.halves))
        self._depth, self._unfinished, self._scheduled = 2 if overlap else 1, deque(), deque()
        self.tokens, self.computed, self.replies = {}, {}, {}

    def _gather_stages(self, stage, config, ours):
        def groups_of(plan):
            modules = Modules(config, layer_groups_of(config, plan))
            return layer_groups_of(config, plan, modules.shards_of)

        return stage, [groups_of(plan) for plan in self._plans]

    def shake_hands(self):
        halves = enumerate(self.halves)
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {divmod(at, self.ranks): half.get_handshake_metadata() for at, half in halves}
        )

    def add(self, prompt, max_tokens=1, params=None, salt=None, lora=None, xargs=None, priority=0):
        name = f"request-{next(_numbers)}"
        extra = {"kv_transfer_params": params} if params else xargs
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra)
        request = Request(
            name,
            list(prompt),
            sampling,
            None,
            cache_salt=salt,
            lora_request=lora,
            priority=priority,
            block_hasher=self._hasher,
        )
        self.scheduler.add_request(request)
        self.tokens[name], self.computed[name] = list(request.prompt_token_ids), 0
        return request

    def step(self):
        """With overlap, a step is scheduled while the one before it has not yet run."""
        if self.scheduler.has_requests():
            plan = self.scheduler.schedule()
            tables = self.scheduler.kv_cache_manager.get_block_ids
            work = {
                name: (self.scheduler.requests[name].num_computed_tokens, count, tables(name))
                for name, count in plan.num_scheduled_tokens.items()
            }
            self._scheduled.append((plan, work))
            if len(self._scheduled) < self._depth:
                return
        if self._scheduled:
            plan, work = self._scheduled.popleft()
            for outputs in self.scheduler.update_from_output(plan, self._run(plan, work)).values():
                self.replies |= {o.request_id: o for o in outputs.outputs if o.finished}

    def _run(self, plan, work):
        outputs, sampled = [], []
        for at, half in enumerate(self.halves):
            stage, rank = divmod(at, self.ranks)
            half.bind_connector_metadata(plan.kv_connector_metadata)
            for layer in self.stages[stage] if work else ():
                for name, (stop, count, tables) in work.items():
                    self._attend(rank, layer, self.tokens[name][:stop], count, tables)
                half.save_kv_layer(layer, None, None)
            ours = end_step(half, plan)
            outputs.append(ModelRunnerOutput(list(work), sampled, kv_connector_output=ours))
        for name, (stop, count, _) in work.items():
            self.computed[name] += count
            tokens, request = self.tokens[name], self.scheduler.requests.get(name)
            has_all = request and stop >= max(request.num_tokens, len(tokens) - 1)
            sampled.append([next_token(tokens[:stop])] if has_all else [])
            tokens[stop:] = sampled[-1] or tokens[stop:]
        return self._aggregator.aggregate(outputs)

    def _attend(self, rank, layer, tokens, new, tables):
        plan = next(
            plan for plan, has in zip(self._plans, self.stages, strict=True) if layer in has
        )
        group = next(i for i, g in enumerate(plan.kv_cache_groups) if layer in g.layer_names)
        cache, index = self.caches[rank][layer].view(torch.int32), LAYERS.index(layer)
        start = len(tokens) - new
        first = max(start - self.window + 1, 0) if self.window and index % 2 else 0
        positions, size = np.arange(first, len(tokens)), self.cache_config.hash_block_size
        slots = np.array(tables[group])[positions // size] * size + positions % size
        blocks, within = map(torch.from_numpy, np.divmod(slots, self.kernel_block))
        first_head = rank * self.heads // self.ranks
        heads = first_head + np.arange(cache.shape[1])[:, None]
        values = prefix_hashes(tokens)[positions, None, None] + 1000 * index + 100 * heads
        expected = torch.from_numpy((values + np.arange(cache.shape[3])).astype(np.int32))
        old = start - first
        assert torch.equal(cache[blocks[:old], :, within[:old]], expected[:old]), "wrong KV"
        cache[blocks[old:], :, within[old:]] = expected[old:]

    @property
    def blocks_in_use(self):
        return len(self.pool.blocks) - 1 - self.pool.get_num_free_blocks()

    def close(self):
        self.scheduler.kv_event_publisher.shutdown()
        for half in (self.scheduler.connector, *self.halves):
            half.shutdown()


def run(engines, until, timeout=30):
    deadline = time.monotonic() + timeout
    while not until():
        assert time.monotonic() < deadline, "the condition never came true"
        for engine in engines:
            engine.step()
        time.sleep(0.001)
