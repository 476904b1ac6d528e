"""The little that transports ask of a GPU, through CuPy."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module, resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import LaneUnavailable, TransferError, describe
from kvfabric.transports.memory import Memory

BLOCK_THREADS = 256
BLOCK_BYTES = BLOCK_THREADS // 32 * 8192  # a tile for each warp, as in copy.cu
MAX_BLOCKS = 1 << 16
_PORTABLE_AND_MAPPED = 0x01 | 0x02  # cudaHostRegisterPortable, cudaHostRegisterMapped

Wait = Callable[[], None]


def gpu_package(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise LaneUnavailable(
            f"GPU memory needs CuPy and CUDA's bindings ({describe(error)[:200]}). For CUDA 13: "
            "pip install cupy-cuda13x cuda-bindings"
        ) from None


def has_gpu() -> bool:
    """Without loading CUDA. The second file is WSL's."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def kernel_source() -> str:
    return resources.files(__package__).joinpath("copy.cu").read_text()


class Device:
    """One GPU. Each `Copier` has a stream of its own, so no copy waits for unrelated work."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._cupy = gpu_package("cupy")
        with self.current():
            self._kernel = self._cupy.RawKernel(kernel_source(), "copy_spans")
            self._kernel.compile()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes it this thread's GPU, and turns CuPy's errors into ours."""
        try:
            with self._cupy.cuda.Device(self.ordinal):
                # Entering binds no context to a new thread if the ordinal is the default one.
                self._cupy.cuda.runtime.setDevice(self.ordinal)
                yield
        except (RuntimeError, MemoryError, self._cupy.cuda.compiler.CompileException) as error:
            raise TransferError(f"GPU {self.ordinal}: {describe(error)}") from error

    def allocate(self, size: int) -> Memory:
        with self.current():
            block = self._cupy.cuda.Memory(size)
        return Memory(block.ptr, size, self.ordinal, owner=block)

    def pin(self, memory: Memory) -> int:
        """Returns the address at which kernels reach that host memory."""
        runtime = self._cupy.cuda.runtime
        with self.current():
            runtime.hostRegister(memory.address, memory.size, _PORTABLE_AND_MAPPED)
            return int(runtime.pointerGetAttributes(memory.address).devicePointer)

    def unpin(self, memory: Memory) -> None:
        with self.current():
            self._cupy.cuda.runtime.hostUnregister(memory.address)

    def pci_address(self) -> str:
        return str(self._cupy.cuda.runtime.deviceGetPCIBusId(self.ordinal)).lower()

    def copier(self) -> "Copier":
        return Copier(self)


class Copier:
    def __init__(self, device: Device) -> None:
        self._device, self._cupy = device, device._cupy
        with device.current():
            self._stream = self._cupy.cuda.Stream(non_blocking=True)

    def follow_caller(self) -> None:
        """Later copies wait, on the GPU, for what this thread has queued with CuPy or torch."""
        cuda, ordinal = self._cupy.cuda, self._device.ordinal
        with self._device.current():
            streams = {cuda.get_current_stream().ptr}
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                streams.add(torch.cuda.current_stream(ordinal).cuda_stream)
            for stream in streams:
                event = cuda.Event(disable_timing=True)
                cuda.runtime.eventRecord(event.ptr, stream)
                self._stream.wait_event(event)

    def start(self, rows: NDArray[np.int64], source: int, target: int) -> Wait:
        """Launches one kernel for all (source offset, target offset, length) rows."""
        ends = np.cumsum(rows[:, 2])
        blocks = min(-(-int(ends[-1]) // BLOCK_BYTES), MAX_BLOCKS)
        with self._device.current(), self._stream:
            # CuPy's pool reuses freed memory only on the same stream, so after the kernel.
            table = self._cupy.asarray(np.concatenate([rows.ravel(), ends]))
            arguments = np.uint64(target), np.uint64(source), table, np.int64(len(rows))
            self._device._kernel((blocks,), (BLOCK_THREADS,), arguments)
            done = self._cupy.cuda.Event(disable_timing=True)
            done.record(self._stream)

        def wait() -> None:
            with self._device.current():
                done.synchronize()

        return wait


@cache
def device(ordinal: int) -> Device:
    return Device(ordinal)
