"""How busy an engine's GPU is."""

import contextlib

import torch

from kvfabric.transports.gpu.driver import has_gpu


def gpu_utilization(ordinal: int | None) -> float | None:
    """None where NVML does not answer. It makes no CUDA context."""
    if ordinal is not None and has_gpu():
        with contextlib.suppress(Exception):  # NVML's errors have a base class of their own
            return torch.cuda.utilization(ordinal) / 100
    return None
