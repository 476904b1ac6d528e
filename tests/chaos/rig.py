"""Routers, and workers on hosts of their own. They are the real commands, but forked from a process
that has done the imports, so that one starts in a moment."""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from kvfabric import KVFabricError
from kvfabric.base.net import join_address
from kvfabric.cache.service import meeting
from kvfabric.cli.main import main
from kvfabric.engines.builtin import service
from kvfabric.router.admin.client import RouterClient
from tests.cache.entries import SECRET
from tests.chaos.checkable import CheckableRunner
from tests.chaos.network import GATEWAY, enter
from tests.e2e.processes import Client
from tests.support import free_port

CACHE = "rig"
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        __name__,
        "kvfabric.router.server",
        "kvfabric.cache.service.server",
        "transformers.models.auto.tokenization_auto",
    ]
)


def _run(arguments, namespace, log, env, is_checkable):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    if namespace:
        enter(namespace)
    os.environ |= {"KVFABRIC_SECRET": SECRET, "KVFABRIC_TRANSPORT": "tcp", **env}
    service.Runner = CheckableRunner if is_checkable else service.Runner
    sys.modules["torch"].set_num_threads(1)
    signal.signal(signal.SIGUSR1, lambda *_: (gc.collect(), ctypes.CDLL(None).malloc_trim(0)))
    sys.argv = ["kvfabric", *map(str, arguments)]
    main()


class Node:
    def __init__(self, name, host, *start_with):
        self.name, self.host, self._start_with = name, host, start_with
        self.start()

    def start(self):
        self.process = _forks.Process(target=_run, args=self._start_with, daemon=True)
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def footprint(self):
        """Its private MiB and descriptors, once its allocators have given back what is free."""
        (process := psutil.Process(self.process.pid)).send_signal(signal.SIGUSR1)
        time.sleep(1.5)
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 2**20, process.num_fds()

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)


class Rig(Client):
    """As a client, it talks to the first router."""

    def __init__(self, network, model, *router_flags, gateway=GATEWAY, checkable=True, **env):
        super().__init__(port := free_port(), model)
        self._network, self._env, self._checkable = network, env, checkable
        self._folder, self.nodes = tempfile.TemporaryDirectory(), {}
        self._log = Path(self._folder.name, "log")
        self._router_flags, self.routers, self.caches = router_flags, [], []
        self.router = self.add_router(gateway, port=port)

    def add_router(self, address=GATEWAY, control_port=None, port=None):
        """The workers that are added later join it. Its `client` talks to it."""
        port, control_port = port or free_port(), control_port or free_port()
        ports = [f"--port={port}", f"--control-host={address}", f"--control-port={control_port}"]
        name = f"router-{len(self.routers)}"
        router = self._node(name, None, "router", *ports, *self._router_flags)
        router.control = join_address(address, control_port)
        router.client = Client(port, self.model)
        self.routers.append(router)
        return router

    def _node(self, name, host, *arguments):
        arguments = [*arguments, "--model", self.model]
        return Node(
            name, host, arguments, host and host.name, self._log, self._env, self._checkable
        )

    def add(self, name, *flags, host=None):
        """Its role is the first word of its name."""
        flags = [
            f"--id={name}",
            f"--role={name.split('-')[0]}",
            "--router=" + ",".join(router.control for router in self.routers),
            *flags,
        ]
        self.nodes[name] = self._node(name, host or self._network.host(), "worker", *flags)
        return self.nodes[name]

    def add_cache(self, host, *flags):
        """It is for the workers on that host that name `CACHE`."""
        arguments = ["cache", "serve", f"--host={host.address}", f"--cache-service={CACHE}", *flags]
        cache = Node(
            f"cache of {host.name}", host, arguments, host.name, self._log, self._env, False
        )
        self.caches.append(cache)
        return cache

    def look_at(self, cache):
        """Returns None unless it answers."""

        def look():
            with open(f"/run/netns/{cache.host.name}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            with contextlib.suppress(KVFabricError, OSError):
                return meeting.look_at(CACHE)

        os.environ["KVFABRIC_SECRET"] = SECRET
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(look).result()

    def start(self, *names, flags=()):
        for name in names:
            self.add(name, *flags)
        for router in self.routers:
            router.client.wait_for(*self.nodes)
        return self

    def trouble_of(self, name, router):
        """Being listed is not enough: the router may be about to notice a fault that is over."""
        try:
            RouterClient(router.client.url).ask("/cache/lookup", {"worker": name, "tokens": [0]}, 1)
        except KVFabricError as error:
            return f"{name} at {router.name}: {error}"

    def answers(self, name):
        return not self.trouble_of(name, self.router)

    def wait_until_whole(self):
        """Until every worker answers through every router."""
        deadline, pairs = time.monotonic() + 60, list(itertools.product(self.nodes, self.routers))
        while troubles := list(filter(None, itertools.starmap(self.trouble_of, pairs))):
            assert time.monotonic() < deadline, troubles
            time.sleep(0.03)

    def output(self):
        return self._log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        nodes = (*self.nodes.values(), *self.routers, *self.caches)
        if failure:  # What says most comes last, since a long log is cut from its beginning.
            warnings = [line for line in self.output().splitlines() if " INFO " not in line]
            print(self.output()[-5_000:], "The last warnings:", *warnings[-20:], sep="\n")
            print("Exit codes:", {node.name: node.process.exitcode for node in nodes})
        for node in nodes:
            node.kill()
        self._folder.cleanup()
