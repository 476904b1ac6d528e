"""The control sockets: a long queue, batches and strangers."""

import asyncio
import contextlib
import subprocess
import sys
import time

import msgpack
import pytest
import zmq
import zmq.asyncio
from zmq.utils import z85

from kvfabric.base.net import listen, split_address
from kvfabric.base.secret import derive_key
from kvfabric.control import channel
from kvfabric.control.channel import DealerSocket, RouterSocket
from kvfabric.control.routing import Cancel
from tests.support import eventually, until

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


async def test_whoever_knows_only_the_servers_public_key_is_not_admitted(monkeypatch):
    secret = "the secret of this cluster"
    monkeypatch.setenv("KVFABRIC_SECRET", secret)
    router = RouterSocket(listen("127.0.0.1", 0))
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.curve_serverkey = zmq.curve_public(z85.encode(derive_key(secret, "zeromq")))
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            stranger.connect(f"tcp://{router.address}")
            frame = msgpack.packb([3, {"type": "Cancel", "job": "the stranger's"}])
            with contextlib.suppress(zmq.Again):  # Once it has been refused, it could never send.
                await stranger.send(frame, zmq.DONTWAIT)
            await asyncio.wait_for(refusals.recv_multipart(), 20)
            stranger.disable_monitor()
    member = DealerSocket(router.address, "member")
    member.send(Cancel("the member's"))
    assert await anext(aiter(router)) == (b"member", Cancel("the member's"))
    member.close()
    router.close()


async def test_a_served_socket_outlives_a_failing_handler_and_shares_its_loop(router, monkeypatch):
    monkeypatch.setattr(channel, "TURN_S", 0.001)
    dealer, jobs, turns = DealerSocket(router.address, "name"), [], []

    def handle(sender, message):
        jobs.append(message.job)
        time.sleep(0.002)
        asyncio.get_running_loop().call_soon(lambda: turns.append(len(jobs)))
        if message.job == "0":
            raise ValueError

    for number in range(20):
        dealer.send(Cancel(str(number)))
    router.serve(handle)
    await until(lambda: len(jobs) == 20)
    dealer.close()
    assert jobs == list(map(str, range(20)))
    assert turns[:10] == list(range(1, 11))


async def test_a_frame_that_goes_with_its_connection_ends_nobodys_listening():
    first = RouterSocket(listen("127.0.0.1", 0))
    dealer = DealerSocket(first.address, "name", waits_for_peer=False)
    listening = asyncio.ensure_future(anext(aiter(dealer)))

    async def greet(router, job):
        await until(dealer.takes_messages)
        dealer.send(Cancel("here"))
        sender, _ = await anext(aiter(router))
        router.send(sender, Cancel(job))

    await greet(first, "lost")
    eventually(dealer._is_readable)  # This blocks the loop, so the listener cannot read it.
    dealer.takes_messages()
    first.close()
    eventually(lambda: not dealer.takes_messages())
    second = RouterSocket(listen(*split_address(first.address)))
    await greet(second, "heard")
    assert await listening == Cancel("heard")
    dealer.close()
    second.close()
