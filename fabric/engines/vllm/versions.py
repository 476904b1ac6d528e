"""Which releases of vLLM the connector works with. Its interface changes with each."""

from importlib.metadata import version
from typing import Any, NamedTuple

from kvfabric.base.errors import UsageError

SUPPORTED = "0.34", "0.35"


def check_version() -> None:
    """Raise UsageError unless the installed vLLM is of a release that has been tested."""
    installed = version("vllm")
    if ".".join(installed.split(".")[:2]) not in SUPPORTED:
        raise UsageError(
            f"KVFabricConnector works with vLLM {' and '.join(SUPPORTED)}, and this is {installed}."
        )


class GroupFacts(NamedTuple):
    """What each release keeps in another place of a KV cache group."""

    specs: dict[str, Any]
    """This has the spec of each of the group's layers."""
    manager: str
    prefix_replay_tokens: int


def facts_of(group: Any) -> GroupFacts:
    """Read one of vLLM's KV cache groups."""
    if hasattr(group, "manager_cls"):
        return GroupFacts(
            group.kv_cache_specs, group.manager_cls.__name__, group.prefix_replay_tokens
        )
    # In 0.34 a group has one spec, which may be a bundle of its layers' own.
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    spec = group.kv_cache_spec
    bundle = getattr(spec, "kv_cache_specs", {})
    specs = {name: bundle.get(name, spec) for name in group.layer_names}
    manager = KVCacheSpecRegistry.get_manager_class(next(iter(specs.values())), group.role)
    return GroupFacts(specs, manager.__name__, spec.prefix_replay_tokens)


def reprefillable_tokens(config: Any) -> int:
    """Count a prompt's last tokens whose KV the drafter writes again. 0.34 has no name for it."""
    return max(int(config.num_prefill_lookahead_tokens) - 1, 0)
