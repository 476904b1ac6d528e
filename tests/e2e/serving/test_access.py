"""A router without API keys. tests/kubernetes walks it from beyond loopback."""

import asyncio
import socket

import httpx
import pytest

from kvfabric.base.net import split_address
from tests.router.walk import OPEN_TO_LINKS, Planted, walk
from tests.router.workers import FakeWorker

OPEN = ["CLIENTS", "SCRAPERS"]


@pytest.fixture
def planted(cluster):
    yield Planted(cluster.http, cluster.http, salt="the-salt-of-carol")
    cluster.cache.unpin(all=True)
    cluster.wait_until_idle()
    cluster.cache.clear(all=True, cache_salt="the-salt-of-carol")


@pytest.mark.parametrize(
    ("headers", "admitted"),
    [
        ({"x-forwarded-for": "127.0.0.1"}, OPEN),
        ({"host": "router.example:8000"}, OPEN),
        ({"host": "a.example:8000", "origin": "http://a.example:8000"}, []),
        ({"origin": "http://a.example"}, OPEN_TO_LINKS),
        ({"sec-fetch-site": "same-site"}, OPEN_TO_LINKS),
    ],
    ids=["a proxy", "a foreign Host", "a rebound page", "a foreign Origin", "another port's page"],
)
def test_no_other_caller_sees_or_changes_a_prompt(cluster, planted, headers, admitted):
    with httpx.Client(base_url=cluster.url, headers=headers, trust_env=False) as client:
        walk(planted, client, admitted)


def test_a_receipt_does_not_confirm_a_guess_even_on_loopback(cluster, planted):
    _, receipt, cached = cluster.complete(planted.prompt, cache_salt="the-salt-of-dave")
    assert (receipt["miss"], cached) == ("new", 0)


async def test_no_other_process_joins_a_cluster_that_was_given_no_secret(cluster):
    address = cluster.http.get("/status").json()["router"]
    stranger = FakeWorker(address, "decode-9", model=cluster.model)
    await asyncio.sleep(1)
    assert "decode-9" not in cluster.workers()
    await stranger.stop()
    with socket.create_connection(split_address(address), 5) as connection:
        connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03")  # how a ZeroMQ greeting begins
        assert b"CURVE" in connection.makefile("rb").read(64)
