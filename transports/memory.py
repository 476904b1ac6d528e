"""Reduces tensors, arrays and buffers to what transports need: addresses and sizes."""

import ctypes
import mmap
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import LaneUnavailable, UsageError
from kvfabric.transports import _core
from kvfabric.transports.gpu.driver import gpu_at

_ADDRESS_SPACE = 1 << 63
_MS_ASYNC = 1

Place = tuple[int, int]
"""A place is the address and the size of one buffer."""


@dataclass(frozen=True, eq=False)
class Memory:
    """A `Memory` describes bytes on the host, or on the GPU with the ordinal `gpu`.

    It is one contiguous range from `address`, or else a list of such `buffers`, whose offsets run
    through them end to end. A list has no address of its own. `owner` keeps the bytes alive.
    """

    address: int
    size: int
    gpu: int | None = None
    writable: bool = True
    owner: Any = field(default=None, repr=False)
    _list: tuple["Memory", ...] = field(default=(), repr=False, kw_only=True)

    @classmethod
    def at(cls, address: int, size: int) -> Self:
        """Describe the memory behind a bare pointer. CUDA's driver tells where it lies."""
        address, size = operator.index(address), operator.index(size)
        if not (address > 0 and 0 < size < _ADDRESS_SPACE - address):
            raise UsageError(f"cannot register {size} bytes at {address:#x}")
        gpu = gpu_at(address)
        if not (_is_mapped(address, size) if gpu is None else gpu_at(address + size - 1) == gpu):
            raise UsageError(
                f"the {size} bytes at {address:#x} are not all in host memory, nor on one CUDA GPU"
            )
        return cls(address, size, gpu)

    @property
    def buffers(self) -> tuple["Memory", ...]:
        """The contiguous ranges that make up the memory."""
        return self._list or (self,)

    def view(self) -> NDArray[np.uint8]:
        """Return host memory as a NumPy array of bytes, which is valid while this object lives."""
        if self.gpu is not None:
            raise UsageError("GPU memory has no NumPy view")
        if self._list:
            raise UsageError("a list of buffers has no NumPy view. Each of its `buffers` has one")
        return np.asarray((ctypes.c_uint8 * self.size).from_address(self.address))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached native map, which cannot be pickled. A copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != "_map"}

    @property
    def places(self) -> list[Place]:
        """The address and the size of each buffer, which is how a peer is told of the region."""
        return [(buffer.address, buffer.size) for buffer in self.buffers]

    @cached_property
    def _map(self) -> "_core.MemoryMap":
        return memory_map(self.places)


def _is_mapped(address: int, size: int) -> bool:
    """With MS_ASYNC, msync does nothing but look for holes in the range."""
    within = address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address - within), ctypes.c_size_t(within + size)
    return not ctypes.CDLL(None).msync(start, length, _MS_ASYNC)


def memory_map(places: Iterable[Place]) -> "_core.MemoryMap":
    """Tell the C core where a region's buffers are. The places may have come from a peer."""
    try:
        return _core.memory_map(np.array(list(places), np.uint64))
    except (ValueError, OverflowError) as error:
        raise LaneUnavailable(f"the region's list of buffers is not valid: {error}") from None


def memory_of(data: Any) -> Memory:
    """Find the memory of a torch tensor, a CuPy or NumPy array, a buffer, or a list of those."""
    if not isinstance(data, list | tuple):
        return _memory_of_one(data)
    if not 1 <= len(data) <= _core.MAX_BUFFERS:
        raise UsageError(f"a region has 1 to {_core.MAX_BUFFERS} buffers, not {len(data)}")
    buffers = []
    for number, item in enumerate(data):
        try:
            buffers.append(_memory_of_one(item))
        except UsageError as error:
            raise UsageError(f"buffer {number}: {error}") from None
    return _join(buffers)


def _join(buffers: list[Memory]) -> Memory:
    first = buffers[0]
    for number, buffer in enumerate(buffers):
        if buffer._list:
            raise UsageError(f"buffer {number} is itself a list of buffers")
        if buffer.gpu != first.gpu:
            raise UsageError(
                f"a region lies on one device, but buffer 0 is on {_device_name(first)} "
                f"and buffer {number} on {_device_name(buffer)}"
            )
    if len(buffers) == 1:
        return first
    size = sum(buffer.size for buffer in buffers)
    writable = all(buffer.writable for buffer in buffers)
    return Memory(0, size, first.gpu, writable, _list=tuple(buffers))


def _device_name(memory: Memory) -> str:
    return "the host" if memory.gpu is None else f"GPU {memory.gpu}"


def _memory_of_one(data: Any) -> Memory:
    if isinstance(data, Memory):
        return data
    if hasattr(data, "data_ptr"):  # It is a torch tensor.
        if data.device.type not in ("cpu", "cuda"):
            raise UsageError(f"cannot register a tensor on {data.device}: use the CPU or CUDA")
        is_dense = _is_dense(data.shape, data.stride(), 1)
        gpu = data.device.index if data.is_cuda else None
        memory = Memory(data.data_ptr(), data.numel() * data.element_size(), gpu, owner=data)
    elif hasattr(data, "__cuda_array_interface__"):  # It is a CuPy array.
        is_dense = _is_dense(data.shape, data.strides, data.itemsize)
        memory = Memory(data.data.ptr, data.nbytes, data.device.id, owner=data)
    else:
        try:
            array = data if isinstance(data, np.ndarray) else np.asarray(memoryview(data))
        except TypeError:
            kind = type(data).__name__
            raise UsageError(f"cannot register a {kind}: give a tensor, array or buffer") from None
        if array.dtype.hasobject:
            raise UsageError("cannot register an array of Python objects")
        is_dense = _is_dense(array.shape, array.strides, array.itemsize)
        memory = Memory(array.ctypes.data, array.nbytes, None, array.flags.writeable, array)
    if not memory.size:
        raise UsageError("cannot register empty memory")
    if not is_dense:
        raise UsageError("cannot register a strided view: register the whole allocation behind it")
    return memory


def _is_dense(shape: Sequence[int], strides: Sequence[int], item_stride: int) -> bool:
    """Tell whether some order of the axes is contiguous, as in a permuted view of a tensor."""
    expected = item_stride
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
