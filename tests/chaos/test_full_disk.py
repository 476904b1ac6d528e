"""A folder on a file system of its own, which really fills up."""

import errno
import subprocess

import pytest

from tests.engines.builtin.test_tiers import ask, worker
from tests.models import random_prompt


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_full_disk_costs_no_request_and_is_used_again_once_it_has_room(
    tiny_model, small_disk
):
    filler, other = small_disk / "someone else's", random_prompt(200, 1)
    async with worker(tiny_model, disk_cache=str(small_disk / "cache")) as engine:
        await ask(tiny_model, engine)
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            filler.write_bytes(bytes(2 << 20))
        await ask(tiny_model, engine, other)
        assert engine.worker.cache.use()["disk"].counters["full"] >= 1
        assert (await ask(tiny_model, engine)).hits == {"disk": 192}
        assert not list(small_disk.rglob(".unfinished*"))
        filler.unlink()
        assert (await ask(tiny_model, engine, other)).hits == {}
        assert (await ask(tiny_model, engine, other)).hits == {"disk": 192}
