"""What the experiments share."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

from tests.e2e.processes import Up
from tests.models import SMOLLM

ALL_CORES = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}


def timed(function: Callable[..., Any], *arguments: Any, **more: Any) -> tuple[float, Any]:
    """Call the function, and return the seconds that it took and its result."""
    started = time.perf_counter()
    result = function(*arguments, **more)
    return time.perf_counter() - started, result


def interleaved(contenders: dict[Any, Callable[[int], float]], runs: int) -> dict[Any, float]:
    """Run each contender `runs` times, and return the median of each one's results.

    A contender is a function of the run's number. The order of the contenders alternates.
    """
    samples = defaultdict(list)
    for run in range(runs):
        order = reversed(contenders) if run % 2 else contenders
        for name in order:
            samples[name].append(contenders[name](run))
    return {name: median(each) for name, each in samples.items()}


def real_cluster(*flags: str, env: dict[str, str] | None = None) -> Up:
    """Return a `kvfabric up` of SmolLM2-135M, for use in a `with` block."""
    cluster = Up(SMOLLM, "--max-model-len=4096", *flags, env=env)
    cluster.is_quiet = True
    return cluster
