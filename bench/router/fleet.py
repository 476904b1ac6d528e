"""What a large fleet costs our router while no request comes."""

import re
import time

import httpx
import msgspec

from kvfabric.base.net import LOOPBACK
from kvfabric.bench.router.rig import Rig

WORKERS = 256
SETTLING_S = 2.0
IDLE_S = 6.0


class Idle(msgspec.Struct):
    """Our router beside workers whose pools are full."""

    workers: int
    indexed_blocks: int
    idle_core_share: float
    memory_bytes: int
    """The whole process."""
    memory_without_workers_bytes: int


def measure_idle(model: str) -> Idle:
    """Start the fleet, and watch the router for a few seconds once it has heard from all."""
    with Rig(model, WORKERS, is_full=True) as rig:
        time.sleep(SETTLING_S)
        before = rig.ours.cpu_seconds()
        time.sleep(IDLE_S)
        share = (rig.ours.cpu_seconds() - before) / IDLE_S
        url = f"http://{LOOPBACK}:{rig.ours.port}/metrics"
        metrics = httpx.get(url, timeout=60, trust_env=False).text
        entries = re.findall(r"^kvfabric_index_entries\S* (\S+)$", metrics, re.MULTILINE)
        indexed = int(sum(map(float, entries)))
        return Idle(WORKERS, indexed, share, rig.ours.memory_bytes(), rig.empty_bytes)
