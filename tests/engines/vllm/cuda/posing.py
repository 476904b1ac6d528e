"""Has vLLM take this process for one with a GPU, so that its own CUDA code lays the KV cache out.

Nothing of vLLM's is replaced but what would touch the card: its compiled kernels are missing, and
CUDA's tensors go to the meta device. This cannot be undone, and must come before vLLM is imported.
"""

import contextlib
import gc
import importlib.abc
import importlib.util
import linecache
import os
import sys
import types
from importlib import import_module
from unittest import mock

import torch

CHIPS = {"H100": (9, 0), "B200": (10, 0)}
MOST_RANKS = 16

# These are compiled, or come only with vLLM's CUDA requirements.
_ABSENT = (
    "cuda",
    "cutlass",
    "deep_gemm",
    "flashinfer",
    "quack",
    "tilelang",
    "torchvision",
    "vllm._C",
    "vllm._flash",
    "vllm._moe_C",
    "vllm.cumem_allocator",
    "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm",
    "vllm.model_executor.layers.minimax_rms_norm.lamport_workspace",
    "vllm.third_party.deep_gemm",
    "vllm.vllm_flash_attn._vllm_fa",
)


class _Anything(type):
    """A class with any attribute, which can be called, subclassed and used as a decorator."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)

    def __getitem__(cls, item):
        return cls


def _anything(name):
    if not name[0].isupper():
        return mock.MagicMock(name=name)
    members = {"__init__": lambda *_, **__: None, "__getattr__": lambda _, name: mock.MagicMock()}
    return _Anything(name, (), members | {"plan": mock.MagicMock(), "run": mock.MagicMock()})


class _AbsentModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.startswith(_ABSENT) or (name.startswith("vllm.") and name.endswith("_cutedsl")):
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module):
        def make_up(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return vars(module).setdefault(name, _anything(name))

        module.__getattr__, module.__version__ = make_up, "99.0.0"


class CudaOnMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        def moved(value):
            is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "meta" if is_cuda else value

        keywords = {name: moved(value) for name, value in (keywords or {}).items()}
        keywords.pop("pin_memory", None)
        if type(keywords.get("device")) is int:
            keywords["device"] = "meta"
        return function(*map(moved, arguments), **keywords)


def _show_card(chip):
    major, minor = CHIPS[chip]
    card = types.SimpleNamespace(
        name=f"NVIDIA {chip}",
        major=major,
        minor=minor,
        total_memory=80 << 30,
        multi_processor_count=132,
        shared_memory_per_block_optin=227 << 10,
        L2_cache_size=50 << 20,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.get_device_capability = lambda *_: CHIPS[chip]
    torch.cuda.get_device_name = lambda *_: card.name
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Event, torch.cuda.Stream = _anything("Event"), _anything("Stream")
    torch.accelerator.device_index = lambda _: contextlib.nullcontext()
    for name in ("current_accelerator", "empty_cache", "synchronize"):
        setattr(torch.accelerator, name, lambda *_, **__: None)

    import triton.backends
    import triton.runtime

    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    triton.runtime.driver.set_active(mock.MagicMock())


def _make_up_operators():
    """vLLM names its kernels as it is imported. Where it asks whether one exists, none does."""
    look_up = torch._ops._OpNamespace.__getattr__

    def or_made_up(namespace, name):
        try:
            return look_up(namespace, name)
        except AttributeError:
            caller = sys._getframe(1)
            is_asking = "hasattr" in linecache.getline(caller.f_code.co_filename, caller.f_lineno)
            is_vllms = namespace.name.startswith(("_C", "_moe_C", "_flash"))
            if name.startswith("__") or not is_vllms or is_asking:
                raise
            return mock.MagicMock(name=name)

    torch._ops._OpNamespace.__getattr__ = or_made_up


def pose_as(chip):
    os.environ.pop("VLLM_TARGET_DEVICE", None)
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    sys.modules |= dict.fromkeys(["cupy", "mooncake", "nixl", "nixl_ep", "ray"])
    # These look for their optional packages once, and must not find the made-up ones.
    import tvm_ffi  # noqa: F401
    from transformers.utils import is_torchvision_available

    is_torchvision_available()
    sys.meta_path.insert(0, _AbsentModules())
    _show_card(chip)
    _make_up_operators()

    import vllm.platforms

    vllm.platforms.resolve_current_platform_cls_qualname = lambda: (
        "vllm.platforms.cuda.CudaPlatform"
    )
    vllm.platforms._current_platform = None
    platform = vllm.platforms.current_platform
    assert platform.is_cuda()
    type(platform).device_count = classmethod(lambda _: MOST_RANKS)

    from vllm.utils import deep_gemm, flashinfer, import_utils

    for name in ("has_flashinfer", "has_flashinfer_cubin", "has_nvidia_artifactory"):
        setattr(flashinfer, name, lambda: True)
    import_utils.has_deep_gemm = deep_gemm.has_deep_gemm = lambda: True

    sizes = import_module("flashinfer.utils")
    sizes.get_trtllm_gen_multi_ctas_kv_counter_bytes = lambda *_, **__: 1

    from vllm.model_executor.models import registry
    from vllm.v1.attention.ops import shardq
    from vllm.v1.worker import workspace
    from vllm.vllm_flash_attn import flash_attn_interface

    flash_attn_interface.FA4_AVAILABLE = True
    shardq.direct_cp_enabled = lambda *_: False  # That would allocate symmetric memory.
    registry._run_in_subprocess = lambda inspect: inspect()
    workspace.init_workspace_manager(torch.device("meta"))
    # Each scheduler makes an object for each block, and would set off a walk of all of vLLM.
    gc.freeze()
    gc.set_threshold(100_000)


def call(trial, *arguments):
    """Call a function of `trials`, which only a process that poses may import."""
    return getattr(import_module("tests.engines.vllm.cuda.trials"), trial)(*arguments)
