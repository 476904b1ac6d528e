"""A GPU made of host memory, behind stand-ins for CuPy and the CUDA driver.

Our own code and our kernel's source run unchanged. Each call is first checked against the
installed package's real signature. Streams are threads that start late, so code that forgets to
wait reads stale bytes, and a device address has a bit set that makes it fault on the host.
"""

import ctypes
import hashlib
import inspect
import mmap
import os
import re
import struct
import subprocess
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
from cuda.bindings import driver

from kvfabric.transports.gpu import device as our_device
from kvfabric.transports.memory import _MAP_FIXED, _libc

ON_DEVICE = 1 << 55
VMM_CHUNK = 2 << 20
KINDS = driver.CUmemAllocationHandleType

calls = set()
_thread = threading.local()


@cache
def kernel_on_cpu(*flags):
    shim = Path(__file__).with_name("on_cpu.cpp")
    text = shim.read_text() + our_device.kernel_source() + "".join(flags)
    name = f"kvfabric-kernel-{os.getuid()}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.so"
    if not (library := Path(tempfile.gettempdir(), name)).exists():
        building = f"{library}.{os.getpid()}"
        options = ["-O2", "-shared", "-fPIC", "-w", f"-I{Path(our_device.__file__).parent}", *flags]
        subprocess.run(["g++", *options, shim, "-o", building], check=True)
        os.rename(building, library)
    launch = ctypes.CDLL(library).launch
    launch.argtypes = [ctypes.c_uint] * 2 + [ctypes.c_size_t] * 4
    return launch


def _on_host(address):
    assert int(address) & ON_DEVICE, "a kernel was given a host address"
    return int(address) ^ ON_DEVICE


def _map(address, size, file, access=mmap.PROT_READ | mmap.PROT_WRITE):
    flags = (mmap.MAP_SHARED if file >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) | (
        _MAP_FIXED if address else 0
    )
    return _libc.mmap(address, size, access, flags, file, 0)


def _unmap(address, size):
    assert _libc.munmap(ctypes.c_void_p(_on_host(address)), ctypes.c_size_t(size)) == 0


# ---- memory ----

_allocations = {}


def _free(base, starts, size):
    _unmap(base, size)
    for start in starts:
        os.close(_allocations.pop(start).file)


class Array:
    """As much of a CuPy array as the tests need. Like a tensor, it lies inside its allocation."""

    __cuda_array_interface__ = None
    flags = SimpleNamespace(c_contiguous=True)
    device = SimpleNamespace(id=0)

    def __init__(self, size, kind="legacy"):
        offset = 512
        total = -(-(offset + size) // VMM_CHUNK) * VMM_CHUNK
        chunk = total if kind == "legacy" else VMM_CHUNK
        base = _map(0, total, -1) | ON_DEVICE
        for start in (starts := range(base, base + total, chunk)):
            os.ftruncate(file := os.memfd_create("gpu"), chunk)
            _map(_on_host(start), chunk, file)
            _allocations[start] = SimpleNamespace(start=start, size=chunk, file=file, kind=kind)
        weakref.finalize(self, _free, base, starts, total).atexit = False
        self.ptr, self.nbytes = base + offset, size
        self.data = SimpleNamespace(ptr=self.ptr)

    def get(self):
        return np.asarray((ctypes.c_uint8 * self.nbytes).from_address(_on_host(self.ptr)))

    def __setitem__(self, where, value):
        self.get()[where] = value


def _allocation_at(address):
    return next(a for a in list(_allocations.values()) if 0 <= int(address) - a.start < a.size)


# ---- CuPy ----


def _signature(real):
    """Cython keeps some signatures only as the docstring's first line, with C types."""
    line = re.match(r"[\w.]+\((.*)\)", real.__doc__ or "")
    if not line:
        return inspect.signature(real)
    words = [re.sub(r"^(\w+ )+(?=\w)", "", each.strip()) for each in line[1].split(",")]
    return inspect.signature(eval(f"lambda {', '.join(words)}: 0"))


def _checked(real):
    def decorate(stand_in):
        def call(*arguments, **named):
            calls.add(real.__name__)
            own = arguments[1:] if stand_in.__name__ == "__init__" else arguments
            _signature(real).bind(*own, **named)
            return stand_in(*arguments, **named)

        return call

    return decorate


def _needs_context():
    assert getattr(_thread, "bound", False), "no CUDA context is current on this thread"


class Device:
    @_checked(cupy.cuda.Device)
    def __init__(self, ordinal):
        assert ordinal == 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class Stream:
    ptr = 0

    @_checked(cupy.cuda.Stream)
    def __init__(self, non_blocking):
        assert non_blocking, "a blocking stream would wait for the default one"
        self.queue = ThreadPoolExecutor(1)

    def __enter__(self):
        _thread.stream = self

    def __exit__(self, *_):
        del _thread.stream

    @_checked(cupy.cuda.Stream.wait_event)
    def wait_event(self, event):
        self.queue.submit(event.reached.result)


compute = Stream(non_blocking=True)
"""The default stream, for a test to queue an engine's work on."""


class Event:
    @_checked(cupy.cuda.Event)
    def __init__(self, disable_timing):
        self.ptr = self

    @_checked(cupy.cuda.Event.record)
    def record(self, stream):
        self.reached = stream.queue.submit(lambda: None)

    @_checked(cupy.cuda.Event.synchronize)
    def synchronize(self):
        self.reached.result()


class RawKernel:
    @_checked(cupy.RawKernel)
    def __init__(self, code, name):
        assert f"__global__ void {name}(" in code

    @_checked(cupy.RawKernel.compile)
    def compile(self):
        self._launch = kernel_on_cpu()

    def __call__(self, grid, block, arguments):
        _needs_context()
        target, source, table, count = arguments
        assert [type(each) for each in (target, source, count)] == [np.uint64, np.uint64, np.int64]
        addresses = _on_host(target), _on_host(source), table.ctypes.data

        def run(table=table):
            time.sleep(0.001)
            self._launch(*grid, *block, *addresses, int(count))

        calls.add("launch")
        _thread.stream.queue.submit(run)


pinned = set()


def _namespace(real, **stand_ins):
    return {name: _checked(getattr(real, name))(each) for name, each in stand_ins.items()}


def _pointer_attributes(address):
    assert address in pinned
    assert hasattr(cupy.cuda.runtime.PointerAttributes, "devicePointer")
    return SimpleNamespace(devicePointer=address | ON_DEVICE)


fake_cupy = SimpleNamespace(
    RawKernel=RawKernel,
    **_namespace(cupy, asarray=np.array),
    cuda=SimpleNamespace(
        Device=Device,
        Stream=Stream,
        Event=Event,
        compiler=cupy.cuda.compiler,
        **_namespace(cupy.cuda, Memory=Array, get_current_stream=lambda: compute),
        runtime=SimpleNamespace(
            **_namespace(
                cupy.cuda.runtime,
                setDevice=lambda ordinal: setattr(_thread, "bound", True),
                hostRegister=lambda address, size, flags: pinned.add(address),
                hostUnregister=pinned.remove,
                pointerGetAttributes=_pointer_attributes,
                eventRecord=lambda event, stream: event.record(compute),
                deviceGetPCIBusId=lambda ordinal: "0000:1B:00.0",
            )
        ),
    ),
)


# ---- the driver ----

mappings = {}
_handles = {}


def _token(handle, file):
    ctypes.memmove(handle.getPtr(), struct.pack("ii", os.getpid(), file), 8)
    return handle


def _open_token(pointer):
    pid, file = struct.unpack("ii", ctypes.string_at(pointer, 8))
    return os.open(f"/proc/{pid}/fd/{file}", os.O_RDONLY)


def _hold(file, kind=None):
    _handles[file] = kind
    return driver.CUmemGenericAllocationHandle(file)


class _Driver:
    def cuDeviceGet(ordinal):
        return driver.CUdevice(ordinal)

    def cuDeviceGetUuid(device):
        return driver.CUuuid()

    def cuMemGetAddressRange(address):
        allocation = _allocation_at(address)
        return driver.CUdeviceptr(allocation.start), allocation.size

    def cuPointerGetAttribute(attribute, address):
        assert attribute.name == "CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE"
        return _allocation_at(address).kind == "legacy"

    def cuIpcGetMemHandle(base):
        return _token(driver.CUipcMemHandle(), _allocations[int(base)].file)

    def cuIpcOpenMemHandle(handle, flags):
        assert ctypes.c_int.from_address(handle.getPtr()).value != os.getpid()
        size = os.fstat(file := _open_token(handle.getPtr())).st_size
        mappings[address := _map(0, size, file, mmap.PROT_READ) | ON_DEVICE] = size
        os.close(file)
        return driver.CUdeviceptr(address)

    def cuIpcCloseMemHandle(address):
        _unmap(address, mappings.pop(address))

    def cuMemRetainAllocationHandle(address):
        allocation = _allocation_at(address)
        return _hold(os.dup(allocation.file), allocation)

    def cuMemGetAllocationPropertiesFromHandle(handle):
        properties = driver.CUmemAllocationProp()
        properties.requestedHandleTypes = {
            "file": KINDS.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            "fabric": KINDS.CU_MEM_HANDLE_TYPE_FABRIC,
            "private": KINDS.CU_MEM_HANDLE_TYPE_NONE,
        }[_handles[int(handle)].kind]
        return properties

    def cuMemExportToShareableHandle(handle, kind, flags):
        if kind == KINDS.CU_MEM_HANDLE_TYPE_FABRIC:
            return _token(driver.CUmemFabricHandle(), _handles[int(handle)].file)
        return os.dup(int(handle))

    def cuMemImportFromShareableHandle(shared, kind):
        is_fabric = kind == KINDS.CU_MEM_HANDLE_TYPE_FABRIC
        return _hold(_open_token(shared) if is_fabric else os.dup(shared))

    def cuMemRelease(handle):
        del _handles[int(handle)]
        os.close(int(handle))

    def cuMemAddressReserve(size, alignment, address, flags):
        mappings[address := _map(0, size, -1, 0) | ON_DEVICE] = size
        return driver.CUdeviceptr(address)

    def cuMemMap(address, size, offset, handle, flags):
        assert size == os.fstat(int(handle)).st_size
        _map(_on_host(address), size, int(handle), 0)

    def cuMemSetAccess(address, size, descriptions, count):
        assert descriptions[0].flags == driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        _libc.mprotect(ctypes.c_void_p(_on_host(address)), ctypes.c_size_t(size), mmap.PROT_READ)

    def cuMemUnmap(address, size):
        _map(_on_host(address), size, -1, 0)

    def cuMemAddressFree(address, size):
        _unmap(address, mappings.pop(address))


class _FakeDriver:
    def __getattr__(self, name):
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            _needs_context()
            inspect.signature(real).bind(*arguments)
            if name not in calls and not our_device.has_gpu():
                _convert_arguments(real, arguments)
            calls.add(name)
            try:
                results = getattr(_Driver, name)(*arguments)
            except OSError:
                return driver.CUresult.CUDA_ERROR_INVALID_VALUE, None
            results = results if isinstance(results, tuple) else (results,)
            return driver.CUresult.CUDA_SUCCESS, *results

        call.__name__ = name
        return call


def _convert_arguments(real, arguments):
    """The real binding turns its arguments into C values, and only then misses the driver."""
    try:
        real(*arguments)
    except RuntimeError as error:
        assert "driver" in str(error) or "libcuda" in str(error)


def install():
    """From here on, this process's kvfabric uses the emulated GPU."""
    our_device.import_module = {
        "cupy": fake_cupy,
        "cuda.bindings.driver": _FakeDriver(),
    }.__getitem__
