"""Installs conda-forge's UCX, which has verbs and CUDA. It needs no conda."""

import asyncio
import fcntl
import tempfile
from pathlib import Path

import rattler

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.transports.lanes.ucx_library import SONAME, Abilities, abilities_of

PACKAGES = ("ucx>=1.22,<2", "rdma-core")


def install(prefix: Path, channel: str) -> Abilities:
    """Install or update the build in that folder, and try it out. Raises KVFabricError."""
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        lock = (prefix / "installing").open("w")
    except OSError as error:
        raise UsageError(f"cannot write to {prefix}: {describe(error)}") from None
    with lock, tempfile.TemporaryDirectory() as downloads:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The hosts of a cluster may share a home folder.
        try:
            asyncio.run(_install(prefix, channel, Path(downloads)))
        except Exception as error:  # The library's errors have no common base.
            raise KVFabricError(f"cannot install UCX from {channel}: {describe(error)}") from None
    abilities = abilities_of(str(prefix / "lib" / SONAME))
    if abilities is None or not abilities.has_verbs:
        raise KVFabricError(
            f"the UCX in {prefix} does not load. Delete that folder, and try again."
        )
    return abilities


async def _install(prefix: Path, channel: str, downloads: Path) -> None:
    # A GPU's driver is left out of account: an image is built without the one that it runs on.
    system = [each for each in rattler.VirtualPackage.detect() if "cuda" not in repr(each).lower()]
    gateway = rattler.Gateway(cache_dir=downloads / "index")
    records = await rattler.solve([channel], PACKAGES, gateway=gateway, virtual_packages=system)
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
