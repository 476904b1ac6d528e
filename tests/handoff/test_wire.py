"""The wire as another MessagePack implementation sees it."""

import asyncio
import contextlib

import msgpack
import numpy as np
import pytest
import zmq
import zmq.asyncio
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfabric import KVAgent
from kvfabric.base.errors import ProtocolError
from kvfabric.control.channel import MAX_FRAME_BYTES
from kvfabric.control.frames import decode, encode
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Cancel

WANT = {"type": "Want", "ticket": "t", "reader": {"id": "r", "rank": 0, "ranks": 1}}


def test_a_message_is_a_version_and_a_tagged_map():
    assert msgpack.unpackb(encode(Cancel("job"))) == [3, {"type": "Cancel", "job": "job"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([1, {"type": "Cancel", "job": "j"}], "version 1"),
        ([2, {"type": "Cancel", "job": "j"}], "version 2.* in the peer"),
        ([4, {"type": "Cancel", "job": "j"}], "version 4.* in this process"),
        ([3, {"type": "Cancel", "job": 5}], "Expected `str`"),
        ([3, {"type": "Exec"}], "Exec"),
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
        messages = decode(frame[:at] + noise + frame[at + len(noise) :])
        assert all(message.__struct_config__.tag for message in messages)


@pytest.fixture
def ticket():
    with KVAgent([np.zeros((4, 8))], block_axis=0, transport="tcp") as agent:
        yield Ticket.decode(agent.ticket("t"))


async def check_that_it_answers(peer, ticket):
    want = WANT | {"incarnation": ticket.incarnation, "needs_shards": False}
    await peer.send(msgpack.packb([3, want]))
    answer = msgpack.unpackb(await peer.recv())
    assert answer == [3, {"type": "Waiting", "ticket": "t", "expected": False}]


async def test_a_producer_outlives_garbage(ticket):
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as peer:
        peer.connect(f"tcp://{ticket.address}")
        for garbage in (b"", b"\xc1", b"\x92\x03" + b"\x91" * 100_000, msgpack.packb([3, WANT])):
            await peer.send(garbage)
        await check_that_it_answers(peer, ticket)


async def test_a_huge_frame_is_refused_by_its_length_alone(ticket):
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as peer:
        peer.linger = 0
        with peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
            peer.connect(f"tcp://{ticket.address}")
            await peer.send(bytes(MAX_FRAME_BYTES + 1))
            await asyncio.wait_for(hang_ups.recv_multipart(), 20)
            peer.disable_monitor()
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as peer:
        peer.connect(f"tcp://{ticket.address}")
        await check_that_it_answers(peer, ticket)
