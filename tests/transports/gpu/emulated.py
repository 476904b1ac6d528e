"""Two GPUs made of host memory, behind a stand-in for CUDA's driver library (see stand_in/).

NVIDIA's bindings, our C core and our kernel's source run on it unchanged. This file builds and
loads it, and has as much of torch's and CuPy's arrays, streams and events as the tests need.
It answers for NVML too, and a process can pose as another host: see `host_variable`.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
import weakref
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from kvfabric.transports import dialing, endpoint, region
from kvfabric.transports.gpu import device, nvlink
from kvfabric.transports.gpu.driver import call, driver, has_gpu

ON_DEVICE = 1 << 55
HOST = "STAND_IN_HOST"
KINDS = ["legacy", "file", "fabric", "private", "both"]
WHY_NOT = "the stand-in would take the place of this host's real CUDA driver" if has_gpu() else None


class Probe(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in (
            "skips_kernels", "refuses_read_only_pins", "fails_launches", "is_capturing",
            "scatters_pins", "has_only_pcie", "lacks_imex_daemon", "has_cuda_12",
            "host", "cluster", "clique",
            "most_pins", "largest_pin", "pages_absent_at_pin",
            "contexts", "mappings", "pins", "pins_made", "events",
            "launches", "last_blocks", "most_blocks", "last_priority", "last_thread",
        )),
        ("first_launch_ns", ctypes.c_int64),
        ("violation", ctypes.c_char * 200),
    )  # fmt: skip


def _build():
    transports = Path(__file__).parents[3] / "transports"
    sources = sorted(Path(__file__).with_name("stand_in").glob("*"))
    inputs = [*sources, *transports.glob("gpu/copy*.[ch]*"), transports / "native/cuda_driver.h"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(inputs))).hexdigest()
    library = Path(tempfile.gettempdir(), f"kvfabric-libcuda-{os.getuid()}-{digest[:16]}.so")
    if not library.exists():
        folders = find_spec("nvidia").submodule_search_locations
        header = next(found for each in folders for found in Path(each).glob("*/include/cuda.h"))
        building = f"{library}.{os.getpid()}"
        options = ["-std=c++17", "-O2", "-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1"]
        includes = [f"-I{transports}", f"-I{header.parent}"]
        units = [path for path in sources if path.suffix == ".cpp"]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run(
            ["g++", *options, *includes, *units, "-o", building], env=environment, check=True
        )
        os.rename(building, library)
    return library


@cache
def install():
    """From here on, whatever asks for libcuda.so.1 in this process gets the stand-in."""
    if WHY_NOT:
        import pytest

        pytest.skip(WHY_NOT)
    library = ctypes.CDLL(_build())
    library.stand_in_allocate.restype = ctypes.c_uint64
    library.stand_in_allocate.argtypes = [ctypes.c_size_t, ctypes.c_int]
    library.stand_in_free.argtypes = [ctypes.c_uint64, ctypes.c_size_t]
    library.stand_in_hold.argtypes = [ctypes.c_void_p, ctypes.c_int]
    library.stand_in_calls.restype = ctypes.c_char_p
    call(driver().cuInit, 0)
    # It runs the kernel's source, so the second that NVRTC takes in each process would be wasted.
    device.compile_kernel = lambda architecture: b"\x7fELF"
    nvlink._library, nvlink.IMEX_CHANNELS = lambda: library, os.devnull
    state = Probe.in_dll(library, "probe")
    state.host, state.cluster, state.clique = map(int, os.getenv(HOST, "0 0 0").split())
    real = region.this_machine()
    dialing.this_machine = endpoint.this_machine = lambda: real + "+" * state.host
    return library


def host_variable(host, cluster, clique):
    """The environment that puts a child on that host. Cluster 0 is that of a plain host."""
    return {HOST: f"{host} {cluster} {clique}"}


@contextlib.contextmanager
def in_domain(cluster, clique):
    """Put this process's host, which is number 0, in an NVLink domain."""
    probe().cluster, probe().clique = cluster, clique
    try:
        yield
    finally:
        probe().cluster = probe().clique = 0


def probe():
    return Probe.in_dll(install(), "probe")


@contextlib.contextmanager
def setting(name):
    setattr(probe(), name, True)
    try:
        yield
    finally:
        setattr(probe(), name, False)


@contextlib.contextmanager
def listing_calls():
    """Gives a list, which afterwards holds the driver calls that this thread made."""
    calls = []
    install().stand_in_calls(True)
    yield calls
    calls += install().stand_in_calls(False).decode().split()


@contextlib.contextmanager
def on_gpu(ordinal):
    install()
    context = call(driver().cuDevicePrimaryCtxRetain, call(driver().cuDeviceGet, ordinal))
    call(driver().cuCtxPushCurrent, context)
    try:
        yield
    finally:
        call(driver().cuCtxPopCurrent)


class Array:
    """Bytes on a GPU, shaped like a CuPy array. Like a tensor, it lies inside its allocation."""

    __cuda_array_interface__ = None
    strides, itemsize = (1,), 1

    def __init__(self, size, kind="legacy", gpu=0):
        offset = 512
        with on_gpu(gpu):
            base = install().stand_in_allocate(offset + size, KINDS.index(kind))
        weakref.finalize(self, install().stand_in_free, base, offset + size).atexit = False
        self.nbytes, self.shape = size, (size,)
        self.data, self.device = SimpleNamespace(ptr=base + offset), SimpleNamespace(id=gpu)

    def get(self):
        """The bytes as they are now. It waits for nothing."""
        return np.asarray((ctypes.c_uint8 * self.nbytes).from_address(self.data.ptr ^ ON_DEVICE))

    def __setitem__(self, where, value):
        self.get()[where] = value


class Stream:
    """An engine's stream, or with `default` the one that CUDA has by itself."""

    def __init__(self, gpu=0, *, default=False):
        self.gpu = gpu
        with on_gpu(gpu):
            handle = 0 if default else call(driver().cuStreamCreateWithPriority, 1, 0)
        self.ptr = self.cuda_stream = int(handle)

    def fill(self, array, value):
        """Queues a write to the whole array."""
        with on_gpu(self.gpu):
            call(driver().cuMemsetD8Async, array.data.ptr, value, array.nbytes, self.ptr)

    @contextlib.contextmanager
    def held(self):
        """Work that is queued inside cannot run until afterwards, as if a long step came first."""
        self._hold(True)
        try:
            yield
        finally:
            self._hold(False)

    def _hold(self, is_held):
        with on_gpu(self.gpu):
            install().stand_in_hold(self.ptr, is_held)

    def synchronize(self):
        with on_gpu(self.gpu):
            call(driver().cuStreamSynchronize, self.ptr)


class Event:
    """Shaped like torch's. It always sleeps, since the stand-in objects to a wait that spins."""

    def __init__(self, blocking=True):
        self.cuda_event = 0

    def record(self, stream):
        self._gpu = stream.gpu
        with on_gpu(stream.gpu):
            self.cuda_event = int(call(driver().cuEventCreate, 1))
            call(driver().cuEventRecord, self.cuda_event, stream.ptr)
        return self

    def synchronize(self):
        with on_gpu(self._gpu):
            call(driver().cuEventSynchronize, self.cuda_event)
