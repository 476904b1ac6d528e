"""Servers that share a GPU start one after the other. A small HTTP server stands in for vLLM."""

import contextlib
import sys

import pytest

from kvfabric.launch import commands, local, ray
from kvfabric.launch.children import stop
from kvfabric.launch.commands import Workers
from kvfabric.launch.launcher import Deployment
from kvfabric.launch.supervised import Child
from kvfabric.router.options import RouterOptions
from kvfabric.worker.options import WorkerOptions
from tests.support import eventually, free_port

# It is healthy once a file with its port's name exists, as vLLM is once it has all its memory.
SERVER = """
import http.server, os, sys
flags = dict(each[2:].split("=", 1) for each in sys.argv if each.startswith("--") and "=" in each)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if os.path.exists(f"{sys.argv[1]}/{flags['port']}") else 503)
        self.end_headers()
    def log_message(self, *_): pass
print("loads", flags["port"], flags.get("gpu-memory-utilization"))
http.server.HTTPServer((flags["host"], int(flags["port"])), Handler).serve_forever()
"""
WORKERS = Workers(WorkerOptions("m"), "vllm")


class Servers:
    def __init__(self, folder):
        self.folder, self.lines = folder, []

    def that(self, verb):
        return [words[0] for words in map(str.split, self.lines) if words[1] == verb]

    def finish_loading(self, name):
        port = [line.split()[2] for line in self.lines if line.startswith(f"{name} loads")][-1]
        (self.folder / port).touch()

    def wait_for(self, *, loads, waits):
        eventually(lambda: len(self.that("loads") + self.that("waits")) >= loads + waits, 30)
        assert (len(self.that("loads")), len(self.that("waits"))) == (loads, waits), self.lines


@pytest.fixture
def servers(monkeypatch, tmp_path):
    program = [sys.executable, "-c", SERVER, str(tmp_path)]
    monkeypatch.setattr(commands, "_vllm_program", lambda: program)
    return Servers(tmp_path)


@pytest.fixture
def up(monkeypatch, servers):
    def up(gpus):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
        return local.LocalLauncher(Deployment(WORKERS, RouterOptions()), servers.lines.append)

    idle = commands.Command([sys.executable, "-c", "import signal; signal.pause()"], {})
    monkeypatch.setattr(local, "router_command", lambda *_: idle)
    return up


def test_servers_with_gpus_of_their_own_start_together(up, servers):
    with up("0,1"):
        servers.wait_for(loads=2, waits=0)


def test_a_server_starts_once_the_other_on_its_gpu_is_healthy(up, servers):
    with up("0"):
        servers.wait_for(loads=1, waits=1)
        servers.finish_loading(*servers.that("loads"))
        servers.wait_for(loads=2, waits=1)
        assert sorted(servers.that("loads")) == ["decode-0", "prefill-0"]


def test_a_crash_passes_the_turn_on_and_the_restart_waits_for_it(up, servers):
    with up("0") as cluster:
        servers.wait_for(loads=1, waits=1)
        (first,), (second,) = servers.that("loads"), servers.that("waits")
        cluster._children[first].process.kill()
        servers.wait_for(loads=2, waits=1)
        eventually(lambda: cluster._maintain() or cluster._children[first].restarts)
        servers.wait_for(loads=2, waits=2)
        servers.finish_loading(second)
        servers.wait_for(loads=3, waits=2)


def test_rays_actors_with_parts_of_one_gpu_split_its_memory_and_take_turns(monkeypatch, servers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")  # Ray sets this in each actor.
    router = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        for name in ("a", "b"):
            command = ray._worker_command(WORKERS, name, "decode", router, 0.5, None)
            child = Child(name, lambda command=command: command, {}, servers.lines.append)
            stack.callback(stop, [child.process])
        servers.wait_for(loads=1, waits=1)
        servers.finish_loading(*servers.that("loads"))
        servers.wait_for(loads=2, waits=1)
    assert [line.split()[3] for line in servers.lines if " loads " in line] == ["0.425"] * 2
