"""This suite has pytest's own process pose as an H100, so it must be run by itself."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.engines.vllm.cuda.posing import call, pose_as

if "vllm.platforms" in sys.modules:
    pytest.exit("run tests/engines/vllm/cuda by itself: vLLM has already chosen its platform")
_B200 = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pose_as, ["B200"])
_B200.submit(call, "stop")  # It imports vLLM while we do.
pose_as("H100")


@pytest.fixture(scope="session")
def on_b200():
    """Return a function that starts one of `trials` in a process which poses as a B200."""
    with _B200:
        yield lambda *arguments: _B200.submit(call, *arguments)


@pytest.fixture(autouse=True)
def stop_engines(on_b200):
    yield
    theirs = on_b200("stop")
    call("stop")
    theirs.result()
