"""The router's benchmark runs. Its figures are not judged here."""

import json

from kvfabric.bench.router import fleet
from tests.support import kvfabric


def test_it_measures_our_router_and_the_limit(tiny_model):
    small = "--parts=cpu", "--runs=1", "--sessions=4"
    done = kvfabric("bench", "router", "--model", tiny_model, *small, "--json")
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    assert [row["name"] for row in rows] == ["kvfabric", "limit"]
    assert all(row["cpu_ms_per_request"] > 0 and row["cpu_ms_per_agent_turn"] > 0 for row in rows)


def test_every_block_of_a_large_fleet_is_indexed(tiny_model, monkeypatch):
    monkeypatch.setattr(fleet, "IDLE_S", 0.1)
    assert fleet.measure_idle(tiny_model).indexed_blocks == 256 * 30_000


def test_an_unknown_peer_is_refused():
    done = kvfabric("bench", "router", "--peers", "nginx")
    assert (done.returncode, "vllm-router" in done.stderr) == (2, True)
