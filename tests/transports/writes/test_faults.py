"""Once a write has returned, nothing copies for it, whatever has happened to either side."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvfabric.transports import TransferError, TransferTimeout
from kvfabric.transports.lanes.sockets import shut_down
from kvfabric.transports.writes.handshake import Address
from tests.support import eventually, free_port
from tests.transports.writes.sides import SIZE, FarSide, Side, call_for, write_and_check

LANES = ["shm:cma", "tcp:tcp", "tcp:tcp-encrypted"]
NEVER_S = 3600
"""With this timeout, a test that ends shows that the call did not wait for it."""


def slow_call(writer, reader, times=200_000):
    """One request, for one pool over and over. By default it takes longer than any test."""
    write_and_check(writer, reader, [0], [0], 4096)  # It connects.
    reader.fill(0)
    return call_for(writer, reader, [0] * times, [0] * times, SIZE)


def has_writers(side):
    return bool(side.engine._reader._peers)


def nothing_arrives(reader):
    reader.fill(0)
    time.sleep(0.2)
    return reader.is_zero()


@pytest.mark.parametrize("lane", LANES[:2])
def test_a_frozen_reader_reads_nothing_when_it_thaws_and_is_not_banned(lane):
    with Side(seed=1, transport=lane) as writer, FarSide(transport=lane) as reader:
        write_and_check(writer, reader, [0], [0], 4096)
        reader.fill(0)
        call = call_for(writer, reader, [0], [0], SIZE)
        reader.freeze()
        with pytest.raises(TransferTimeout, match=r"did not answer within 0\.5 s"):
            writer.write(*call, timeout=0.5)
        reader.thaw()
        time.sleep(0.3)
        assert reader.is_zero()
        write_and_check(writer, reader, [0], [0], SIZE)


def test_the_deadline_alone_stops_a_reader_that_never_hears_of_the_end():
    """The channel stays open, as it seems to behind a partition."""
    with Side(seed=1) as writer, FarSide() as reader:
        write_and_check(writer, reader, [0], [0], 4096)
        reader.fill(0)
        call = call_for(writer, reader, [0], [0], SIZE)
        (channel,) = writer.engine._writer._idle[reader.address()]
        with channel.socket.dup():
            reader.freeze()
            with pytest.raises(TransferTimeout):
                writer.write(*call, timeout=0.5)
            reader.thaw()
            time.sleep(0.3)
            assert reader.is_zero()


@pytest.mark.parametrize("lane", LANES)
def test_a_reader_that_is_frozen_midway_does_not_go_on(lane):
    with Side(seed=1, transport=lane) as writer, FarSide(transport=lane) as reader:
        call = slow_call(writer, reader)
        with ThreadPoolExecutor(1) as thread:
            write = thread.submit(writer.write, *call, timeout=1)
            eventually(reader.has_begun)
            reader.freeze()
            with pytest.raises(TransferTimeout):
                write.result()
        reader.thaw()
        eventually(lambda: nothing_arrives(reader), 5)


@pytest.mark.parametrize("lane", LANES)
def test_a_reader_that_dies_midway_fails_the_call_at_once(lane):
    with Side(seed=1, transport=lane) as writer, FarSide(transport=lane) as reader:
        call = slow_call(writer, reader)
        with ThreadPoolExecutor(1) as thread:
            write = thread.submit(writer.write, *call, timeout=NEVER_S)
            eventually(reader.has_begun)
            reader.kill()
            with pytest.raises(TransferError, match="it has gone"):
                write.result()


@pytest.mark.parametrize("lane", LANES)
def test_a_writer_that_dies_midway_leaves_no_read_behind(lane):
    with FarSide(seed=1, transport=lane) as writer, Side(transport=lane) as reader:
        writer.start("write", *slow_call(writer, reader), timeout=NEVER_S)
        eventually(reader.has_begun)
        writer.kill()
        eventually(lambda: not has_writers(reader))
        assert nothing_arrives(reader)


def test_a_frozen_writers_read_ends_at_its_deadline_and_the_next_call_works():
    with FarSide(seed=1, transport="tcp") as writer, Side(transport="tcp") as reader:
        writer.start("write", *slow_call(writer, reader), timeout=1)
        eventually(reader.has_begun)
        writer.freeze()
        time.sleep(2)
        reader.fill(0)
        writer.thaw()
        with pytest.raises(TransferTimeout):
            writer.result()
        assert reader.is_zero()
        write_and_check(writer, reader, [0], [0], SIZE)


def test_a_read_that_outlasts_its_deadline_has_ended_when_the_call_returns():
    with Side(seed=1) as writer, FarSide() as reader:
        with pytest.raises(TransferTimeout):
            writer.write(*slow_call(writer, reader), timeout=0.3)
        assert nothing_arrives(reader)
        write_and_check(writer, reader, [0], [0], SIZE)


def cut_channels(side):
    for peer in list(side.engine._reader._peers.values()):
        for connection, _ in list(peer.channels.values()):
            shut_down(connection)


def break_links(side):
    for peer in list(side.engine._reader._peers.values()):
        for connection in list(peer.connections.values()):
            connection._current.link.close()


@pytest.mark.parametrize("harm", [cut_channels, break_links])
def test_a_write_survives_a_broken_connection(harm):
    with Side(seed=1) as writer, FarSide() as reader, ThreadPoolExecutor(1) as thread:
        write = thread.submit(writer.write, *slow_call(writer, reader, 2000))
        eventually(reader.has_begun)
        reader.run(harm)
        write.result()
        assert nothing_arrives(reader)
        reader.run(harm)
        write_and_check(writer, reader, [0], [0], SIZE)


@pytest.mark.parametrize("who", ["writer", "reader"])
@pytest.mark.parametrize("how", ["unregister", "close"])
def test_withdrawing_a_buffer_ends_the_writes_that_use_it(who, how):
    with Side(seed=1) as writer, FarSide() as reader, ThreadPoolExecutor(1) as thread:
        write = thread.submit(writer.write, *slow_call(writer, reader), timeout=NEVER_S)
        eventually(reader.has_begun)
        side = writer if who == "writer" else reader
        side.unregister(0) if how == "unregister" else side.close()
        if who == "writer":
            writer.fill(0xEE)
        assert isinstance(write.exception(), TransferError)
        assert 0xEEEEEEEEEEEEEEEE not in reader.contents().view(np.uint64)
        assert nothing_arrives(reader)


def test_a_long_write_outlasts_many_changes_of_its_regions():
    pools = ["private"] * 12
    with Side(pools, seed=1) as writer, FarSide(pools) as reader, ThreadPoolExecutor(1) as thread:
        write = thread.submit(writer.write, *slow_call(writer, reader, 2000), timeout=NEVER_S)
        eventually(reader.has_begun)
        for number in range(1, len(pools)):
            for side in writer, reader:
                side.unregister(number)
                time.sleep(0.05)
        write.result()


def test_a_write_never_reaches_a_successor_on_the_same_port(monkeypatch):
    with Side(seed=1) as writer:
        port = free_port()
        monkeypatch.setenv("KVFABRIC_DATA_PORTS", f"{port}-{port}")
        with Side(transport="shm") as first:
            write_and_check(writer, first, [0], [0], 4096)
        with Side(transport="shm") as second:
            assert Address.parse(second.address()).port == Address.parse(first.address()).port
            _, *columns = call_for(writer, second, [0], [0], 4096)
            with pytest.raises(TransferError, match="another engine has its port"):
                writer.write(first.address(), *columns)
            assert second.is_zero()


def test_a_request_that_was_changed_on_its_way_is_not_read(caplog):
    with Side(seed=1) as writer, Side() as reader:
        write_and_check(writer, reader, [0], [0], 4096)
        reader.fill(0)
        (channel,) = writer.engine._writer._idle[reader.address()]
        channel.socket.sendall(bytes(1000))
        eventually(lambda: "fails authentication" in caplog.text)
        assert reader.is_zero()


def test_a_port_that_says_nothing_costs_only_the_timeout():
    with Side() as writer, socket.create_server(("127.0.0.1", 0)) as silent:
        address = str(Address.new(*silent.getsockname()))
        with pytest.raises(TransferTimeout):
            writer.write(address, [], [], [], timeout=0.2)
