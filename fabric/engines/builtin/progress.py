"""Following a GPU's progress through a step, without holding up the thread that queues it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def use_device(device: torch.device) -> None:
    """Call on any thread before it touches the device. A new thread would use GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class DeviceProgress:
    """Marks places in the model thread's stream of work. On a CPU, all work has run already."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._watcher = ThreadPoolExecutor(1, "kvfabric-progress", use_device, (device,))
        self.last_step: Any = None
        """An event at the end of the latest step that has returned. Any thread may read it."""

    def when_reached(self, report: Callable[[], None]) -> None:
        """Calls `report` once the work that is queued now has run. Reports keep their order."""
        if self._device.type != "cuda":
            return report()
        self._watcher.submit(_report_after, self._mark(sleeps=True), report)

    def end_step(self) -> None:
        """Blocks until all queued work has run and has been reported."""
        if self._device.type == "cuda":
            self.last_step = self._mark(sleeps=False)
            self.last_step.synchronize()
            self._watcher.submit(lambda: None).result()

    def _mark(self, *, sleeps: bool) -> Any:
        event = torch.cuda.Event(blocking=sleeps)
        event.record(torch.cuda.current_stream(self._device))
        return event


def _report_after(event: Any, report: Callable[[], None]) -> None:
    event.synchronize()
    report()
