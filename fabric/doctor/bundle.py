"""Describes the host for a bug report. It leaves out whatever could be a secret."""

import os
import platform
import re
import resource
from importlib import metadata
from typing import Any

from kvfabric.base.version import version
from kvfabric.transports.lanes import nics

_PACKAGES = ("torch", "vllm", "sglang", "pyzmq", "cupy-cuda13x", "libucx-cu13", "nixl", "ray")
_LISTED = ("KVFABRIC_", "UCX_", "CUDA_", "NVIDIA_", "VLLM_")
_HARMLESS = re.compile(
    "KVFABRIC_(TRANSPORT|REQUIRE_LANE|ENCRYPT|VERIFY|INSECURE|DATA_PORTS|DEVICE|DTYPE|ENGINE"
    "|KV_MEMORY|HOST_CACHE|CHUNK_TOKENS|LOG_LEVEL|UCX_LIBRARY)"
    "|UCX_(TLS|NET_DEVICES|IB_GID_INDEX|IB_TRAFFIC_CLASS|IB_SL|RC_TIMEOUT|RC_RETRY_COUNT)"
    "|(CUDA|NVIDIA)_VISIBLE_DEVICES"
)
"""Of any other variable, only the name is given."""


def describe_host() -> dict[str, Any]:
    """Return the versions, limits, devices and settings that decide which lanes work."""
    names = sorted(name for name in os.environ if name.startswith(_LISTED))
    installed = {each.name: each.version for each in metadata.distributions()}
    return {
        "kvfabric": version(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "packages": {name: installed[name] for name in _PACKAGES if name in installed},
        "limits": {
            "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
            "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        },
        "rdma_ports": [port._asdict() | {"place": str(port.place)} for port in nics.rdma_ports()],
        "gpus": nics.gpu_addresses(),
        "variables": {
            name: os.environ[name] if _HARMLESS.fullmatch(name) else "(set)" for name in names
        },
    }
