"""One process of an engine stops, as it does in a hung driver or under a debugger."""

import contextlib
import itertools
import time

import psutil
import pytest

from tests.engines.vllm.servers import greedy
from tests.engines.vllm.shapes.fleet import Fleet
from tests.models import random_prompt
from tests.support import eventually

pytestmark = pytest.mark.timeout(1200)

_seeds = itertools.count()


@pytest.fixture(scope="module")
def fleet(model):
    with Fleet(model) as fleet:
        for name, role in (("p", "kv_producer"), ("d", "kv_consumer")):
            fleet.add(name, role, "--distributed-executor-backend=mp")
        fleet.wait_for("p", "d")
        yield fleet


@contextlib.contextmanager
def frozen(server, title):
    process = psutil.Process(server.process.pid)
    if title != "APIServer":
        (process,) = [p for p in process.children(recursive=True) if f"::{title}" in p.cmdline()[0]]
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@pytest.mark.parametrize("title", ["APIServer", "EngineCore", "Worker"])
@pytest.mark.parametrize("name", ["p", "d"])
def test_the_client_has_its_answer_and_the_worker_returns(fleet, plain, name, title):
    prompt = random_prompt(400, next(_seeds))
    with frozen(fleet.servers[name], title):
        started = time.monotonic()
        tokens, receipt, _ = fleet.complete(prompt)
        print(f"the answer took {time.monotonic() - started:.1f} s")
        eventually(lambda: name not in fleet.workers(), 30)
        assert fleet.http.get("/health").status_code == (503 if name == "d" else 200)
    assert tokens == greedy(plain, prompt)
    assert receipt["decode"] != name and receipt["fallbacks"]
    fleet.wait_for("p", "d", timeout=30)
    fleet.wait_until_idle()
    fleet.check_handoff(plain, random_prompt(400, next(_seeds)))


@pytest.mark.parametrize("title", ["APIServer", "Worker"])
def test_an_idle_engine_is_found_out_too(fleet, title):
    with frozen(fleet.servers["p"], title):
        fleet.wait_for("d", timeout=30)
    fleet.wait_for("p", "d", timeout=30)
