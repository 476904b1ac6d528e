"""The release of kvfabric that is installed."""

import functools
from importlib import metadata


@functools.cache
def version() -> str:
    """Return the number of the release."""
    return metadata.version("kvfabric")
