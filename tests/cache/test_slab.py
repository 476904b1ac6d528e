"""One slab for slots of several sizes."""

import os
import random
from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvfabric.cache.format.chunks import Chain, Content
from kvfabric.cache.slab import Holes, Slab
from kvfabric.cache.store.host_store import HostStore
from kvfabric.cache.store.index import Spared
from kvfabric.cache.store.store import Filled
from kvfabric.kv.keys import Scope
from kvfabric.transports.gpu import numa
from kvfabric.transports.lanes import nics

SCOPE = Scope(model="m", revision="r", dtype="uint8")
KIB = 1024


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 9)), max_size=200))
def test_no_two_slots_overlap_and_what_is_freed_merges_again(steps):
    holes, taken = Holes(), []
    holes.add(0, 100)
    for frees, size in steps:
        if frees and taken:
            freed = taken.pop(size % len(taken))
            holes.add(freed.start, freed.stop)
        elif (start := holes.take(size)) is not None:
            taken.append(range(start, start + size))
        else:
            assert all(len(hole) < size for hole in holes.largest(1))
        every = [at for each in (*taken, *holes.largest(100)) for at in each]
        assert sorted(every) == list(range(100))
    for each in taken:
        holes.add(each.start, each.stop)
    assert holes.largest(2) == [range(100)]


async def test_large_slots_displace_only_the_coldest_of_the_small_ones_that_lie_scattered():
    slab, store = Slab(4096 * KIB), HostStore(1 << 30)
    slab.make_room = partial(store.make_room_in, slab)

    async def save(number, size):
        label = Chain(SCOPE, [number], 1).label(0)
        (slot,) = await slab.take(1, size)
        np.asarray(slot.data)[:] = number % 251
        chunk = Filled(label, Content("uint8", [size]), slot)
        return store.keep([chunk], str(size), Spared(set()))[0].name

    small = {await save(number, 16 * KIB): number for number in range(256)}
    by_use = random.Random(0).sample(list(small), len(small))
    for name in by_use:
        store.index.advance_clock(store.index.state().clock + 1)
        store.touch([name], 16 * KIB, hit=False)
    for number in range(4):
        await save(1000 + number, 256 * KIB)
    kept = [name for name in by_use if store.tier.slot_of(name)]
    assert kept == by_use[-len(kept) :] and len(kept) >= 256 - 6 * 16
    for name in kept:
        assert set(store.tier.slot_of(name).data) == {small[name] % 251}


async def test_a_filled_slab_has_all_its_pages_from_the_nodes_that_have_gpus(tmp_path, monkeypatch):
    devices = [("0x10de", "0x030200", 1), ("0x10de", "0x030200", 3), ("0x15b3", "0x020700", 2)]
    for number, values in enumerate(devices):
        (folder := tmp_path / f"bus/pci/devices/{number}").mkdir(parents=True)
        for name, value in zip(("vendor", "class", "numa_node"), values, strict=True):
            (folder / name).write_text(f"{value}\n")
    nodes = set()
    monkeypatch.setattr(nics, "SYSFS", tmp_path)
    monkeypatch.setattr(numa, "move_to", nodes.add)
    monkeypatch.setattr(numa, "STRIPE_BYTES", 2 << 20)
    slab = Slab(8 << 20)
    await slab.fill()
    assert nodes == {1, 3} and os.fstat(slab.file).st_blocks * 512 == 8 << 20
