"""Checking vLLM, and applying the patches that fit it.

That happens as vLLM loads the connector's class, which it does only if its configuration names it.
"""

import functools
import logging
from importlib.metadata import version

from kvfabric.base.errors import UsageError
from kvfabric.engines.vllm.patches import (
    configured,
    continuation,
    engine,
    failure_policy,
    hints,
    interface,
    kv_events,
)
from kvfabric.engines.vllm.patches.patch import Patch
from kvfabric.engines.vllm.patches.versions import TESTED, check_version, is_tested

log = logging.getLogger(__name__)

PATCHES = (
    interface.PATCH,
    engine.WEIGHT_UPDATES,
    engine.NEW_MEMORY,
    engine.PAUSES,
    engine.FORCED_RESETS,
    engine.DRAINING,
    engine.PARKING,
    configured.PATCH,
    kv_events.LISTING,
    kv_events.PUBLISHING,
    hints.PATCH,
    continuation.PATCH,
    failure_policy.PATCH,
)


@functools.cache
def install() -> dict[str, str]:
    """Apply the patches that fit, and return why each other one is off, by its name.

    If vLLM is too old or a guard does not fit, this applies none, and raises UsageError.
    """
    check_version()
    misfits = {patch.name: "; ".join(patch.misfits()) for patch in PATCHES}
    broken = [
        f"Its guard {patch.name!r} does not fit, so {patch.loss}: {misfits[patch.name]}."
        for patch in PATCHES
        if patch.is_guard and misfits[patch.name]
    ]
    if broken:
        raise UsageError(
            f"KVFabricConnector cannot run on vLLM {version('vllm')}. {' '.join(broken)} "
            f"Upgrade kvfabric, or use vLLM {TESTED}."
        )
    for patch in PATCHES:
        if not misfits[patch.name]:
            patch.apply()
    return {name: why for name, why in misfits.items() if why}


def is_on(patch: Patch) -> bool:
    """Tell whether the patch fits this vLLM."""
    return patch.name not in install()


def log_fit() -> None:
    """Warn of a release that has not been tested, and of each convenience that is off."""
    if not is_tested():
        log.warning(
            "vLLM %s is untested: KVFabricConnector has been tested with %s. "
            "The names and signatures that guard its correctness still fit.",
            version("vllm"),
            TESTED,
        )
    for patch in PATCHES:
        if not is_on(patch):
            why = install()[patch.name]
            log.warning("%r is switched off, so %s: %s.", patch.name, patch.loss, why)
