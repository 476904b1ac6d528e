"""Writes by address, between two processes that both stay well."""

import ctypes
import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from kvfabric.transports import Memory, TransferEngine, TransferError, UsageError
from kvfabric.transports.writes import handshake, writer
from kvfabric.transports.writes.handshake import Address, Handshake
from tests.cache.entries import SECRET
from tests.support import comes_to, eventually
from tests.transports.writes.sides import (
    SIZE,
    FarSide,
    Side,
    call_for,
    sglang_calls,
    write_and_check,
)


@pytest.fixture(scope="module")
def far():
    with FarSide() as side:
        yield side


@pytest.fixture
def near():
    with Side(seed=1) as side:
        yield side


@pytest.mark.parametrize(
    ("options", "lane"),
    [
        ({}, "cma"),
        ({"transport": "tcp:tcp"}, "tcp"),
        ({"transport": "ucx:tcp"}, "tcp"),
        ({"transport": "tcp", "encrypt": True}, "tcp-encrypted"),
        ({"transport": "tcp:tcp", "verify": True}, "tcp"),
    ],
    ids=str,
)
def test_every_kind_of_call_arrives_and_is_counted(options, lane, caplog):
    caplog.set_level(logging.INFO)
    with Side(seed=1, **options) as near, FarSide(**options) as far:
        moved = 0
        for sources, targets, lengths in sglang_calls(3).values():
            write_and_check(near, far, sources, targets, lengths)
            moved += np.broadcast_to(lengths, len(sources)).sum()
        assert near.totals() == {("sent", lane): moved}
        assert far.totals() == {("received", lane): moved}
    assert sum(f"writes to {far.address()} over" in line for line in caplog.messages) == 1


def test_a_long_write_is_cut_into_requests(near, far, monkeypatch):
    monkeypatch.setattr(writer._core, "WRITE_ENTRIES", 7)
    for call in sglang_calls(3).values():
        write_and_check(near, far, *call)


def test_many_threads_write_at_once_and_each_descriptor_crosses_once(near, far, monkeypatch):
    sent, send = [], Handshake.send
    monkeypatch.setattr(Handshake, "send", lambda talk, what: (sent.append(what), send(talk, what)))
    far.fill(0)
    pages = np.random.default_rng(0).permutation(3 * SIZE // 4096).reshape(96, -1) * 4096
    calls = [call_for(near, far, each, each, 4096) for each in pages]
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda call: near.write(*call), calls))
    assert np.array_equal(far.contents(), near.contents())
    assert sum(len(each) for each in sent if isinstance(each, dict)) == 1


def hold_the_gil(side, seconds):
    """A call through PyDLL keeps the GIL, as a scheduler's long step in C does."""
    ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.parametrize("transport", ["auto", "tcp:tcp", "tcp:tcp-encrypted"])
def test_the_reading_side_needs_no_gil(transport):
    with Side(seed=1, transport=transport) as near, FarSide(transport=transport) as far:
        call = call_for(near, far, *sglang_calls(3)["whole pages"])
        near.write(*call)
        far.start("run", hold_the_gil, 3600)
        for _ in range(20):
            time.sleep(0.02)
            near.write(*call, timeout=5)
        assert sum(near.totals().values()) == 21 * sum(call[3])


def test_buffers_come_and_go_on_both_sides(near):
    with FarSide() as far:
        first, second, third = [0], [SIZE], [2 * SIZE]
        write_and_check(near, far, first, second, 4096)
        near.add(["shared"])
        far.add(["private"])
        write_and_check(near, far, [3 * SIZE, 0], [0, 3 * SIZE], 4096)
        near.unregister(0)
        far.unregister(1)
        far.fill(0)
        for sources, targets, who in (first, third, "this process"), (third, second, "the peer"):
            with pytest.raises(UsageError, match=f"no buffer that {who} has registered"):
                near.write(*call_for(near, far, third + sources, first + targets, 4096))
        assert far.is_zero()
        write_and_check(near, far, third, first, 4096)
        near.register(0, 1)
        far.register(1)
        write_and_check(near, far, first, second, 4096)


def test_writes_go_on_while_other_buffers_of_their_regions_come_and_go(near):
    with FarSide() as far, ThreadPoolExecutor(2) as threads:
        call, done = call_for(near, far, [0], [0], SIZE), threading.Event()

        def write():
            count = 0
            while not done.is_set():
                near.write(*call)
                count += 1
            return count

        writes = [threads.submit(write) for _ in range(2)]
        try:
            for side in [near, far] * 8:
                side.unregister(1, 2)
                time.sleep(0.05)
                side.register(1, 2)
                time.sleep(0.05)
        finally:
            done.set()
        assert all(each.result() for each in writes)
        assert np.array_equal(far.contents()[:SIZE], near.contents()[:SIZE])


def test_buffers_may_overlap_and_be_more_than_a_region_holds():
    source, target = np.arange(6000 * 8, dtype=np.uint64), np.zeros(6000 * 8, np.uint64)
    with TransferEngine() as one, TransferEngine() as other:
        one.register([source[:24], source[8:16], source[16:]])
        other.register(np.split(target, 6000))
        starts = np.arange(6000) * 64
        lengths = np.full(6000, 64)
        one.write(other.address, source.ctypes.data + starts, target.ctypes.data + starts, lengths)
    assert np.array_equal(source, target)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s, t, n: (s, t, [SIZE + 1]), "within no buffer"),
        (lambda s, t, n: (s, [t[0] + SIZE - 10], n), "no buffer that the peer"),
        (lambda s, t, n: (s, t, [-1]), "within no buffer"),
        (lambda s, t, n: ([0], t, n), "no buffer that this process"),
        (lambda s, t, n: ([1 << 70], t, n), "bad addresses"),
        (lambda s, t, n: (s, t, [1.5]), "bad addresses"),
        (lambda s, t, n: (s, t, [None]), "bad addresses"),
        (lambda s, t, n: (s, t, np.array([1.5])), "whole bytes"),
        (lambda s, t, n: (s, t, np.array([[1, 2]])), "one axis"),
        (lambda s, t, n: (s * 2, t, n), "not 2, 1 and 1"),
    ],
)
def test_a_bad_call_names_its_fault_and_writes_nothing(near, far, change, cause):
    far.fill(0)
    peer, *columns = call_for(near, far, [0], [0], 4096)
    with pytest.raises(UsageError, match=cause):
        near.write(peer, *change(*columns))
    assert far.is_zero()


def test_bad_registrations_are_refused(near):
    start = near.starts()[0]
    for address, size, cause in [(0, 8, "cannot"), (start, 0, "cannot"), (4096, 8, "not all in")]:
        with pytest.raises(UsageError, match=cause):
            Memory.at(address, size)
    with pytest.raises(UsageError, match=f"registered with {SIZE} bytes, not 8"):
        near.engine.register([Memory.at(start, 8)])
    with pytest.raises(UsageError, match="no registered buffer starts"):
        near.engine.unregister([start + 1])
    near.close()
    for call in (lambda: near.register(0)), (lambda: near.write(near.address(), [], [], [])):
        with pytest.raises(UsageError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        ({"env": {"KVFABRIC_SECRET": SECRET}}, "the same KVFABRIC_SECRET"),
        ({"verify": True}, "only one side has `verify`"),
        ({"transport": "shm"}, "no lane reaches the peer"),
    ],
)
def test_sides_that_differ_say_so(theirs, cause):
    with Side(seed=1, transport="tcp") as near, FarSide(**theirs) as far:
        with pytest.raises(TransferError, match=cause):
            near.write(*call_for(near, far, [0], [0], 4096))
        assert far.is_zero()


def test_another_release_and_another_engine_are_named(near, far, monkeypatch):
    with pytest.raises(UsageError, match="does not use kvfabric's engine"):
        near.write("127.0.0.1:15000", [], [], [])
    monkeypatch.setattr(writer, "VERSION", handshake.VERSION + 1)
    with pytest.raises(TransferError, match="different releases"):
        near.write(far.address(), [], [], [])


def test_a_stranger_is_logged_and_gets_nothing(near, caplog):
    with socket.create_connection(Address.parse(near.address())[:2]) as stranger:
        stranger.sendall(b"x" * 16)
        assert stranger.recv(1) == b""
    eventually(lambda: "does not use kvfabric's engine" in caplog.text)


def test_an_engine_listens_beyond_loopback_only_with_a_secret():
    with pytest.raises(UsageError, match="needs a cluster secret"):
        TransferEngine(host="192.0.2.1")


def test_with_a_secret_auto_takes_no_plain_lane(monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    with Side(seed=1) as near, FarSide(transport="tcp") as far:
        write_and_check(near, far, [0], [0], 4096)
        assert near.totals() == {("sent", "tcp-encrypted"): 4096}


def held(side):
    process = psutil.Process()
    return process.num_fds(), process.num_threads()


def test_nothing_is_kept_for_peers_that_have_gone(near, far):
    before = None
    for number in range(6):
        with Side(seed=2) as other:
            write_and_check(other, far, [0], [0], 4096)
            write_and_check(near, other, [0], [0], 4096)
        if number == 1:
            time.sleep(0.5)
            before = held(near), far.run(held)
    comes_to(lambda: (held(near), far.run(held)), before)
