"""Which releases of vLLM the connector has been tested with, and how they differ."""

import functools
import re
from importlib.metadata import version
from typing import Any, NamedTuple

from kvfabric.base.errors import UsageError

Release = tuple[int, int]

OLDEST: Release = 0, 34
NEWEST: Release = 0, 36
TESTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


@functools.cache
def _installed() -> Release | None:
    """A build from a clone without tags calls itself 0.1.dev, which says nothing of its age."""
    found = re.match(r"(?!0\.1\.dev)(\d+)\.(\d+)", version("vllm"))
    return (int(found[1]), int(found[2])) if found else None


def has_release(release: Release) -> bool:
    """Tell whether vLLM is at least that new. One of unknown age is taken to be the latest."""
    return (_installed() or release) >= release


def is_tested() -> bool:
    """Tell whether the installed vLLM is of a release that the tests have run on."""
    installed = _installed()
    return installed is not None and OLDEST <= installed <= NEWEST


def check_version() -> None:
    """Raise UsageError if vLLM is too old. A newer one is judged by its names, in `patches`."""
    if not has_release(OLDEST):
        raise UsageError(
            f"vLLM {version('vllm')} is too old for KVFabricConnector. Install vLLM {TESTED}."
        )


class GroupFacts(NamedTuple):
    """What each release keeps in another place of a KV cache group."""

    specs: dict[str, Any]
    """The spec of each of the group's layers."""
    manager: str
    parameters: list[Any]
    """The manager's, where the specs do not hold them."""
    is_cached: bool
    """False if vLLM's prefix cache leaves the group out."""


def facts_of(group: Any) -> GroupFacts:
    """Read one of vLLM's KV cache groups."""
    if hasattr(group, "manager_cls"):
        manager, parameters = group.manager_cls.__name__, [group.manager_config.params]
        return GroupFacts(group.kv_cache_specs, manager, parameters, group.prefix_cacheable)
    # In 0.34 a group has one spec, which may be a bundle of its layers' own.
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    spec = group.kv_cache_spec
    bundle = getattr(spec, "kv_cache_specs", {})
    specs = {name: bundle.get(name, spec) for name in group.layer_names}
    manager_class = KVCacheSpecRegistry.get_manager_class(next(iter(specs.values())), group.role)
    return GroupFacts(specs, manager_class.__name__, [], spec.prefix_cacheable)


def reprefillable_tokens(config: Any) -> int:
    """Count a prompt's last tokens whose KV the drafter writes again. 0.34 has no name for it."""
    return max(int(config.num_prefill_lookahead_tokens) - 1, 0)
