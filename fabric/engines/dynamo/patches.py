"""Every wrap of Dynamo. They are for its worker's main process, which the engines are not in."""

import functools
import pkgutil
from types import SimpleNamespace
from typing import Any, NoReturn

from kvfabric.base import net, settings
from kvfabric.engines.vllm.patches.patch import Needs, Patch
from kvfabric.worker.options import WorkerOptions

CONNECTOR = "KVFabricConnector"
_PROTOCOLS = "dynamo.vllm.kv_connector_protocols"
_HINTS = "dynamo.vllm.kv_hints"


def _admit_by_name() -> None:
    protocols = pkgutil.resolve_name(_PROTOCOLS)
    protocols.KV_CONNECTOR_PROTOCOLS.setdefault(CONNECTOR, protocols.NixlConnectorProtocol)


BY_NAME = Patch(
    "the connector's name",
    [Needs(_PROTOCOLS, "KV_CONNECTOR_PROTOCOLS NixlConnectorProtocol")],
    loss="a prefill worker would answer every request with an error",
    is_guard=True,
    apply=_admit_by_name,
)


def _advertise_peer_port() -> None:
    """Dynamo sends `kv.fetch` only among workers whose settings describe a tier that obeys it."""
    hints = pkgutil.resolve_name(_HINTS)
    resolve = hints.resolve_kv_transfer_hint_sources

    @functools.wraps(resolve)
    def with_our_tier(engine_args: Any, worker_type: Any, dp_range: Any = (0, 1)) -> Any:
        ours = _our_settings(engine_args.kv_transfer_config)
        if "peer_port" in ours:
            first, ranks = dp_range
            tier = {
                "router_capabilities": [hints.KV_HINT_TRANSFER_CAPABILITY_KEY],
                "control_advertise_host": net.resolve(ours.get("host", net.LOOPBACK)),
                "control_ports": [ours["peer_port"] + first + rank for rank in range(ranks)],
            }
            transfer = SimpleNamespace(kv_connector_extra_config={"secondary_tiers": [tier]})
            engine_args = SimpleNamespace(kv_transfer_config=transfer)
        return resolve(engine_args, worker_type, dp_range)

    hints.resolve_kv_transfer_hint_sources = with_our_tier


def _our_settings(transfer: Any) -> dict[str, Any]:
    """Return what is set for our connector, which may be among a `MultiConnector`'s."""
    connectors = [vars(transfer)] if transfer else []
    for each in connectors:
        extra = each.get("kv_connector_extra_config") or {}
        if each.get("kv_connector") == CONNECTOR:
            return settings.read(WorkerOptions, CONNECTOR, extra)
        connectors += extra.get("connectors", ())
    return {}


FETCHING = Patch(
    "kv.fetch",
    [
        Needs(_HINTS, "KV_HINT_TRANSFER_CAPABILITY_KEY"),
        Needs(
            _HINTS,
            calls=["resolve_kv_transfer_hint_sources(engine_args, worker_type, dp_range=)"],
            exact=True,
        ),
    ],
    loss="Dynamo's router never has a worker load a prefix from another",
    is_guard=False,
    apply=_advertise_peer_port,
)


class _Lost(type):
    """The type of what stands in for a name that vLLM has dropped. Any use of it fails clearly."""

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            f"this feature of Dynamo needs {cls.__name__}, which this vLLM no longer has."
        )

    __instancecheck__ = __call__


_LOST_NAMES = {
    "vllm.v1.engine.utils": ["get_engine_zmq_addresses"],  # For 1.6's embedding processes.
    "vllm.v1.kv_cache_interface": ["FullAttentionSpec", "SlidingWindowSpec"],  # 1.7's benchmark.
}


def supply_lost_names() -> None:
    """Let Dynamo be imported, although it was written for an older vLLM."""
    for module, names in _LOST_NAMES.items():
        for name in names:
            vars(pkgutil.resolve_name(module)).setdefault(name, _Lost(name, (), {}))
