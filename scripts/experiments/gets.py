"""Measures the host's time to issue a get, and calculates what a core can carry.

`ucx:cma` takes the same path as `ucx:rdma`, through our window and UCX's protocols, down to the
call that moves the bytes. That call is replaced here by one that returns at once.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from kvfabric.transports import Endpoint, Spans
from scripts.experiments.timing import timed

LAYERS, BLOCKS, PAGE = 80, 1024, 4096
NO_COPY = """
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
int skips;
long skipped;
ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long locals,
                         const struct iovec *remote, unsigned long remotes, unsigned long flags)
{
    if (!skips)
        return syscall(SYS_process_vm_readv, pid, local, locals, remote, remotes, flags);
    skipped++;
    return local->iov_len;
}
"""


def gets() -> None:
    """Time reads of shuffled pages on one core, in a process whose gets copy nothing."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "no_copy.so")
        build = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(build, input=NO_COPY, text=True, check=True)
        environment = os.environ | {"LD_PRELOAD": str(library)}
        subprocess.run([sys.executable, "-m", __name__], env=environment, check=True)


def _seconds_for_each_get() -> float:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    stand_in = ctypes.CDLL(os.environ["LD_PRELOAD"])
    source, target = np.zeros((2, LAYERS, 2 * BLOCKS * PAGE), np.uint8)
    layers = np.arange(LAYERS) * 2 * BLOCKS * PAGE
    rng = np.random.default_rng(0)
    samples = []
    with Endpoint("ucx:cma") as owner, Endpoint("ucx:cma") as reader:
        descriptor = owner.register(list(source)).descriptor
        connection = reader.connect(descriptor, reader.register(list(target)))
        ctypes.c_int.in_dll(stand_in, "skips").value = 1
        for _ in range(21):
            # Only every other block is used, so that no two spans merge.
            blocks = tuple(rng.permutation(BLOCKS) * 2 * PAGE for _ in range(2))
            spans = Spans.grid((layers, layers), blocks, length=PAGE)
            seconds, _ = timed(lambda spans=spans: connection.read(spans).wait())
            samples.append(seconds / len(spans))
    assert ctypes.c_long.in_dll(stand_in, "skipped").value == 21 * LAYERS * BLOCKS
    return median(samples)


MEASUREMENTS = (gets,)

if __name__ == "__main__":
    each = _seconds_for_each_get()
    print(f"  {each * 1e9:.0f} ns for each get, so one core could issue:")
    for kib in (4, 32, 64):
        print(f"    {kib * 1024 * 8 / each / 1e9:,.0f} Gbit/s of {kib} KiB pages")
