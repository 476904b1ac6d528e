"""`EngineHealth`, with real sockets and processes, and short ticks."""

import asyncio
import contextlib
import subprocess
import sys

import psutil
import pytest

from kvfabric.base.event_loop import EventLoop
from kvfabric.engines.vllm.server import health
from kvfabric.engines.vllm.server.health import EngineHealth, RankPulse
from tests.support import free_port, until

TICK_S = 0.05
STALL_TIMEOUT_S = 1


@contextlib.contextmanager
def python(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


class Engine:
    is_busy = False


@pytest.fixture
async def engine(monkeypatch, tmp_path):
    monkeypatch.setattr(health, "TICK_S", TICK_S)
    engine, port = Engine(), free_port()
    engine.loop = EventLoop()
    engine.pulse = RankPulse(engine.loop, "127.0.0.1")
    engine.health = EngineHealth([engine.pulse.address], lambda: engine.is_busy, STALL_TIMEOUT_S)
    server = ["-m", "http.server", "-b", "127.0.0.1", "-d", tmp_path, str(port)]
    with python(*server) as engine.server, python("-c", "__import__('signal').pause()") as other:
        engine.other = other
        await until(engine.server.net_connections)
        task = asyncio.create_task(engine.health.run(f"http://127.0.0.1:{port}", [other]))
        yield engine
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    engine.loop.run(engine.loop.cancel_tasks())
    engine.loop.stop()


async def stays_well(engine, each_tick=lambda: None):
    for _ in range(int(2 * STALL_TIMEOUT_S / TICK_S)):
        each_tick()
        await asyncio.sleep(TICK_S)
        assert engine.health.trouble is None


@pytest.mark.parametrize(("name", "cause"), [("server", "HTTP server"), ("other", "is stopped")])
async def test_a_frozen_process_is_trouble_until_it_thaws(engine, name, cause):
    getattr(engine, name).suspend()
    await until(lambda: engine.health.trouble)
    assert cause in engine.health.trouble
    getattr(engine, name).resume()
    await until(lambda: engine.health.trouble is None)


async def test_a_silent_rank_is_trouble_unless_it_is_asleep(engine):
    engine.loop.run(engine.loop.cancel_tasks())
    await until(lambda: engine.health.trouble == "its rank 0 does not answer")
    engine.health.pulses = []
    await until(lambda: engine.health.trouble is None)


async def test_a_server_that_has_stopped_listening_may_finish_its_streams(engine):
    engine.server.kill()
    await stays_well(engine)


async def test_a_long_prefill_is_no_stall_while_its_layers_go_on(engine):
    def run_a_layer():
        engine.pulse.progress += 1

    await stays_well(engine)
    engine.is_busy = True
    await stays_well(engine, run_a_layer)
    await until(lambda: engine.health.trouble)
    assert "has computed nothing for 1 s" in engine.health.trouble
    run_a_layer()
    await until(lambda: engine.health.trouble is None)
