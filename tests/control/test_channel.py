"""A socket whose reader is far behind."""

import asyncio
import subprocess
import sys

import msgpack
import pytest
import zmq
import zmq.asyncio

from kvfabric.base.net import listen
from kvfabric.control.channel import DealerSocket, RouterSocket
from kvfabric.control.messages import Cancel

BACKLOG = 60_000
FLOOD = f"""
import os, sys, time, msgpack, zmq
peer = zmq.Context().socket(zmq.DEALER)
peer.sndhwm = 0
peer.connect("tcp://" + sys.argv[1])
for number in range({BACKLOG}):
    peer.send(msgpack.packb([3, {{"type": "Cancel", "job": str(number)}}]))
time.sleep(5.5)  # One of the router's heartbeats falls due meanwhile.
os.kill(os.getpid(), 9)
"""


@pytest.fixture
async def router():
    socket = RouterSocket(listen("127.0.0.1", 0))
    yield socket
    socket.close()


async def test_a_peer_that_dies_behind_a_long_queue_loses_nothing_and_aborts_nobody(router):
    subprocess.run([sys.executable, "-c", FLOOD, router.address])
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    counter = asyncio.create_task(count_turns())
    heard = aiter(router)
    jobs = [(await anext(heard))[1].job for _ in range(BACKLOG)]
    counter.cancel()
    assert jobs == list(map(str, range(BACKLOG)))
    assert 0 < turns < BACKLOG / 100


async def test_the_messages_of_one_turn_share_a_frame():
    with zmq.asyncio.Context.instance().socket(zmq.ROUTER) as peer:
        port = peer.bind_to_random_port("tcp://127.0.0.1")
        dealer = DealerSocket(f"127.0.0.1:{port}", "name")
        dealer.send_soon(Cancel("a"))
        dealer.send_soon(Cancel("b"))
        _, frame = await peer.recv_multipart()
        dealer.close()
    assert msgpack.unpackb(frame) == [3, *({"type": "Cancel", "job": job} for job in "ab")]


@pytest.mark.parametrize(("version", "age"), [(1, "too old"), (4, "too new")])
async def test_a_peer_of_another_version_is_told_so_in_its_own(router, version, age):
    listening = asyncio.ensure_future(anext(aiter(router)))
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as peer:
        peer.connect(f"tcp://{router.address}")
        await peer.send(msgpack.packb([version, {"type": "Report"}]))
        spoken, message = msgpack.unpackb(await peer.recv())
    listening.cancel()
    assert (spoken, message["type"]) == (version, "Rejected")
    assert age in message["reason"]
