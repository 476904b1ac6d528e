"""--data-ports, and the variables that Kubernetes gives a pod."""

import contextlib

import numpy as np
import pytest

from kvfabric import KVAgent, KVFabricError
from kvfabric.base.errors import UsageError
from kvfabric.base.net import data_ports, listen, listen_for_peers, reserve_port
from kvfabric.transports import Endpoint
from tests.support import free_port, kvfabric
from tests.transports.peer import listening


@pytest.mark.parametrize("transport", ["auto", "ucx:tcp"])
def test_every_port_of_an_agent_lies_in_the_range(monkeypatch, transport):
    monkeypatch.setenv("KVFABRIC_DATA_PORTS", "19000-19099")
    before = listening()
    with contextlib.ExitStack() as stack:
        pools = np.arange(64.0).reshape(4, 16), np.zeros((4, 16))
        source, reader = (
            stack.enter_context(KVAgent([pool], block_axis=0, transport=transport, verify=True))
            for pool in pools
        )
        offer = source.offer([1])
        offer.ready()
        reader.load(offer.ticket, [0]).wait(30)
        opened = listening() - before
    assert np.array_equal(pools[1][0], pools[0][1])
    assert len(opened) > 4 and opened <= set(range(19000, 19100))


def test_a_full_range_is_named(monkeypatch):
    port = free_port()
    monkeypatch.setenv("KVFABRIC_DATA_PORTS", f"{port}-{port}")
    with listen_for_peers("127.0.0.1"), pytest.raises(UsageError, match="wider range"):
        listen_for_peers("127.0.0.1")


@pytest.mark.parametrize("given", ["9000", "9-1", "0-9", "1-70000", "a-b", "1-2-3"])
def test_what_is_no_range_is_refused(monkeypatch, given):
    monkeypatch.setenv("KVFABRIC_DATA_PORTS", given)
    with pytest.raises(UsageError, match="like 9000-9099"):
        data_ports()


def test_a_services_address_is_no_setting_but_a_wrong_port_is_still_refused():
    links = {"KVFABRIC_PORT": "tcp://10.96.0.7:8000", "KVFABRIC_CONTROL_PORT": "udp://[fd::7]:53"}
    assert "names no model" in kvfabric("router", "--model=,", env=links).stderr
    assert "--port" in kvfabric("router", "--model=,", env={"KVFABRIC_PORT": "eighty"}).stderr


def test_ucx_is_refused_a_range_that_is_too_narrow_for_it(monkeypatch):
    monkeypatch.setenv("KVFABRIC_DATA_PORTS", "19100-19139")
    with Endpoint("ucx:tcp") as endpoint, pytest.raises(KVFabricError, match="wider range"):
        region = endpoint.register(np.zeros(64))
        for _ in range(40):
            endpoint.connect(region.descriptor, region)


def test_servers_that_bind_later_are_never_told_the_same_port():
    ports = [reserve_port(listen("127.0.0.1", 0)) for _ in range(500)]
    assert len(set(ports)) == len(ports)
    listen("127.0.0.1", ports[0]).close()
