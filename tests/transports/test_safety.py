"""Encryption, checksums, and the TCP framing under bytes that make no sense."""

import contextlib
import socket
import struct
import threading

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nacl import bindings as sodium

from kvfabric import KVAgent
from kvfabric.transports import Endpoint, Spans, TransferError, UsageError
from kvfabric.transports.lanes import encrypted, tcp
from kvfabric.transports.lanes.sockets import receive_exactly, shut_down
from kvfabric.transports.region import decode_descriptor
from tests.transports.peer import pattern, pool_of
from tests.transports.test_endpoint import request

SIZE = 1 << 20
WHOLE = Spans(0, 0, SIZE)


def address_in(descriptor, route):
    return msgspec.msgpack.decode(
        decode_descriptor(descriptor).addresses[route], type=tcp.TcpAddress
    )


class Tap:
    """Stands between a reader and its peer. It can flip a bit in the middle of each answer."""

    def __init__(self, descriptor, route):
        self.seen, self.flips = bytearray(), False
        self._peer, self._door = (
            address_in(descriptor, route),
            socket.create_server(("127.0.0.1", 0)),
        )
        ours = msgspec.structs.replace(self._peer, port=self._door.getsockname()[1])
        content = decode_descriptor(descriptor)
        content.addresses[route] = msgspec.msgpack.encode(ours)
        self.descriptor = msgspec.msgpack.encode(content)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError), self._door:
            while reader := self._door.accept()[0]:
                peer = socket.create_connection((self._peer.host, self._peer.port))
                for ends in ((reader, peer), (peer, reader)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := bytearray(source.recv(1 << 16)):
                self.seen += data
                if self.flips and len(data) > 10_000:
                    data[len(data) // 2] ^= 1
                target.sendall(data)
        shut_down(target)

    def close(self):
        shut_down(self._door)


@contextlib.contextmanager
def tapped(route, **options):
    target = np.zeros(SIZE, np.uint8)
    with Endpoint(route, **options) as theirs, Endpoint(route, **options) as ours:
        descriptor = theirs.register(pattern(SIZE).copy()).descriptor
        with contextlib.closing(Tap(descriptor, route)) as tap:
            yield tap, ours.connect(tap.descriptor, ours.register(target)), target


@pytest.mark.parametrize(("lane", "is_plain"), [("tcp", True), ("tcp-encrypted", False)])
def test_only_the_plain_lane_shows_its_bytes(lane, is_plain):
    with tapped(f"tcp:{lane}") as (tap, connection, target):
        connection.read(WHOLE).wait()
    assert np.array_equal(target, pattern(SIZE))
    assert (pattern(SIZE)[8:24].tobytes() in tap.seen) == is_plain


@pytest.mark.parametrize(
    ("route", "verify", "cause"),
    [("tcp:tcp-encrypted", False, "authentication"), ("tcp:tcp", True, "checksum")],
)
def test_a_bit_flipped_on_the_way_fails_the_read(route, verify, cause):
    with tapped(route, verify=verify) as (tap, connection, _):
        tap.flips = True
        with pytest.raises(TransferError, match=cause):
            connection.read(WHOLE).wait()


@pytest.mark.parametrize(
    ("route", "device"),
    [("shm:mapped", "shared"), ("shm:cma", "private"), ("ucx:tcp", "private"), ("tcp", "emulated")],
)
def test_checksums_agree_on_any_lane(route, device):
    target, order = np.zeros(SIZE, np.uint8), np.random.default_rng(0).permutation(256)
    with Endpoint(route, verify=True) as theirs, Endpoint(route, verify=True) as ours:
        descriptor = theirs.register(pool_of(pattern(SIZE), device)).descriptor
        connection = ours.connect(descriptor, ours.register(target))
        connection.read(Spans(order * 4096, np.arange(256) * 4096, 4096)).wait()
    assert np.array_equal(target.reshape(256, -1), pattern(SIZE).reshape(256, -1)[order])


def test_a_peer_without_checksums_is_refused():
    with Endpoint("tcp") as theirs, Endpoint("tcp", verify=True) as ours:
        descriptor = theirs.register(bytearray(8)).descriptor
        with pytest.raises(TransferError, match="--verify too"):
            ours.connect(descriptor, ours.register(bytearray(8)))


def test_encrypt_serves_no_lane_that_would_leave_the_host_in_the_clear():
    with Endpoint(encrypt=True) as endpoint:
        routes = decode_descriptor(endpoint.register(bytearray(8)).descriptor).addresses
    assert {route.partition(":")[2] for route in routes} == {"cma", "tcp-encrypted"}
    with pytest.raises(UsageError, match="no lane that --encrypt allows"):
        Endpoint("ucx:tcp", encrypt=True)


@pytest.mark.parametrize(("lane", "token"), [("tcp", "token"), ("tcp-encrypted", "hidden_token")])
def test_a_reader_without_the_regions_token_gets_nothing(lane, token):
    with Endpoint("tcp") as theirs:
        address = address_in(theirs.register(bytearray(8)).descriptor, f"tcp:{lane}")
        with pytest.raises(TransferError, match="does not know the region"):
            tcp.dial(msgspec.structs.replace(address, **{token: bytes(16)}), 10)


def test_a_greeting_that_was_overheard_opens_no_second_connection():
    with Endpoint("tcp:tcp-encrypted") as theirs:
        descriptor = theirs.register(bytearray(8)).descriptor
        address = address_in(descriptor, "tcp:tcp-encrypted")
        with contextlib.closing(Tap(descriptor, "tcp:tcp-encrypted")) as tap:
            tcp.dial(address_in(tap.descriptor, "tcp:tcp-encrypted"), 10).close()
        with socket.create_connection((address.host, address.port), 10) as again:
            again.sendall(tap.seen[:16] + tap.seen[32:48])  # The challenge lies between the two.
            assert len(again.recv(17, socket.MSG_WAITALL)) == 16
            assert again.recv(1) == b""


def damaged(data):
    """Yields it with each bit flipped, with each byte left out, and cut short at each byte."""
    for at in range(len(data)):
        yield from (data[:at], data[:at] + data[at + 1 :])
        for bit in range(8):
            yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


@pytest.mark.parametrize("device", ["shared", "emulated"])
def test_no_damaged_descriptor_is_accepted_on_any_lane(device):
    with Endpoint("auto,ucx", verify=True) as endpoint:
        region = endpoint.register(pool_of(pattern(4096), device))
        for descriptor in damaged(region.descriptor):
            with pytest.raises(UsageError, match="not a region's descriptor"):
                endpoint.connect(descriptor, region)


def test_no_damaged_handshake_is_accepted():
    with KVAgent([np.zeros((4, 8))], block_axis=0, transport="shm") as agent:
        for handshake in damaged(agent.handshake):
            with pytest.raises(UsageError, match="not an agent's handshake"):
                KVAgent.for_ranks([handshake])


def as_the_last_release(descriptor):
    """It had no checksum and no hidden tokens. So this is also all that its readers take in."""

    def without(value):
        if not isinstance(value, dict):
            return value
        return {k: without(v) for k, v in value.items() if k not in ("checksum", "hidden_token")}

    fields = without(msgspec.msgpack.decode(descriptor))
    for route, address in fields["addresses"].items():
        fields["addresses"][route] = msgspec.msgpack.encode(
            without(msgspec.msgpack.decode(address))
        )
    return msgspec.msgpack.encode(fields)


def test_the_last_releases_rings_checksums_and_greetings_still_work():
    target = np.zeros(SIZE, np.uint8)
    with Endpoint("tcp:tcp-encrypted", verify=True) as endpoint:
        source = endpoint.register(pool_of(pattern(SIZE), "emulated"))
        descriptor = as_the_last_release(source.descriptor)
        endpoint.connect(descriptor, endpoint.register(target)).read(WHOLE).wait()
    assert np.array_equal(target, pattern(SIZE))


NUMBERS = st.integers(0, 2 * SIZE) | st.integers(0, 2**64 - 1) | st.sampled_from([SIZE, 2**63])
REQUESTS = st.lists(st.tuples(NUMBERS, NUMBERS), max_size=4).map(lambda spans: request(*spans))
FRAMES = st.binary(max_size=80).map(lambda data: bytes(32) + struct.pack("<Q", 1) + data)


@pytest.mark.parametrize("route", ["tcp:tcp", "tcp:tcp-encrypted"])
def test_no_request_gets_a_byte_from_outside_the_region_or_stops_the_server(route):
    whole, target = np.full(3 * SIZE, 0xEE, np.uint8), np.ones(SIZE, np.uint8)
    whole[SIZE : 2 * SIZE] = 0

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(st.lists(REQUESTS | FRAMES | st.binary(max_size=40), max_size=3))
    def send(pieces):
        with (
            tcp.dial(address_in(descriptor, route), 10) as connection,
            contextlib.suppress(OSError),
        ):
            connection.sendall(b"".join(pieces))
            connection.shutdown(socket.SHUT_WR)
            while answer := connection.recv(SIZE):
                assert b"\xee" * 4 not in answer

    with Endpoint(route) as theirs, Endpoint(route) as ours:
        descriptor = theirs.register(whole[SIZE : 2 * SIZE]).descriptor
        send()
        ours.connect(descriptor, ours.register(target)).read(WHOLE).wait()
    assert not target.any()


@contextlib.contextmanager
def keyed_reader(descriptor):
    """Speaks the encrypted lane by hand. Its first request and reply are each record number 1."""
    address, nonce = address_in(descriptor, "tcp:tcp-encrypted"), (1).to_bytes(16, "little")

    def ask(offset, length):
        extent = struct.pack("<QQ", offset, length)
        record = sodium.crypto_aead_aegis128l_encrypt(extent, None, nonce, keys[:16])
        connection.sendall(struct.pack("<Q", 1) + record)
        reply = bytes(receive_exactly(connection, min(length, 4096) + 32))
        return sodium.crypto_aead_aegis128l_decrypt(reply, None, nonce, keys[16:])

    with tcp.dial(address, 10) as connection:
        keys = encrypted.agree([connection], address.key, serves=False).keys
        yield ask


@pytest.mark.parametrize("span", [(SIZE - 7, 8), (SIZE + 1, 0), (8, 2**64 - 8), (2**64 - 8, 16)])
def test_even_a_reader_with_the_key_can_neither_replay_nor_read_outside_the_region(span):
    with Endpoint("tcp:tcp-encrypted") as theirs:
        descriptor = theirs.register(pattern(SIZE).copy()).descriptor
        with keyed_reader(descriptor) as ask, pytest.raises(ConnectionError):
            ask(*span)
        with keyed_reader(descriptor) as ask:
            assert ask(SIZE - 8, 8) == pattern(SIZE)[-8:].tobytes()
            with pytest.raises(ConnectionError):
                ask(SIZE - 8, 8)


def test_a_sealed_grid_cannot_be_passed_off_as_a_flat_list_of_as_many_words():
    with Endpoint("tcp:tcp-encrypted") as theirs:
        address = address_in(theirs.register(pattern(SIZE).copy()).descriptor, "tcp:tcp-encrypted")

        def is_answered(shape):
            """The request is sealed as one run of 8 bytes on an axis of three offsets."""
            with tcp.dial(address, 10) as connection:
                key = encrypted.agree([connection], address.key, serves=False).keys[:16]
                body, nonce = struct.pack("<6Q", 0, 8, 3, 8, 16, 8), struct.pack("<QQ", 1, 4)
                record = sodium.crypto_aead_aegis128l_encrypt(body, None, nonce, key)
                connection.sendall(struct.pack("<Q", shape) + record)
                return bool(connection.recv(1))

        assert is_answered(1 | 4 << 16)
        assert not is_answered(3)
