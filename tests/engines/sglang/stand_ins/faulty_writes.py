"""Lets a test spoil or prolong a prefill server's writes, by files in the folder FAULTS."""

import os
from pathlib import Path

import numpy as np
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

WRITE = "kvfabric.engines.sglang.transfer.engine.KVFabricTransferEngine.batch_transfer_sync"
METADATA_BYTES = 4096


def write(original, engine, peer, sources, targets, lengths, intent=None):
    folder = Path(os.environ["FAULTS"])
    if sum(lengths) > METADATA_BYTES:
        if (folder / "drop").exists():
            return 0
        # A tiny model's KV moves in microseconds, so the same spans are written again and again.
        times = (512 << 20) // sum(lengths)
        long = None
        while (folder / "prolong").exists():
            long = long or [np.tile(column, times) for column in (sources, targets, lengths)]
            (folder / "under way").touch()
            if original(engine, peer, *long):
                return -1
    return original(engine, peer, sources, targets, lengths, intent)


def register():
    if "FAULTS" in os.environ:
        HookRegistry.register(WRITE, write, HookType.AROUND)
