"""This module finds what a read must wait for: an event, or its caller's current streams."""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvfabric.base.errors import UsageError
from kvfabric.transports.gpu.device import device
from kvfabric.transports.gpu.driver import has_completed

_DEFAULT_STREAM = 0


@dataclass(frozen=True)
class Fence:
    """A fence marks work that may not have completed yet. The fences of one event are equal."""

    key: int
    is_passed: Callable[[], bool] = field(compare=False)
    keep: object = field(default=None, compare=False)


_PASSED = Fence(0, lambda: True)


def fence_now(after: Any, gpu: int | None) -> Fence:
    """Mark what a read that started here would wait for, so that another thread can start it."""
    if after is None and gpu is None:
        return _PASSED
    return fence_for(after, gpu) or _PASSED


def fence_for(after: Any, gpu: int | None) -> Fence | None:
    """Return the fence for a read that has an event or goes to a GPU, or None if it may start."""
    if isinstance(after, Fence):
        return None if after.is_passed() else after
    if after is None and gpu is not None:
        return _fence_for_streams(gpu)
    is_passed = _query_of(after, gpu)
    return None if is_passed() else Fence(id(after), is_passed, after)


def _query_of(event: Any, gpu: int | None) -> Callable[[], bool]:
    # CUDA events are asked through the driver. Their own methods go through CUDA's runtime, which
    # on a new thread would make a context on GPU 0.
    if hasattr(event, "cuda_event"):  # torch's, whose handle is 0 until it is first recorded
        return partial(has_completed, event.cuda_event) if event.cuda_event else lambda: True
    is_stream = hasattr(event, "wait_event")
    if hasattr(event, "ptr") and hasattr(event, "record") and not is_stream:  # CuPy's
        return partial(has_completed, event.ptr)
    if isinstance(event, threading.Event):
        return event.is_set
    if callable(getattr(event, "query", None)):
        return event.query if gpu is None else partial(_query_on, gpu, event)
    raise UsageError(
        f"`after` takes a torch or CuPy event, a threading.Event, or an object with query(), "
        f"not a {type(event).__name__}"
    )


def _query_on(gpu: int, event: Any) -> bool:
    with device(gpu).current():
        return bool(event.query())


def _fence_for_streams(gpu: int) -> Fence | None:
    ours = device(gpu)
    events = ours.record_events_on_busy(_current_streams(gpu))
    if not events:
        return None
    fence = Fence(int(events[0]), lambda: all(map(has_completed, events)))
    weakref.finalize(fence, ours.destroy_events, events).atexit = False
    return fence


def _current_streams(gpu: int) -> set[int]:
    """Return this thread's streams in the libraries that the process has imported."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    streams = {cupy.cuda.get_current_stream(gpu).ptr if cupy else _DEFAULT_STREAM}
    if torch and torch.cuda.is_initialized():
        streams.add(torch.cuda.current_stream(gpu).cuda_stream)
    return streams
