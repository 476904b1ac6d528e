"""Which releases of vLLM the connector works with. Its interface changes with each."""

from importlib.metadata import version

from kvfabric.base.errors import UsageError

SUPPORTED = "0.34", "0.35"


def check_version() -> None:
    """Raise UsageError unless the installed vLLM is of a release that has been tested."""
    installed = version("vllm")
    if ".".join(installed.split(".")[:2]) not in SUPPORTED:
        raise UsageError(
            f"KVFabricConnector works with vLLM {' and '.join(SUPPORTED)}, and this is {installed}."
        )
