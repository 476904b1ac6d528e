"""Which caches `up` starts on Ray, with a stand-in for Ray. tests/chaos has a real one."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from kvfabric.cache.options import CacheOptions
from kvfabric.launch import commands, ray
from kvfabric.launch.commands import Workers
from kvfabric.launch.launcher import Deployment
from kvfabric.launch.node_caches import IDLE_S, SETTLE_S, Node
from kvfabric.router.options import RouterOptions
from kvfabric.worker.options import WorkerOptions
from tests.support import eventually

FIRST, SECOND = Node("a" * 56, "192.0.2.1"), Node("b" * 56, "192.0.2.2")


class Cluster(ray.RayLauncher):
    """Its actors run nothing, and a test places them."""

    def __init__(self, arguments, cache):
        options = WorkerOptions("m", cache=CacheOptions(**cache))
        workers = Workers(options, "vllm", arguments.split())
        super().__init__(Deployment(workers, RouterOptions()), print, {"prefill": {}, "decode": {}})
        self._address = "127.0.0.1:1"
        self.now, self.node, self.users_own = 0.0, None, set()
        self._start_caches()
        self._scale({"prefill": 1, "decode": 2})

    def _start(self, name, command, needs, node):
        assert name not in self._actors
        self._actors[name] = mock.Mock(command=command, node=node)

    def _ask_actors(self):
        pass

    def place(self, placed, after=0.0):
        """Returns the arguments that size each node's cache."""
        self.now += after
        for name, self.node in placed.items():
            cache = self._actors[name].command().environment.get("KVFABRIC_CACHE_SERVICE")
            self._standings[name] = ray.Standing(self.node, cache, None, False)
        self._follow_workers()
        return {node: command.arguments[-1] for node, command in self.caches().items()}

    def caches(self):
        return {each.node: each.command() for each in self._actors.values() if each.node}


@pytest.fixture
def launch(monkeypatch):
    def launch(arguments="", **cache):
        cluster = Cluster(arguments, cache)
        monkeypatch.setattr(ray, "time", SimpleNamespace(monotonic=lambda: cluster.now))
        monkeypatch.setattr(ray, "_this_node", lambda: cluster.node)
        monkeypatch.setattr(ray, "host_has_service", lambda *_: cluster.node in cluster.users_own)
        return cluster

    monkeypatch.setitem(sys.modules, "ray", mock.Mock())
    monkeypatch.setattr(ray, "find_spec", lambda _: True)
    monkeypatch.setattr(commands, "_vllm_program", lambda: ["vllm"])
    with mock.patch.dict("os.environ"):
        yield launch


EVERYONE = {"prefill-0": FIRST, "decode-0": SECOND, "decode-1": SECOND}


def test_each_nodes_cache_has_room_for_its_workers_and_the_name_that_they_wait_for(launch):
    cluster = launch("-dp 2")
    assert cluster.place({"decode-0": SECOND}) == {}
    assert cluster.place(EVERYONE) == {FIRST: "--workers=2", SECOND: "--workers=4"}
    names = {n: each.environment["KVFABRIC_CACHE_SERVICE"] for n, each in cluster.caches().items()}
    assert names == {each.node: each.cache for each in cluster._standings.values()}
    assert names[FIRST] != names[SECOND]


def test_a_worker_that_waits_for_a_node_holds_up_no_cache_and_gets_one_later(launch):
    cluster = launch()
    cluster.place({"decode-0": SECOND})
    assert cluster.place({}, after=SETTLE_S) == {SECOND: "--workers=1"}
    assert cluster.place(EVERYONE) == {FIRST: "--workers=1", SECOND: "--workers=1"}


def test_a_cache_outlasts_its_last_worker_for_a_while(launch):
    cluster = launch()
    cluster.place(EVERYONE)
    cluster._scale({"prefill": 0})
    assert set(cluster.place({}, after=IDLE_S - 1)) == {FIRST, SECOND}
    assert set(cluster.place({}, after=1)) == {SECOND}
    cluster._scale({"prefill": 1})
    assert set(cluster.place({"prefill-1": FIRST})) == {FIRST, SECOND}


def test_a_node_that_has_the_users_own_cache_gets_no_other(launch):
    cluster = launch()
    cluster.users_own = {FIRST}
    assert set(cluster.place(EVERYONE)) == {SECOND}
    assert cluster._standings["prefill-0"].cache is None


@pytest.mark.parametrize(
    ("arguments", "cache"),
    [
        ("", {"cache_service": "off"}),
        ("", {"cache_service": "mine"}),
        ("", {"host_cache": 0}),
        ("-dp 2 -dpb ray", {}),
    ],
)
def test_no_cache_starts_for_workers_that_would_not_use_it(launch, arguments, cache):
    cluster = launch(arguments, **cache)
    assert cluster.place(EVERYONE) == {}
    assert {each.cache for each in cluster._standings.values()} == {cache.get("cache_service")}


@pytest.mark.parametrize(
    ("status", "may_leave", "starts"), [(3, True, 2), (0, False, 2), (0, True, 1)]
)
def test_a_process_is_restarted_on_its_node_once_before_ray_takes_over(
    monkeypatch, status, may_leave, starts
):
    command = mock.Mock(return_value=commands.Command(["sh", "-c", f"exit {status}"], {}))
    monkeypatch.setattr(ray, "_this_node", lambda: FIRST)
    monkeypatch.setattr(ray, "RESTART_PAUSE_S", 0)
    monkeypatch.setattr(ray, "os", actors_os := mock.Mock(environ={}))
    actor = ray.ProcessActor("it", command, {}, 1, may_leave)
    eventually(lambda: actors_os._exit.called or actor.standing().has_left)
    assert (command.call_count, actors_os._exit.called) == (starts, starts == 2)
