"""Calls of CUDA's driver through NVIDIA's bindings. None of them makes a context."""

import ctypes
import os
import uuid
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from kvfabric.base.errors import LaneUnavailable, describe


def has_gpu() -> bool:
    """Tell whether this host has an NVIDIA GPU, without loading CUDA. WSL has /dev/dxg."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def gpu_package(name: str) -> Any:
    """Import one of CUDA's packages, or raise an error that says how to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise LaneUnavailable(
            f"this needs CUDA's Python packages ({describe(error)[:200]}). For torch's release of "
            "CUDA: pip install 'kvfabric[cuda12]' or 'kvfabric[cuda13]'"
        ) from None


@cache
def driver() -> Any:
    """Return the module of CUDA's driver bindings, which is imported on first use."""
    return gpu_package("cuda.bindings.driver")


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call a function of the driver or of NVRTC, and return its results or raise its error."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The bindings could not load the library.
        raise LaneUnavailable(f"{function.__name__}: {describe(error)[:300]}") from None
    if status:
        raise LaneUnavailable(f"{function.__name__} gave {status.name}")
    return results[0] if len(results) == 1 else results


def check_release() -> None:
    """Refuse bindings that are too new for the driver, which could not load what NVRTC compiles."""
    ours, drivers = driver().CUDA_VERSION // 1000, call(driver().cuDriverGetVersion) // 1000
    if ours > drivers:
        raise LaneUnavailable(
            f"cuda-bindings is for CUDA {ours}, but the driver supports only CUDA {drivers}. "
            f"Update the driver, or: pip install 'kvfabric[cuda{drivers}]'"
        )


def is_ready(query: Callable[[Any], tuple[Any]], handle: Any) -> bool:
    """Call cuEventQuery, cuEventSynchronize or cuStreamQuery, and tell whether the work is done.

    The call is made in the relaxed capture mode. In the default mode it would fail, and spoil the
    graph, while another thread captures a CUDA graph.
    """
    cuda = driver()
    set_mode = cuda.cuThreadExchangeStreamCaptureMode
    callers_mode = call(set_mode, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    (status,) = query(handle)
    set_mode(callers_mode)
    if status and status != cuda.CUresult.CUDA_ERROR_NOT_READY:
        raise LaneUnavailable(f"{query.__name__} gave {status.name}")
    return not status


def has_completed(event: Any) -> bool:
    """Tell whether the work before a CUDA event, given by its handle, has run."""
    return is_ready(driver().cuEventQuery, event)


def gpu_name(ordinal: int) -> str:
    """Return the GPU's UUID. Unlike its ordinal, this does not depend on CUDA_VISIBLE_DEVICES."""
    identity = call(driver().cuDeviceGetUuid, call(driver().cuDeviceGet, ordinal))
    return f"GPU-{uuid.UUID(bytes=ctypes.string_at(identity.getPtr(), 16))}"


def _is_loaded() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def gpu_at(address: int) -> int | None:
    """Return the ordinal of the GPU whose memory has that address. Pinned memory is the host's."""
    if not _is_loaded():
        return None
    cuda = driver()
    names = cuda.CUpointer_attribute
    wanted = [names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, names.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    # Unlike cuPointerGetAttribute, this takes any address. It fails if nothing has started CUDA.
    status, values = cuda.cuPointerGetAttributes(len(wanted), wanted, address)
    is_on_gpu = not status and values[0] == cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
    return int(values[1]) if is_on_gpu else None


def ordinal_if_in_use(name: str) -> int | None:
    """Return the ordinal of the GPU with that UUID, if this process already has a context on it."""
    try:
        count = call(driver().cuDeviceGetCount) if _is_loaded() else 0
    except LaneUnavailable:
        return None
    for ordinal in range(count):
        handle = call(driver().cuDeviceGet, ordinal)
        _, is_active = call(driver().cuDevicePrimaryCtxGetState, handle)
        if is_active and gpu_name(ordinal) == name:
            return ordinal
    return None
