"""`router --processes`, and the commands that work through any of them."""

import contextlib
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from kvfabric.base.version import version
from tests.e2e.processes import Client, Command, is_gone
from tests.models import random_prompt, reference_tokens
from tests.support import eventually, free_port, kvfabric

PROMPT = random_prompt(100, 0)


@pytest.fixture(scope="module")
def running(tiny_model, tmp_path_factory):
    port, control = free_port(), free_port()
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(Command(*arguments, "--model", tiny_model))

        cluster = Client(port, tiny_model)
        cluster.http = httpx.Client(  # Each request may then reach another process.
            base_url=cluster.url, headers={"connection": "close"}, timeout=60, trust_env=False
        )
        cluster.recording = tmp_path_factory.mktemp("recording") / "trace.jsonl"
        flags = ["--port", port, "--control-port", control, "--record-trace", cluster.recording]
        cluster.router = start("router", "--processes=2", *flags)
        cluster.commands = {
            name: start("worker", "--role=both", "--id", name, f"--router=127.0.0.1:{control}")
            for name in ("first", "second")
        }
        for line in ("router-0 INFO first", "router-1 INFO first", "router-1 INFO second"):
            eventually(lambda line=line: f"{line} joined" in cluster.router.output(), 120)
        cluster.wait_for("first", "second")
        yield cluster


def processes_of(cluster):
    return psutil.Process(cluster.router.process.pid).children()


@contextlib.contextmanager
def paused(process):
    """New connections go to the other process meanwhile."""
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_what_one_process_has_served_is_seen_through_the_other(running):
    one, other = processes_of(running)
    with paused(other):
        body = {"prompt": PROMPT, "max_tokens": 1}
        request_id = running.http.post("/v1/completions", json=body).headers["x-request-id"]
    with paused(one):
        running.wait_for_reports()
        tokens, _, cached = running.complete(PROMPT)
    assert (tokens, cached) == (reference_tokens(running.model, PROMPT, 8), 96)

    for _ in range(6):
        explained = running.http.post("/cache/explain", json={"request_id": request_id})
        assert explained.status_code == 200
        assert len(running.http.get("/decisions").json()["decisions"]) == 2
        assert len(running.http.get("/overview").json()["requests"]) == 2
        metrics = running.http.get("/metrics").text
        assert sorted(re.findall(r'responses_total\{process="(\d)",status="200"\} 1', metrics)) == [
            "0",
            "1",
        ]


def test_the_processes_record_one_trace_with_one_key(running):
    prompt = random_prompt(211, 77)

    def recorded():
        lines = map(json.loads, running.recording.read_text().split("\n")[:-1])
        return [line["hash_ids"] for line in lines if line["input_length"] == len(prompt)]

    for count, process in enumerate(processes_of(running), 1):
        with paused(process):
            running.complete(prompt, 1)
        eventually(lambda count=count: len(recorded()) == count, 30)
    first, second = recorded()
    assert first == second != []


def test_a_clear_through_one_process_explains_a_miss_at_either(running):
    prompt = random_prompt(100, 1)
    for _ in range(4):
        running.complete(prompt, 1)
        running.wait_until_idle()
        running.cache.clear(tokens=prompt)
        explained = running.cache.explain(tokens=prompt)
        assert (explained["cause"], explained["last_request"]["tokens"]) == ("cleared", 100)


def test_a_process_that_dies_is_started_again_and_no_client_is_refused(running):
    processes_of(running)[0].kill()
    while running.router.output().count("second joined") < 3:
        assert running.complete("hello", 1)[0]
    eventually(lambda: running.router.output().count("first joined") == 3)


def test_drain_returns_once_the_worker_has_left(running):
    drained = kvfabric("drain", "second", "--url", running.url)
    assert drained.stdout == "second has left.\n"
    assert running.commands["second"].process.wait(30) == 0
    again = kvfabric("drain", "second", "--url", running.url)
    assert (again.returncode, "first" in again.stderr) == (2, True)


def test_sigterm_lets_a_running_answer_end(running):
    family = processes_of(running)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(running.complete, "go", 1000, ignore_eos=True)
        eventually(lambda: running.workers()["first"]["requests"])
        running.router.process.send_signal(signal.SIGTERM)
        assert len(answer.result()[0]) == 1000
    assert running.router.process.wait(30) == 0
    assert all(map(is_gone, family))


def test_the_version_is_that_of_the_package():
    assert kvfabric("--version").stdout == f"kvfabric {version()}\n"
