"""What a process keeps for each GPU: a context, the copy kernel and copiers."""

import contextlib
import enum
import threading
import weakref
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any, NamedTuple

from kvfabric.base.errors import LaneUnavailable
from kvfabric.base.sizes import GIB, MIB
from kvfabric.transports import _core
from kvfabric.transports.gpu.driver import (
    call,
    check_release,
    driver,
    gpu_name,
    gpu_package,
    is_ready,
)
from kvfabric.transports.memory import Memory


class CopyPath(enum.Enum):
    """A path says where a copy's other end lies. Each path has its own copier and CUDA stream."""

    SAME_GPU = enum.auto()
    NVLINK_PEER = enum.auto()
    PCIE_PEER = enum.auto()
    FROM_HOST = enum.auto()
    TO_HOST = enum.auto()


class Bounds(NamedTuple):
    """Limits on the thread blocks and the bytes of one kernel launch.

    They are chosen so that a launch should take under a millisecond on an H100.
    """

    blocks: int
    slice_bytes: int


def bounds_for(path: CopyPath, multiprocessors: int) -> Bounds:
    """Choose the bounds of a launch on that path.

    A thread block that waits on a slow link keeps its multiprocessor from the engine, so each path
    gets only as many blocks as fill its link. On an H100, four blocks fill PCIe towards the host,
    and eight from it.
    """
    if path is CopyPath.SAME_GPU:
        return Bounds(2 * multiprocessors, GIB)
    if path is CopyPath.NVLINK_PEER:
        return Bounds(multiprocessors // 2 or 1, 256 * MIB)
    return Bounds(4 if path is CopyPath.TO_HOST else 8, 32 * MIB)


def compile_kernel(architecture: str) -> bytes:
    """Compile copy.cu to machine code for an architecture such as `sm_90`."""
    nvrtc = gpu_package("cuda.bindings.nvrtc")
    files = resources.files(__package__)
    source = files.joinpath("copy.cu").read_bytes()
    header = files.joinpath("copy_plan.h").read_bytes()
    program = call(nvrtc.nvrtcCreateProgram, source, b"copy.cu", 1, [header], [b"copy_plan.h"])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={architecture}".encode()])
        if status:
            log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            cause = log.rstrip(b"\0").decode(errors="replace")
            raise LaneUnavailable(f"NVRTC cannot compile the copy kernel: {cause}")
        code = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Device:
    """A `Device` stands for one GPU on which this process has registered memory.

    Any thread may use it, and it lasts as long as the process. It works in the GPU's primary
    context, which torch and CuPy use too, and it touches no other GPU.
    """

    def __init__(self, ordinal: int) -> None:
        cuda = driver()
        check_release()
        call(cuda.cuInit, 0)
        self.ordinal = ordinal
        self.name = gpu_name(ordinal)
        self._handle = call(cuda.cuDeviceGet, ordinal)
        self._context = call(cuda.cuDevicePrimaryCtxRetain, self._handle)
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self._attribute("COMPUTE_CAPABILITY_MINOR")
        with self.current():
            self._module = call(cuda.cuModuleLoadData, compile_kernel(f"sm_{major}{minor}"))
            self._kernel = call(cuda.cuModuleGetFunction, self._module, b"copy_grid")
        self._copiers: dict[CopyPath, _core.Copier] = {}
        self._lock = threading.Lock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver().cuDeviceGetAttribute, attribute, self._handle))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU the calling thread's current one, and restore the old state afterwards."""
        call(driver().cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver().cuCtxPopCurrent()

    def copier(self, path: CopyPath) -> "_core.Copier":
        """Return the one copier for that path, so that its bound holds for all peers together."""
        with self._lock:
            if path not in self._copiers:
                bounds = bounds_for(path, self._attribute("MULTIPROCESSOR_COUNT"))
                handles = int(self._context), int(self._kernel)
                with self.current():
                    self._copiers[path] = _core.copier_start(*handles, *bounds)
            return self._copiers[path]

    def allocate(self, size: int) -> Memory:
        """Allocate GPU memory, which is freed when the returned object is collected."""
        with self.current():
            address = int(call(driver().cuMemAlloc, size))
        memory = Memory(address, size, self.ordinal)
        weakref.finalize(memory, self._free, address).atexit = False
        return memory

    def _free(self, address: int) -> None:
        with self.current():
            driver().cuMemFree(address)

    def record_events_on_busy(self, streams: Iterable[int]) -> list[Any]:
        """Record an event on each of those streams that has work queued, and return the events."""
        cuda = driver()
        events = []
        with self.current():
            for stream in streams:
                if not is_ready(cuda.cuStreamQuery, stream):
                    event = call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
                    call(cuda.cuEventRecord, event, stream)
                    events.append(event)
        return events

    def destroy_events(self, events: Iterable[Any]) -> None:
        """Destroy events that `record_events_on_busy` returned."""
        with self.current():
            for event in events:
                driver().cuEventDestroy(event)

    def wait_for(self, event: int) -> None:
        """Block until the CUDA event with that handle has completed.

        The calling thread spins, unless the event was created with the flag for blocking waits.
        """
        with self.current():
            is_ready(driver().cuEventSynchronize, event)

    def pci_address(self) -> str:
        """Return the GPU's PCI address as sysfs spells it."""
        name = call(driver().cuDeviceGetPCIBusId, 32, self._handle)
        return str(name.partition(b"\0")[0].decode().lower())


_devices: dict[int, Device] = {}
_devices_lock = threading.Lock()


def device(ordinal: int) -> Device:
    """Return the GPU with that ordinal. The first call makes a context on it, if it has none."""
    if ordinal not in _devices:
        with _devices_lock:
            if ordinal not in _devices:
                _devices[ordinal] = Device(ordinal)
    return _devices[ordinal]
