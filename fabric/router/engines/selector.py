"""Choosing the client that suits the cluster's workers."""

from kvfabric.router.engines.builtin.client import BuiltinClient
from kvfabric.router.engines.protocol import EngineClient
from kvfabric.router.engines.vllm.client import VllmClient
from kvfabric.router.errors import ApiError
from kvfabric.router.http.client import HttpClient
from kvfabric.router.misses.ledger import Ledger
from kvfabric.router.text.prompts import Prompts
from kvfabric.router.workers.cluster import Cluster


class ClientSelector:
    """Holds a client for each kind of engine, as the router learns the kind from its workers."""

    def __init__(
        self, cluster: Cluster, prompts: Prompts, http: HttpClient, ledger: Ledger, engine: str
    ) -> None:
        """`engine` is the kind that is expected while no worker has joined."""
        self._cluster = cluster
        self._builtin = BuiltinClient(cluster, prompts)
        self._vllm = VllmClient(cluster, prompts, http, ledger)
        self._expected: EngineClient = self._vllm if engine == "vllm" else self._builtin

    @property
    def may_take_media(self) -> bool:
        """Whether a request may have images, audio or video. The built-in engine takes none."""
        return self._cluster.common_info is None or self.likely() is self._vllm

    def current(self) -> EngineClient:
        """Return the client for the workers that are there now. They all run the same engine.

        Without a worker, nobody can say which requests are valid, so this raises ApiError.
        """
        if self._cluster.common_info is None:
            raise ApiError(503, "No worker has joined the router yet.")
        return self.likely()

    def likely(self) -> EngineClient:
        """Return the client for the workers that are there, or else for those that are expected."""
        info = self._cluster.common_info
        if info is None:
            return self._expected
        return self._builtin if info.url is None else self._vllm
