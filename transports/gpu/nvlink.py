"""Asks NVML which GPUs NVLink joins. Any thread may call it, and it makes no context.

A GPU is named by its UUID. NVML comes with the driver, and ignores CUDA_VISIBLE_DEVICES.
"""

import contextlib
import ctypes
import glob
import os
import uuid
from collections.abc import Iterator
from functools import cache
from typing import Any

from kvfabric.base.errors import LaneNotApplicable

IMEX_CHANNELS = "/dev/nvidia-caps-imex-channels/channel*"

# These are from nvml.h.
_FABRIC_STATE_COMPLETED = 3
_P2P_CAPS_INDEX_NVLINK = 2
_P2P_STATUS_OK = 0


class _FabricInfo(ctypes.Structure):
    """`nvmlGpuFabricInfo_v2_t`, the oldest form that has a version."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("clusterUuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("cliqueId", ctypes.c_uint),
        ("state", ctypes.c_uint8),
        ("healthMask", ctypes.c_uint),
    )


_FABRIC_INFO_V2 = 2 << 24 | ctypes.sizeof(_FabricInfo)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libnvidia-ml.so.1")


def _call(function: str, *arguments: Any) -> None:
    try:
        status = getattr(_library(), function)(*arguments)
    except (OSError, AttributeError) as error:
        raise LaneNotApplicable(f"NVML cannot be asked: {error}") from None
    if status:
        raise LaneNotApplicable(f"{function} gave error {status}")


def _ask(function: str, *arguments: Any, answer: Any) -> Any:
    """Call a function of NVML that writes to its last argument, and return that."""
    _call(function, *arguments, ctypes.byref(answer))
    return answer


@contextlib.contextmanager
def _session() -> Iterator[None]:
    """NVML counts its users. We do not stay one, since an engine may fork after asking us."""
    _call("nvmlInit_v2")
    try:
        yield
    finally:
        _library().nvmlShutdown()


def _handle(gpu: str) -> Any:
    return _ask("nvmlDeviceGetHandleByUUID", gpu.encode(), answer=ctypes.c_void_p())


def are_linked(ours: str, theirs: str) -> bool:
    """Tell whether NVLink joins two GPUs of this host. It is false where NVML cannot tell."""
    with contextlib.suppress(LaneNotApplicable), _session():
        question = _handle(ours), _handle(theirs), _P2P_CAPS_INDEX_NVLINK
        status = _ask("nvmlDeviceGetP2PStatus", *question, answer=ctypes.c_int())
        return bool(status.value == _P2P_STATUS_OK)
    return False


def domain_of(gpu: str) -> str:
    """Name the NVLink domain in which a GPU shares memory between hosts, or raise why it cannot."""
    _check_imex_channel()
    with _session():
        return _domain_of(_handle(gpu))


def is_in_a_domain() -> bool:
    """Tell whether this host's GPUs can share memory with other hosts over NVLink."""
    with contextlib.suppress(LaneNotApplicable):
        _check_imex_channel()
        with _session():
            _domain_of(_ask("nvmlDeviceGetHandleByIndex_v2", 0, answer=ctypes.c_void_p()))
        return True
    return False


def _domain_of(handle: Any) -> str:
    fabric = _ask("nvmlDeviceGetGpuFabricInfoV", handle, answer=_FabricInfo(_FABRIC_INFO_V2))
    cluster = uuid.UUID(bytes=bytes(fabric.clusterUuid))
    # A board whose switches join only its own GPUs has a fabric too, with a cluster of zeros.
    if fabric.state != _FABRIC_STATE_COMPLETED or fabric.status or not cluster.int:
        raise LaneNotApplicable("the GPU is in no NVLink domain that spans hosts")
    return f"cluster {cluster}, clique {fabric.cliqueId}"


def _check_imex_channel() -> None:
    for path in glob.glob(IMEX_CHANNELS):
        with contextlib.suppress(OSError):  # A container may see a channel that it cannot open.
            os.close(os.open(path, os.O_RDONLY))
            return
    raise LaneNotApplicable("this process has no IMEX channel, which NVLink between hosts needs")
