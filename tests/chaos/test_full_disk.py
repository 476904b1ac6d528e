"""A folder on a file system of its own, which really fills up."""

import errno
import subprocess

import pytest

from tests.engines.builtin.test_tiers import ask, worker
from tests.models import random_prompt


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_full_disk_costs_no_request_and_keeps_the_newest(tiny_model, small_disk):
    filler, other = small_disk / "someone else's", random_prompt(200, 1)
    async with worker(tiny_model, disk_cache=str(small_disk / "cache")) as engine:
        for seed in (2, 3):
            await ask(tiny_model, engine, random_prompt(1000, seed))
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            filler.write_bytes(bytes(8 << 20))
        assert (await ask(tiny_model, engine, other)).hits == {}
        assert (await ask(tiny_model, engine, other)).hits == {"disk": 192}
        assert engine.worker.cache.use()["disk"].counters["evictions"] >= 1
        assert not list(small_disk.rglob(".unfinished*"))
