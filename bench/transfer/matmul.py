"""Measures how much a transfer slows an engine that shares its GPU."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from kvfabric.transports.gpu.driver import gpu_package

SIDE = 8192
PRODUCTS_A_STEP = 4
STEPS = 5
ROUNDS = 3


class Matmul:
    """A `Matmul` stands in for an engine, by running steps of float16 matrix products.

    The steps run on a stream of their own, and the GPU times them. It belongs to one thread.
    """

    def __init__(self) -> None:
        cupy = gpu_package("cupy")
        self._cupy = cupy
        self._stream = cupy.cuda.Stream(non_blocking=True)
        with self._stream:
            self._factor = cupy.full((SIDE, SIDE), 1 / SIDE, np.float16)
        self._time_steps()  # The first steps load the kernels.

    def slowdown_beside(self, move: Callable[[], None]) -> float:
        """Return by what share a step is slower while `move` runs over and over."""
        alone = []
        beside = []
        for _ in range(ROUNDS):
            alone += self._time_steps()
            stop = threading.Event()
            with ThreadPoolExecutor(1) as thread:
                moving = thread.submit(_repeat, move, stop)
                try:
                    beside += self._time_steps()
                finally:
                    stop.set()
                moving.result()
        return float(median(beside) / median(alone) - 1)

    def _time_steps(self) -> list[float]:
        cuda = self._cupy.cuda
        steps = []
        with self._stream:
            for _ in range(STEPS):
                started = self._stream.record(cuda.Event())
                for _ in range(PRODUCTS_A_STEP):
                    self._cupy.matmul(self._factor, self._factor)
                ended = self._stream.record(cuda.Event(block=True))
                ended.synchronize()
                steps.append(cuda.get_elapsed_time(started, ended))
        return steps


def _repeat(move: Callable[[], None], stop: threading.Event) -> None:
    while not stop.is_set():
        move()
