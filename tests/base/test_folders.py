"""A process works without a home folder, or with one that is closed to it."""

import os
import subprocess
import sys

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.base.folders import folder_named
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.opening import open_stores

USE_EVERY_FOLDER = """
from pathlib import Path
from kvfabric.kv.identity import files as digests
from kvfabric.base.folders import state_folder
from kvfabric.cache.store.opening import state_store
from kvfabric.transports.lanes.ucx_library import own_prefix
state_store().sync()
assert state_folder().is_dir() and own_prefix(shared=False).is_absolute()
print(digests._note_for(Path("weights")))
"""


@pytest.mark.parametrize("home", ["closed", None])
def test_without_a_usable_home_state_is_kept_in_a_private_temporary_folder(tmp_path, home):
    (tmp_path / "closed").mkdir(0)
    (temporary := tmp_path / "tmp").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    env |= {"HOME": str(tmp_path / "closed"), "TMPDIR": str(temporary)}
    if home is None:
        del env["HOME"]
    as_a_stranger = ["unshare", "--map-user=1000800000", sys.executable, "-c", USE_EVERY_FOLDER]
    printed = subprocess.check_output(as_a_stranger, env=env, cwd=tmp_path, text=True)
    (state,) = temporary.iterdir()
    assert printed.startswith(str(state)) and state.stat().st_mode & 0o077 == 0
    assert sorted(os.listdir(tmp_path)) == ["closed", "tmp"]


def test_a_path_in_an_unknown_home_is_refused():
    with pytest.raises(UsageError, match="home folder that is unknown"):
        folder_named("~nobody-at-all/kv")


def test_a_host_cache_larger_than_the_memory_is_refused():
    with pytest.raises(UsageError, match=r"--host-cache is .*, but there is only .* of memory"):
        open_stores(CacheOptions(host_cache=1 << 50))
