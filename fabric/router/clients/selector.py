"""Choosing the client that suits the cluster's workers."""

from kvfabric.base.http import HttpClient
from kvfabric.router.clients.builtin.client import BuiltinClient
from kvfabric.router.clients.protocol import EngineClient
from kvfabric.router.clients.vllm.client import VllmClient
from kvfabric.router.membership import Cluster
from kvfabric.router.prompts import Prompts


class ClientSelector:
    """Holds a client for each kind of engine, as the router learns the kind from its workers."""

    def __init__(self, cluster: Cluster, prompts: Prompts, http: HttpClient) -> None:
        self._cluster = cluster
        self._builtin = BuiltinClient(cluster, prompts)
        self._vllm = VllmClient(cluster, prompts, http)

    def current(self) -> EngineClient:
        """Return the client for the workers that are there now. They all run the same engine."""
        info = self._cluster.common_info
        has_http_server = info is not None and info.url is not None
        return self._vllm if has_http_server else self._builtin
