"""How much a transfer slows an engine on the same GPU, for which matrix products stand."""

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
    """Steps of float16 products, on a stream of their own and timed by the GPU."""

    def __init__(self) -> None:
        self._cupy = cupy = gpu_package("cupy")
        self._stream = cupy.cuda.Stream(non_blocking=True)
        with self._stream:
            self._factor = cupy.full((SIDE, SIDE), 1 / SIDE, np.float16)
        self._time_steps()  # loads the kernels

    def slowdown_beside(self, move: Callable[[], None]) -> float:
        """Returns by what share a step is slower while `move` runs over and over."""
        alone, beside = [], []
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
        cuda, steps = self._cupy.cuda, []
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
