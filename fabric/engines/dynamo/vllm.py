"""`python -m kvfabric.engines.dynamo.vllm` is `python -m dynamo.vllm`, with our patches applied.

Dynamo's operator tells a worker's engine by the `dynamo.vllm` in its command, so this name has it.
"""

import logging
import runpy
import sys
from importlib.metadata import PackageNotFoundError, version

from kvfabric.base.errors import UsageError
from kvfabric.engines.dynamo import patches
from kvfabric.engines.vllm.patches.versions import check_version

log = logging.getLogger("kvfabric.engines.dynamo")


def prepare() -> None:
    """Check Dynamo and vLLM, and apply the patches that fit. Raise UsageError if they cannot do."""
    try:
        release = version("ai-dynamo")
        check_version()
    except PackageNotFoundError as error:
        raise UsageError(f"{error.name} is not installed in this environment.") from None
    patches.supply_lost_names()
    for patch in patches.BY_NAME, patches.FETCHING:
        misfits = "; ".join(patch.misfits())
        if not misfits:
            patch.apply()
        elif patch.is_guard:
            raise UsageError(
                f"KVFabricConnector cannot run under Dynamo {release}, as {patch.loss}: "
                f"{misfits}. Upgrade kvfabric, or use Dynamo 1.6."
            )
        else:
            log.warning("%r is switched off, so %s: %s.", patch.name, patch.loss, misfits)


if __name__ == "__main__":
    try:
        prepare()
    except UsageError as error:
        sys.exit(f"kvfabric: {error}")
    runpy.run_module("dynamo.vllm", run_name="__main__")
elif __name__ == "__mp_main__":  # An engine that was spawned may import Dynamo's scheduler.
    patches.supply_lost_names()
