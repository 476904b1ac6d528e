import os
import time
from collections import defaultdict
from statistics import median

from tests.e2e.processes import Up
from tests.models import SMOLLM

ALL_CORES = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}


def timed(function, *arguments, **more):
    started = time.perf_counter()
    result = function(*arguments, **more)
    return time.perf_counter() - started, result


def interleaved(contenders, runs):
    """Each one's median. They are functions of the run's number, and take turns at going first."""
    samples = defaultdict(list)
    for run in range(runs):
        for name in list(contenders)[:: -1 if run % 2 else 1]:
            samples[name].append(contenders[name](run))
    return {name: median(each) for name, each in samples.items()}


def real_cluster(*flags, env=None):
    cluster = Up(SMOLLM, "--max-model-len=4096", *flags, env=env)
    cluster.is_quiet = True
    return cluster
