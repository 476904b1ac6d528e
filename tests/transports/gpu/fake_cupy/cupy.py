"""As much of CuPy as the benchmarks use, on the GPU stand-in. Its arrays are NumPy's."""

import contextlib
import ctypes
import os
import time
from types import SimpleNamespace

import numpy as np
from numpy import arange  # noqa: F401

from tests.transports.gpu import emulated


class ndarray(np.ndarray):
    __cuda_array_interface__ = None
    device = SimpleNamespace(id=0)

    @property
    def data(self):
        allocation = self
        while isinstance(allocation.base, ndarray):
            allocation = allocation.base
        first, ours = (each.ctypes.data | emulated.ON_DEVICE for each in (allocation, self))
        return SimpleNamespace(ptr=ours, mem=SimpleNamespace(ptr=first))

    def set(self, values):
        self[:] = values

    def get(self, out):
        out[:] = self


def empty(size, dtype):
    memory = emulated.Array(size)
    array = memory.get().view(ndarray)
    array.memory = memory
    return array


def asarray(values):
    return np.array(values).view(ndarray)


def full(shape, value, dtype):
    return np.full((8, 8), value, dtype)


def matmul(left, right):
    if os.environ.get("WITHOUT_CUBLAS"):
        raise ImportError("libcublas.so.13")
    time.sleep(0.001)


class Event:
    def __init__(self, block=False):
        pass

    def synchronize(self):
        pass


class Stream(contextlib.nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__()

    def record(self, event):
        event.time = time.perf_counter()
        return event

    def synchronize(self):
        pass


def _make_context():
    with emulated.on_gpu(0):
        pass


def _copy(target, source, size, kind, stream):
    ctypes.memmove(target & ~emulated.ON_DEVICE, source & ~emulated.ON_DEVICE, size)


cuda = SimpleNamespace(
    Event=Event,
    Stream=Stream,
    get_current_stream=lambda ordinal: Stream(),
    get_elapsed_time=lambda started, ended: (ended.time - started.time) * 1e3,
    runtime=SimpleNamespace(
        deviceSynchronize=_make_context,
        hostRegister=lambda address, size, flags: None,
        memcpyAsync=_copy,
        memcpyDefault=4,
    ),
)
