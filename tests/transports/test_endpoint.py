"""Choosing a lane, falling back, and what the servers do with bad requests."""

import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from kvfabric.transports import (
    Endpoint,
    LaneUnavailable,
    Spans,
    TransferError,
    UsageError,
    _core,
    allocate,
)
from kvfabric.transports.lanes import nics, tcp
from kvfabric.transports.lanes.shm import ShmTransport
from kvfabric.transports.lanes.ucx_library import Library
from kvfabric.transports.lanes.ucx_settings import settings_for
from kvfabric.transports.region import decode_descriptor
from tests.transports.peer import Peer, listening, own_ports, pattern

SIZE = 8 << 20
WHOLE = Spans(0, 0, SIZE)
SMAPS = Path("/proc/self/smaps")


def read_all(peer, transport="auto", **options):
    pool = np.zeros(SIZE, np.uint8)
    with Endpoint(transport, **options) as endpoint:
        connection = endpoint.connect(peer.descriptor, endpoint.register(pool))
        connection.read(WHOLE).wait()
    assert np.array_equal(pool, peer.contents)
    return connection


def test_a_listener_on_loopback_never_begins_with_pacing():
    with Endpoint("tcp:tcp") as endpoint:
        endpoint.register(np.zeros(8, np.uint8))
        listening = endpoint._transports["tcp"]._listeners["tcp"]._listening
        name = listening.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
        assert name.rstrip(b"\0") == b"reno"


def in_child(code, *arguments, env=None):
    """For what cannot be undone: a seccomp filter, or loading UCX."""
    preamble = "import sys; from tests.transports.test_endpoint import *\n"
    preamble += "from tests.transports.sandbox import forbid\n"
    command = [sys.executable, "-c", preamble + code, *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | (env or {})
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(("device", "lane"), [("shared", "mapped"), ("private", "cma")])
def test_auto_takes_the_fastest_lane(device, lane):
    with Peer("auto", SIZE, device=device) as peer:
        connection = read_all(peer)
    assert (connection.transport, connection.lane, connection.fallbacks) == ("shm", lane, [])


@pytest.mark.parametrize(
    ("secret", "choice", "options", "over_tcp"),
    [
        (None, "auto", {}, ["tcp:tcp", "tcp:tcp-encrypted"]),
        ("KVFABRIC_SECRET", "auto", {}, ["tcp:tcp-encrypted"]),
        ("KVFABRIC_LAUNCH_SECRET", "auto", {}, ["tcp:tcp-encrypted"]),
        ("KVFABRIC_SECRET", "shm, auto", {"require_lane": "tcp-encrypted"}, ["tcp:tcp-encrypted"]),
        ("KVFABRIC_SECRET", "auto", {"require_lane": "tcp"}, ["tcp:tcp"]),
        ("KVFABRIC_SECRET", "tcp", {}, ["tcp:tcp", "tcp:tcp-encrypted"]),
    ],
)
def test_with_a_secret_plain_tcp_must_be_named_and_ucx_has_no_port(
    monkeypatch, secret, choice, options, over_tcp
):
    if secret:
        monkeypatch.setenv(secret, "the secret of this cluster")
    before = listening()
    with Endpoint(choice, **options) as endpoint:
        region = endpoint.register(np.zeros(64))
        endpoint.connect(region.descriptor, region)
        assert listening() - before == own_ports(region.descriptor)
    assert [each for each in decode_descriptor(region.descriptor).addresses if ":tcp" in each] == (
        over_tcp
    )


def test_with_a_secret_auto_does_not_fall_back_to_a_peers_plain_lane(monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", "the secret of this cluster")
    with Endpoint("tcp:tcp,ucx:tcp") as theirs, Endpoint() as ours:
        descriptor = theirs.register(bytearray(8)).descriptor
        with pytest.raises(TransferError, match="tcp-encrypted: the peer offers tcp:tcp, ucx:tcp"):
            ours.connect(descriptor, ours.register(bytearray(8)))


def test_auto_falls_back_when_ptrace_rules_forbid_a_lane_and_says_so():
    output = in_child(
        """
with Peer("auto", SIZE, device="private") as peer:
    forbid("process_vm_readv")
    connection = read_all(peer)
    assert connection.lane == "tcp" and "SYS_PTRACE" in connection.fallbacks[0]
    with pytest.raises(TransferError, match="no lane as fast as cma"):
        read_all(peer, require_lane="cma")
"""
    )
    assert "falling back to tcp:tcp" in output


def test_auto_works_without_ucx_and_says_so():
    output = in_child(
        """
with Peer("tcp", SIZE) as peer:
    assert read_all(peer).transport == "tcp"
    with pytest.raises(LaneUnavailable, match="KVFABRIC_UCX_LIBRARY"):
        read_all(peer, "ucx")
""",
        env={"KVFABRIC_UCX_LIBRARY": "/nowhere"},
    )
    assert "no ucx:cma: KVFABRIC_UCX_LIBRARY is '/nowhere'" in output


@pytest.mark.parametrize("call", ["vmsplice", "splice"])
def test_tcp_copies_where_it_may_not_lend_pages(call):
    assert "tcp tcp-encrypted" in in_child(
        f"""
forbid("{call}")
with Peer("tcp", SIZE) as peer:
    print(read_all(peer).lane, read_all(peer, "tcp:tcp-encrypted").lane)
"""
    )


def huge_page_bytes():
    """How much of this process the kernel has been asked to fill with huge pages."""
    mappings = re.findall(r"^Size: +(\d+).*?^VmFlags:(.*?)$", SMAPS.read_text(), re.M | re.S)
    return sum(int(kib) << 10 for kib, flags in mappings if "hg" in flags.split())


def test_a_ucx_link_asks_for_no_huge_pages():
    """UCX would ask within malloc's heap, which then stays filled after the link has gone."""
    in_child(
        """
with Peer("ucx:tcp", SIZE) as peer, Endpoint("ucx:tcp") as endpoint:
    into = endpoint.register(np.ones(SIZE, np.uint8))
    before = huge_page_bytes()
    endpoint.connect(peer.descriptor, into).read(WHOLE).wait()
    assert huge_page_bytes() == before
"""
    )


def test_a_read_whose_lane_breaks_is_made_again_on_the_next(caplog):
    source, target = allocate(SIZE), np.zeros(SIZE, np.uint8)
    source[:] = pattern(SIZE)
    with Endpoint("shm,tcp") as theirs, Endpoint("shm,tcp") as ours:
        connection = ours.connect(theirs.register(source).descriptor, ours.register(target))
        assert connection.lane == "mapped"
        theirs._transports["shm"].close()
        read = connection.read(WHOLE)
        read.wait()
        assert (read.lane, read.retried, len(connection.fallbacks)) == ("tcp", True, 2)
    assert np.array_equal(target, source)
    assert "shm:mapped broke; reconnected over tcp:tcp" in caplog.text


def test_a_lane_that_cannot_read_its_peers_address_is_passed_over(monkeypatch):
    monkeypatch.setattr(ShmTransport, "connect", lambda self, address, *_: b"\x91".decode())
    with Endpoint("shm,tcp:tcp") as owner, Endpoint("shm,tcp:tcp") as reader:
        descriptor = owner.register(bytearray(8)).descriptor
        connection = reader.connect(descriptor, reader.register(bytearray(8)))
        assert connection.lane == "tcp" and "UnicodeDecodeError" in connection.fallbacks[0]


def test_a_required_lane_must_exist_and_work_here():
    with pytest.raises(UsageError, match="has no lane 'rdma'"):
        Endpoint("tcp", require_lane="rdma")
    with Endpoint(require_lane="cuda-ipc") as endpoint, pytest.raises(LaneUnavailable, match="GPU"):
        endpoint.register(bytearray(8))


@pytest.fixture
def one_nic(tmp_path, monkeypatch):
    (port := tmp_path / "class/infiniband/mlx5_0/ports/1").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    monkeypatch.setattr(nics, "SYSFS", tmp_path)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    (tmp_path / "ucx").mkdir()
    return port, Library(tmp_path / "libucp.so.0", (1, 22, 0))


def test_each_way_to_lose_rdma_is_named(one_nic, monkeypatch):
    port, library = one_nic

    def refusal(host="192.0.2.1"):
        with pytest.raises(LaneUnavailable) as caught:
            settings_for("rdma", host, None, lambda: library)
        return str(caught.value)

    assert "built without verbs" in refusal()
    assert "beyond loopback" in refusal("127.0.0.1")
    (library.path.parent / "ucx/libuct_ib.so.0").touch()
    assert settings_for("rdma", "192.0.2.1", None, lambda: library)["NET_DEVICES"] == "mlx5_0:1"
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_7:1")
    assert "names no active RDMA port of mlx5_0:1" in refusal()
    (port / "state").write_text("1: DOWN\n")
    assert "no RDMA port is active" in refusal()


def request(*extents, magic=0x3146564B, count=None):
    header = struct.pack("<II", magic, len(extents) if count is None else count)
    return header + b"".join(struct.pack("<QQ", *extent) for extent in extents)


@pytest.mark.parametrize(
    "data",
    [
        request((SIZE - 1, 2)),
        request((0, 8), (2**64 - 1, 2)),
        request((0, 8), magic=7),
        request(count=0),
        request(count=2**32 - 1),
    ],
)
def test_the_tcp_server_refuses_a_bad_request_and_goes_on(data):
    with Peer("tcp", SIZE) as peer:
        address = decode_descriptor(peer.descriptor).addresses["tcp:tcp"]
        with tcp.dial(msgspec.msgpack.decode(address, type=tcp.TcpAddress), 10) as connection:
            connection.sendall(data)
            try:
                answer = connection.recv(4096, socket.MSG_WAITALL)
            except ConnectionResetError:
                answer = b""
        assert answer in (b"", b"\2".ljust(64, b"\0"))
        read_all(peer, "tcp")


@pytest.mark.parametrize("route", ["tcp:tcp", "ucx:tcp", "shm:cma"])
def test_a_reader_that_lies_about_the_size_gets_nothing_from_outside(route):
    with Peer(route, SIZE) as peer, Endpoint(route) as endpoint:
        larger = msgspec.structs.replace(decode_descriptor(peer.descriptor), size=1 << 46)
        region = endpoint.register(np.zeros(SIZE, np.uint8))
        connection = endpoint.connect(msgspec.msgpack.encode(larger), region)
        with pytest.raises(TransferError):
            connection.read(Spans(1 << 45, 0, 64), timeout=10).wait()
        assert not region.memory.view().any()
        read_all(peer, route)


@pytest.mark.parametrize("instructions", ["avx512", "avx2", "sse2", "portable"])
def test_each_instruction_set_copies_the_same_bytes(instructions):
    if not _core.choose_copy(instructions):
        pytest.skip(f"this CPU has no {instructions}")
    try:
        rng, source, target = np.random.default_rng(0), allocate(SIZE), np.zeros(SIZE, np.uint8)
        source[:] = pattern(SIZE)
        local = np.arange(2000) * 4096 + rng.integers(0, 64, 2000)
        spans = Spans(rng.integers(0, SIZE - 4096, 2000), local, rng.integers(1, 4000, 2000))
        with Endpoint("shm:mapped") as endpoint:
            descriptor = endpoint.register(source).descriptor
            endpoint.connect(descriptor, endpoint.register(target)).read(spans).wait()
    finally:
        _core.choose_copy()
    expected = np.zeros(SIZE, np.uint8)
    for remote, local, length in spans.rows():
        expected[local : local + length] = source[remote : remote + length]
    assert np.array_equal(target, expected)
