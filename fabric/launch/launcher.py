"""What the launchers share: naming the workers, waiting for them, and scaling the pools."""

import contextlib
import itertools
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from kvfabric.base.errors import KVFabricError
from kvfabric.base.net import LOOPBACK, local_url
from kvfabric.base.secret import LAUNCH_SECRET, admin_key, cluster_secret, run_secret
from kvfabric.launch.commands import Workers
from kvfabric.router.admin.client import RouterClient, Unreachable
from kvfabric.router.options import RouterOptions

log = logging.getLogger(__name__)

START_TIMEOUT_S = 3600.0
POLL_S = 0.5


@dataclass(frozen=True)
class Deployment:
    """A deployment says what to start. With no prefill workers, the decode workers do both jobs."""

    workers: Workers
    routing: RouterOptions
    prefill: int = 1
    decode: int = 1
    host: str = LOOPBACK
    port: int = 0

    @property
    def pool_sizes(self) -> dict[str, int]:
        """The number of servers in each pool. One with data parallelism is several workers."""
        return {"prefill": self.prefill, "decode": self.decode}


def new_cache_name() -> str:
    """Return a `--cache-service` that no other deployment has."""
    return f"up-{secrets.token_hex(6)}"


class Launcher(ABC):
    """Runs a deployment: entering starts the router and the pools, and leaving stops them.

    It belongs to the main thread. `on_line` gets the processes' output, and may be called from
    other threads.
    """

    url: str

    def __init__(self, deployment: Deployment, on_line: Callable[[str], None]) -> None:
        self.deployment = deployment
        self._on_line = on_line
        self._own_secret = {LAUNCH_SECRET: run_secret()}
        """Every process gets this, so that no other user of a machine can join them."""
        self._pools: dict[str, list[str]] = {"prefill": [], "decode": []}
        self._numbers = {pool: itertools.count() for pool in self._pools}
        self._parallelism = {pool: deployment.workers.parallelism(pool) for pool in self._pools}
        self._exit = contextlib.ExitStack()

    @abstractmethod
    def _start_router(self) -> int:
        """Start the router and return its HTTP port. Whatever must be undone goes on `_exit`."""

    @abstractmethod
    def _start_caches(self) -> None:
        """See to it that each host's workers share a cache, unless their settings say otherwise."""

    def _name_own_caches(self) -> Workers:
        """Have the workers wait for caches of this deployment's own, which no others attach to."""
        workers = self.deployment.workers.with_cache_named(new_cache_name())
        self.deployment = replace(self.deployment, workers=workers)
        return workers

    @abstractmethod
    def _start_worker(self, name: str, role: str) -> None:
        """Start a worker, without waiting for it to load or to join the router."""

    def _follow_workers(self) -> None:  # noqa: B027
        """Catch up with workers that something else places. This is called at every poll."""

    @abstractmethod
    def _drain(self, name: str) -> None:
        """Tell a worker to finish its requests and exit, without waiting for it."""

    @abstractmethod
    def _failure(self) -> KVFabricError | None:
        """Return why a process could not start, or None if none has failed."""

    @abstractmethod
    def _has_left(self, name: str) -> bool:
        """Tell whether a worker has exited without a fault, as after `kvfabric drain`."""

    @abstractmethod
    def _maintain(self) -> None:
        """Restart the processes that have crashed, and clear away those that have drained."""

    @property
    def names(self) -> list[str]:
        """The ids of the workers that should be running, prefill workers first."""
        ids = []
        for pool, servers in self._pools.items():
            for server in servers:
                ids += self._parallelism[pool].worker_ids(server)
        return ids

    @property
    def _planned_workers(self) -> int:
        """The number of workers that join the router when the deployment starts."""
        sizes = self.deployment.pool_sizes
        return sum(sizes[pool] * self._parallelism[pool].data_parallel_size for pool in sizes)

    def __enter__(self) -> Self:
        plan = self.deployment
        try:
            port = self._start_router()
            self.url = local_url(plan.host, port)
            self._router = RouterClient(self.url, admin_key(cluster_secret() or run_secret()))
            self._start_caches()
            self._scale(plan.pool_sizes)
        except BaseException:
            self._exit.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def _scale(self, wanted: dict[str, int]) -> None:
        for pool, count in wanted.items():
            names = self._pools[pool]
            while len(names) < count:
                name = f"{pool}-{next(self._numbers[pool])}"
                does_both = pool == "decode" and not self.deployment.prefill
                self._start_worker(name, "both" if does_both else pool)
                names.append(name)
            while len(names) > count:
                self._drain(names.pop())

    def wait_until_ready(self, on_progress: Callable[[list[str]], None]) -> None:
        """Block until every worker has joined, telling `on_progress` which are still loading."""
        deadline = time.monotonic() + START_TIMEOUT_S
        loading = self.names
        while loading:
            on_progress(loading)
            time.sleep(0.2)
            self._follow_workers()
            failure = self._failure()
            if failure is not None:
                raise failure
            if time.monotonic() > deadline:
                raise KVFabricError(f"{', '.join(loading)} did not start within an hour")
            with contextlib.suppress(Unreachable):
                joined = {worker["id"] for worker in self._router.status(timeout=1)["workers"]}
                loading = [name for name in self.names if name not in joined]

    def supervise(self) -> None:
        """Keep the processes running, and the pools at the sizes asked for, until interrupted."""
        while True:
            time.sleep(POLL_S)
            self._follow_workers()
            for pool in self._pools.values():
                for name in list(filter(self._has_left, pool)):
                    pool.remove(name)
                    self._drain(name)
            self._maintain()
            with contextlib.suppress(KVFabricError):  # the router may be starting again
                self._scale(self._router.status(timeout=1)["wanted"])
