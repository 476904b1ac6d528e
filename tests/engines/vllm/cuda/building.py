"""A model that vLLM has built on the meta device, and the KV cache that it has planned for it."""

import copy
import functools
import pickle
import tempfile
from unittest import mock

import numpy as np
import torch
from vllm import distributed
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import WorkerBase

from tests.engines.vllm.cuda.posing import CudaOnMeta

CONTEXT = 10240
POOL_BYTES = 2 << 30  # Only the blocks that are used take memory.


@functools.cache
def _start_distributed():
    """All ranks are one process, whose collectives are never called."""
    folder = tempfile.TemporaryDirectory()
    with mock.patch.multiple(
        type(current_platform), is_cuda=lambda _: False, is_cuda_alike=lambda _: False
    ):
        distributed.init_distributed_environment(1, 0, f"file://{folder.name}/store", 0, "gloo")
    return folder


def _become_first_of(config):
    parallel = config.parallel_config
    with mock.patch.multiple(parallel, tensor_parallel_size=1, world_size=1):
        _start_distributed()
        distributed.destroy_model_parallel()
        with mock.patch.object(type(current_platform), "is_cuda_alike", lambda _: False):
            distributed.ensure_model_parallel_initialized(1, 1)
    distributed.get_tp_group().world_size = parallel.tensor_parallel_size
    distributed.get_tp_group().device_communicator = mock.MagicMock(ca_comm=None)


class _Worker(WorkerBase):
    """Answers the engine core's questions as it plans the KV cache."""

    def __init__(self, config):
        self.vllm_config = config

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return POOL_BYTES // min(self.vllm_config.parallel_config.tensor_parallel_size, 4)

    def initialize_from_config(self, plans):
        self.plan = plans[0]

    def extensible_kv_cache_unsupported_reason(self):
        return "there is no card"


class _Executor(Executor):
    def _init_executor(self): ...

    def check_health(self): ...

    def compile_or_warm_up_model(self):
        return []

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **_):
        with set_current_vllm_config(self.worker.vllm_config):
            return [getattr(self.worker, method)(*args, **kwargs or {})]


class Built:
    """As in vLLM, one GPU's worker shares the scheduler's config, and several have a copy."""

    def __init__(self, folder, ranks=1, *, shares_config=None, **options):
        load_general_plugins()
        selector._cached_get_attn_backend.cache_clear()
        transfer = KVTransferConfig(kv_connector="KVFabricConnector", kv_role="kv_both")
        self.ranks = ranks
        self.config = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            load_format="dummy",
            max_num_batched_tokens=CONTEXT,
            tensor_parallel_size=ranks,
            kv_transfer_config=transfer,
            **{"max_model_len": CONTEXT, "max_num_seqs": 4, "language_model_only": True} | options,
        ).create_engine_config()
        self.worker_config = self.config
        if not (ranks == 1 if shares_config is None else shares_config):
            self.worker_config = pickle.loads(pickle.dumps(self.config))
        with set_current_vllm_config(self.worker_config):
            self._build(self.worker_config)
        self._plan()

    def _build(self, config):
        _become_first_of(config)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), CudaOnMeta():
            self.models = [initialize_model(config)]
            layers = config.compilation_config.static_forward_context
            if config.speculative_config is not None:
                targets, drafter = set(layers), config.speculative_config.draft_model_config
                for_drafter = config.speculative_config.apply_draft_overrides(config)
                self.models.append(initialize_model(for_drafter, model_config=drafter))
                for name in layers.keys() - targets:
                    layers[name].is_draft_layer = True
        self.layers = layers
        current_platform.update_block_size_for_backend(config)

    def _plan(self):
        executor = _Executor(self.config)
        executor.worker = _Worker(self.worker_config)
        core = mock.MagicMock(model_executor=executor)
        self.scheduler_plan = EngineCore._initialize_kv_caches(core, self.config)
        self.plan = executor.worker.plan
        with (
            set_current_vllm_config(self.worker_config),
            mock.patch.object(AttentionGroup, "create_metadata_builders"),
            mock.patch.object(attn_utils, "get_attn_cg_support"),
        ):
            plan, cpu = copy.deepcopy(self.plan), torch.device("cpu")
            _, _, self._kernel_blocks = attn_utils.init_attn_backend(plan, self.worker_config, cpu)

    def allocate(self):
        """Return a new pool's bytes, and vLLM's view of each layer in them."""
        pools = []

        def allocate(size):
            pools.append(torch.empty(size, dtype=torch.int8))
            return pools[0]

        order = self.worker_config.cache_config.get_resolved_kv_cache_layout()
        cpu = torch.device("cpu")
        views = attn_utils.allocate_kv_cache(self.plan, cpu, order, self._kernel_blocks, allocate)
        return pools, views

    def first_head(self, name, spec, rank):
        """Return a number for the rank's first head of a layer, from the model's own projection."""
        if isinstance(spec, MambaSpec):
            return 0 if spec.tp_replicated else 1000 * self.ranks + rank
        if isinstance(spec, MLAAttentionSpec) or spec.max_tp_shards == 1:
            return 0
        if ".indexer." in name:  # Its projections are replicated.
            return 0
        projection = self._projections.get(self.layers[name])
        if projection is not None:
            return rank // projection.num_kv_head_replicas * spec.num_heads
        return rank * spec.num_heads

    def heads_of_state(self, name, tensor, count, rank):
        """Number a rank's heads of one of a state's tensors. Mamba 2's groups may be replicated."""
        is_of_groups = tensor in ("conv/B", "conv/C")
        shards = min(self.layers[name].model_n_groups, self.ranks) if is_of_groups else self.ranks
        return rank * shards // self.ranks * count + np.arange(count)

    @functools.cached_property
    def _projections(self):
        found = {}
        for model in self.models:
            for owner in model.modules():
                parts = [owner, *owner.children()]
                for projection in (part for part in parts if hasattr(part, "num_kv_head_replicas")):
                    found |= dict.fromkeys(parts, projection)
        return found
