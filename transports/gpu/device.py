"""One GPU: its context, the copy kernel compiled for it, and its copiers."""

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
from kvfabric.transports.gpu.driver import call, driver, gpu_name, gpu_package, is_ready
from kvfabric.transports.memory import Memory


class Path(enum.Enum):
    """Where a copy's other end lies. Each path has a copier, and so a stream, of its own."""

    SAME_GPU = enum.auto()
    PEER_GPU = enum.auto()
    FROM_HOST = enum.auto()
    TO_HOST = enum.auto()


class Bounds(NamedTuple):
    """The most blocks and bytes in one launch. A slice takes under a millisecond on an H100."""

    blocks: int
    slice_bytes: int


def bounds_for(path: Path, multiprocessors: int) -> Bounds:
    """A block that waits on a slow link keeps its multiprocessor from the engine, so each path
    gets only as many as fill its link. On an H100, four fill PCIe."""
    if path is Path.SAME_GPU:
        return Bounds(2 * multiprocessors, GIB)
    if path is Path.PEER_GPU:
        return Bounds(multiprocessors // 2 or 1, 256 * MIB)
    return Bounds(8, 32 * MIB)


def compile_kernel(architecture: str) -> bytes:
    """Compiles copy.cu to machine code for an architecture such as `sm_90`."""
    nvrtc = gpu_package("cuda.bindings.nvrtc")
    files = resources.files(__package__)
    source, header = (files.joinpath(name).read_bytes() for name in ("copy.cu", "copy_plan.h"))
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
    """A GPU that holds memory of ours. Any thread may use it, and it lasts as long as the process.

    It works in the primary context, which torch and CuPy use too, and touches no other GPU.
    """

    def __init__(self, ordinal: int) -> None:
        cuda = driver()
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
        self._copiers: dict[Path, _core.Copier] = {}
        self._lock = threading.Lock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver().cuDeviceGetAttribute, attribute, self._handle))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes it this thread's GPU for a while. A thread that had none has none afterwards."""
        call(driver().cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver().cuCtxPopCurrent()

    def copier(self, path: Path) -> "_core.Copier":
        """Returns the one copier for that path, so that its bound holds for all peers together."""
        with self._lock:
            if path not in self._copiers:
                bounds = bounds_for(path, self._attribute("MULTIPROCESSOR_COUNT"))
                handles = int(self._context), int(self._kernel)
                with self.current():
                    self._copiers[path] = _core.copier_start(*handles, *bounds)
            return self._copiers[path]

    def allocate(self, size: int) -> Memory:
        """Allocates memory that is freed when the returned object is."""
        with self.current():
            address = int(call(driver().cuMemAlloc, size))
        memory = Memory(address, size, self.ordinal)
        weakref.finalize(memory, self._free, address).atexit = False
        return memory

    def _free(self, address: int) -> None:
        with self.current():
            driver().cuMemFree(address)

    def record_events_on_busy(self, streams: Iterable[int]) -> list[Any]:
        """Records an event on each of those streams that has work queued."""
        cuda, events = driver(), []
        with self.current():
            for stream in streams:
                if not is_ready(cuda.cuStreamQuery, stream):
                    event = call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
                    call(cuda.cuEventRecord, event, stream)
                    events.append(event)
        return events

    def destroy_events(self, events: Iterable[Any]) -> None:
        with self.current():
            for event in events:
                driver().cuEventDestroy(event)

    def wait_for(self, event: int) -> None:
        """Blocks until the event with that handle has completed. It spins unless it is blocking."""
        with self.current():
            is_ready(driver().cuEventSynchronize, event)

    def pci_address(self) -> str:
        name = call(driver().cuDeviceGetPCIBusId, 32, self._handle)
        return str(name.partition(b"\0")[0].decode().lower())


_devices: dict[int, Device] = {}
_devices_lock = threading.Lock()


def device(ordinal: int) -> Device:
    """Returns the GPU with that ordinal. The first call makes a context on it, if it has none."""
    if ordinal not in _devices:
        with _devices_lock:
            if ordinal not in _devices:
                _devices[ordinal] = Device(ordinal)
    return _devices[ordinal]
