"""A save and a load between a rank's pool and a disk, with no engine around them."""

import asyncio
import contextlib
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kvfabric.cache
from kvfabric import KVAgent
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import Cache
from kvfabric.cache.format.chunks import form_of_ranks
from kvfabric.cache.options import CacheOptions, Lanes
from kvfabric.cache.ranks import SlabClient, SlabServer
from kvfabric.cache.slab import SharedSlab
from kvfabric.kv.keys import Scope
from tests.cache.entries import disk

PACKAGE = str(Path(kvfabric.cache.__file__).parent)
SCOPE, TOKENS = Scope(model="m", revision="r", dtype="uint8"), list(range(32))


@contextlib.asynccontextmanager
async def one_rank(folder):
    """Its `save` stores the blocks 0 and 1, and its `load` brings them to the blocks 2 and 3."""
    pool = np.random.default_rng(0).integers(0, 256, (4, 16, 64), np.uint8)
    async with KVAgent([pool], block_axis=0, token_axis=1) as agent:
        form = form_of_ranks("test", agent, chunk_tokens=16)
        cache = Cache(CacheOptions(), [disk(folder)], form, lambda *hints: None)
        client = SlabClient(agent)
        server = SlabServer(form, [client.address], Lanes())
        running = asyncio.create_task(server.run())

        async def save():
            await cache.save_behind(SCOPE, TOKENS, partial(server.copy_out, [[0, 1]]))
            await cache.flush()

        async def load():
            found = await cache.find(SCOPE, TOKENS, 0)
            await client.load(server.begin(found.loading, 0), [[2, 3]], after=None)

        try:
            await server.attach(SharedSlab(cache.slab.file))
            yield SimpleNamespace(pool=pool, save=save, load=load)
        finally:
            running.cancel()
            await asyncio.wait([running])
            cache.tiers["disk"].close()


@pytest.fixture
def files_run():
    """Gathers the cache's files in which a function runs, on this thread or on any later one."""
    files = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            files.add(frame.f_code.co_filename.removeprefix(PACKAGE))

    threading.setprofile(note)
    sys.setprofile(note)
    yield files
    sys.setprofile(None)
    threading.setprofile(None)


async def test_a_save_and_a_load_each_cross_at_most_ten_files(tmp_path, files_run):
    async with one_rank(tmp_path) as rank:
        for step in (rank.save, rank.load):
            files_run.clear()
            await step()
            assert {"/ranks.py", "/backends/disk.py"} <= files_run
            assert len(files_run) <= 10, sorted(files_run)
        assert np.array_equal(rank.pool[:2], rank.pool[2:])


async def test_a_load_that_fails_reaches_its_rank_as_tier_failed(tmp_path):
    async with one_rank(tmp_path) as rank:
        await rank.save()
        for path in tmp_path.rglob("kv-*"):
            path.write_bytes(path.read_bytes()[:-100] + bytes(100))
        with pytest.raises(TierFailed, match="fails authentication"):
            await rank.load()
