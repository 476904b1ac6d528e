"""The wire as another MessagePack implementation sees it."""

import asyncio
import contextlib

import msgpack
import pytest
import zmq
import zmq.asyncio
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfabric.base.errors import ProtocolError
from kvfabric.control.channel import MAX_FRAME_BYTES
from kvfabric.control.messages import Cancel, decode, encode
from kvfabric.handoff.lender import Lender

WANT = {"type": "Want", "ticket": "t", "incarnation": "life", "reader": "0", "readers": 1}


def test_a_message_is_a_version_and_a_tagged_map():
    assert msgpack.unpackb(encode(Cancel("job"))) == [1, {"type": "Cancel", "job": "job"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([2, {"type": "Cancel", "job": "j"}], "version 2"),
        ([1, {"type": "Cancel", "job": 5}], "Expected `str`"),
        ([1, {"type": "Exec"}], "Exec"),
    ],
)
def test_a_wrong_message_is_refused_with_the_cause(content, cause):
    with pytest.raises(ProtocolError, match=cause):
        decode(msgpack.packb(content))


@settings(derandomize=True, database=None, max_examples=500)
@given(st.binary(max_size=40), st.integers(0, 30))
def test_damaged_frames_decode_or_raise_our_error(noise, at):
    frame = encode(Cancel("job"))
    with contextlib.suppress(ProtocolError):
        assert decode(frame[:at] + noise + frame[at + len(noise) :]).__struct_config__.tag


async def test_a_lender_outlives_garbage():
    lender = Lender("127.0.0.1", "life", [])
    task = asyncio.create_task(lender.run())
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as peer:
        peer.connect(f"tcp://{lender.address}")
        for garbage in (b"", b"\xc1", b"\x92\x01" + b"\x91" * 100_000, msgpack.packb([1, WANT])):
            await peer.send(garbage)
        await peer.send(msgpack.packb([1, WANT | {"needs_shards": False}]))
        answer = msgpack.unpackb(await peer.recv())
    task.cancel()
    assert answer == [1, {"type": "Waiting", "ticket": "t", "expected": False}]


async def test_a_huge_frame_is_refused_by_its_length_alone():
    lender = Lender("127.0.0.1", "life", [])
    task = asyncio.create_task(lender.run())
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as peer:
        peer.linger = 0
        with peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
            peer.connect(f"tcp://{lender.address}")
            await peer.send(bytes(MAX_FRAME_BYTES + 1))
            await asyncio.wait_for(hang_ups.recv_multipart(), 20)
            peer.disable_monitor()
    assert not task.done()
    task.cancel()
