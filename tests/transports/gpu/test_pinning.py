"""Faulting host memory in near a GPU, and pinning it in pieces, on the stand-in."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kvfabric.transports import Endpoint, LaneUnavailable, Spans, allocate
from kvfabric.transports.gpu import numa, pinning
from kvfabric.transports.gpu.device import device
from kvfabric.transports.lanes import nics
from kvfabric.transports.memory import memory_of
from tests.transports.gpu import emulated
from tests.transports.peer import pattern, pool_of, pools_of
from tests.transports.sandbox import forbid

SEGMENT = 2 << 20
SIZE = 3 * SEGMENT + 12345


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pinning, "SEGMENT_BYTES", SEGMENT)


@pytest.mark.parametrize("is_scattered", [False, True])
def test_copies_cross_the_borders_of_pieces_in_both_directions(probe, is_scattered):
    source, slab, target = pool_of(pattern(SIZE), "emulated"), allocate(SIZE), emulated.Array(SIZE)
    scattering = emulated.setting("scatters_pins") if is_scattered else contextlib.nullcontext()
    with Endpoint("cuda") as endpoint, scattering:
        down = endpoint._connect_within(memory_of(source), memory_of(slab))
        up = endpoint._connect_within(memory_of(slab), memory_of(target))
        down.read(Spans(0, 7, SIZE - 7)).wait()
        up.read(Spans(7, 0, SIZE - 7)).wait()
        assert (probe.pins_made, probe.largest_pin) == (4, SEGMENT)
    assert np.array_equal(slab[7:], pattern(SIZE)[:-7])
    assert np.array_equal(target.get()[:-7], pattern(SIZE)[:-7])


@pytest.mark.parametrize("buffers", [1, 5])
def test_a_peers_pool_is_pinned_in_segments(probe, buffers):
    target = emulated.Array(SIZE)
    with Endpoint("shm") as endpoint:
        source = endpoint.register(pools_of(pattern(SIZE), "shared", buffers))
        into = endpoint.register(target)
        probe.largest_pin = 0
        with emulated.setting("scatters_pins"):
            connection = endpoint.connect(source.descriptor, into)
        connection.read(Spans(0, 0, SIZE)).wait()
    assert (connection.fallbacks, probe.largest_pin) == ([], SEGMENT)
    assert np.array_equal(target.get(), pattern(SIZE))


def test_a_piece_that_cannot_be_pinned_leaves_none_pinned(probe):
    before = probe.pins
    probe.most_pins = before + 2
    try:
        with pytest.raises(LaneUnavailable, match="OUT_OF_MEMORY"), contextlib.ExitStack() as pins:
            pinning.pin_in_segments(memory_of(allocate(SIZE)), device(0), pins)
    finally:
        probe.most_pins = 0
    assert (probe.pins_made, probe.pins) == (2, before)


def where_this_thread_allocates():
    policies = Path("/proc/thread-self/numa_maps").read_text()
    return policies.split()[1], os.sched_getaffinity(0)


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
@pytest.mark.parametrize(
    ("node", "is_forbidden", "policy", "moves"),
    [
        ("0", False, "prefer:0", True),
        ("0", True, "default", True),
        ("-1", False, "default", False),
        ("900", False, "default", False),
        (None, False, "default", False),
    ],
    ids=["known", "policy forbidden", "unknown", "not ours", "no sysfs"],
)
def test_pages_are_touched_on_the_gpus_node(
    probe, tmp_path, monkeypatch, node, is_forbidden, policy, moves
):
    before, seen = where_this_thread_allocates(), []
    near = min(before[1])
    if node is not None:
        (gpu := tmp_path / "bus/pci/devices/0000:1b:00.0").mkdir(parents=True)
        (gpu / "numa_node").write_text(f"{node}\n")
    (tmp_path / f"devices/system/node/node0/cpu{near}").mkdir(parents=True)
    monkeypatch.setattr(nics, "SYSFS", tmp_path)
    monkeypatch.setattr(numa, "give_pages", lambda *_: seen.append(where_this_thread_allocates()))

    def fault_in():
        if is_forbidden:
            forbid("set_mempolicy")
        numa.fault_in_near(allocate(4096), 0)
        return where_this_thread_allocates()

    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(fault_in).result() == before
    if policy != "default" and not may_set_a_policy():
        policy = "default"
    assert seen == [(policy, {near} if moves else before[1])]


def may_set_a_policy():
    """Docker's default profile forbids it."""
    number = numa._GET_AND_SET_MEMPOLICY[os.uname().machine][1]
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(numa._libc.syscall, number, 0, None, None).result() == 0


def test_a_hosts_slab_is_striped_over_the_nodes_that_have_gpus(tmp_path, monkeypatch):
    gpu, switch, nic = ("0x10de", "0x030200"), ("0x10de", "0x068000"), ("0x15b3", "0x020700")
    for at, (kind, node) in enumerate([(gpu, 0), (gpu, 0), (gpu, 2), (switch, 1), (nic, 3)]):
        (folder := tmp_path / f"bus/pci/devices/0000:0{at}:00.0").mkdir(parents=True)
        for name, value in zip(("vendor", "class", "numa_node"), (*kind, node), strict=True):
            (folder / name).write_text(f"{value}\n")
    here, nodes = threading.local(), {}
    monkeypatch.setattr(nics, "SYSFS", tmp_path)
    monkeypatch.setattr(numa, "STRIPE_BYTES", 4096)
    monkeypatch.setattr(numa, "move_to", lambda node: setattr(here, "node", node))
    monkeypatch.setattr(numa, "give_pages", lambda it: nodes.update({it.ctypes.data: here.node}))
    numa.fault_in_near_gpus(allocate(4 * 4096))
    assert [nodes[at] for at in sorted(nodes)] in ([0, 2, 0, 2], [2, 0, 2, 0])
