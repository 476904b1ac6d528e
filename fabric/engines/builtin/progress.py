"""Following a GPU's progress through the model's steps."""

from typing import Any

import torch


def use_device(device: torch.device) -> None:
    """Call this on any thread before it touches the device. A new thread would use GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class DeviceProgress:
    """Marks the end of each step on the model's stream. It belongs to the model's thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.last_step: Any = None
        """This event ended the latest step. It is None on a CPU. Any thread may read it."""

    def end_step(self) -> None:
        """Block until all the work that has been queued has run."""
        if self._device.type == "cuda":
            event = torch.cuda.Event()
            event.record(torch.cuda.current_stream(self._device))
            event.synchronize()
            self.last_step = event
