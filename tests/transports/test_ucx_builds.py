"""Choosing among builds of UCX, and believing only what UCX says of a lane."""

from pathlib import Path

import pytest

from kvfabric.transports import Endpoint, TransferError
from kvfabric.transports.lanes import nics, ucx, ucx_library
from kvfabric.transports.lanes.ucx_library import Abilities, abilities_of, load_ucx
from tests.support import kvfabric
from tests.transports.peer import Peer
from tests.transports.test_endpoint import SIZE, read_all

BUILDS = {
    "too old": Abilities((1, 13), True, True),
    "broken": None,
    "the vendor's": Abilities((1, 19), True, False),
    "the wheel's": Abilities((1, 22), False, True),
}


@pytest.mark.parametrize(
    ("has_nic", "has_gpu", "more", "chosen"),
    [
        (False, False, {}, "the wheel's"),
        (True, False, {}, "the vendor's"),
        (True, True, {}, "the vendor's"),
        (True, True, {"ours": Abilities((1, 22), True, True)}, "ours"),
    ],
)
def test_the_build_is_chosen_by_what_the_host_needs(monkeypatch, has_nic, has_gpu, more, chosen):
    builds = BUILDS | more
    monkeypatch.delenv("KVFABRIC_UCX_LIBRARY", raising=False)
    monkeypatch.setattr(ucx_library, "_is_loaded", lambda: False)
    monkeypatch.setattr(ucx_library, "_installed_builds", lambda: builds)
    monkeypatch.setattr(ucx_library, "abilities_of", builds.get)
    monkeypatch.setattr(ucx_library, "has_gpu", lambda: has_gpu)
    monkeypatch.setattr(nics, "rdma_ports", lambda: ["a port"] * has_nic)
    assert ucx_library._choose() == chosen


def test_a_build_is_asked_for_its_version(tmp_path):
    library = load_ucx()
    assert abilities_of(str(library.path)).version == library.version[:2]
    (tmp_path / "libucp.so.0").write_text("no library")
    assert abilities_of(str(tmp_path / "libucp.so.0")) is None


def test_a_host_with_an_active_port_and_no_verbs_says_so_at_once(monkeypatch, caplog):
    if load_ucx().has_module("ib"):
        pytest.skip("the UCX of this host has verbs")
    monkeypatch.setattr(nics, "rdma_ports", lambda: [nics.Port("mlx5_0:1", True, Path("/"))])
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_0:1,lo")
    with Endpoint() as endpoint:
        endpoint.register(bytearray(8))
    (warning,) = caplog.messages
    assert warning.startswith("RDMA IS OFF") and "`kvfabric install-ucx`" in warning


def test_a_lane_whose_gets_ucx_would_imitate_is_not_reported_as_that_lane(monkeypatch):
    monkeypatch.setitem(ucx._REAL_TRANSPORTS, "cma", {"rc_verbs"})
    with Peer("ucx:cma", SIZE) as peer, pytest.raises(TransferError, match=r"imitate it.* cma"):
        read_all(peer, "ucx:cma")


def test_an_install_that_fails_names_its_source(tmp_path):
    channel = (tmp_path / "no mirror").as_uri()
    done = kvfabric("install-ucx", "--channel", channel, env={"XDG_DATA_HOME": str(tmp_path)})
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: cannot install UCX from {channel}")


def test_a_rail_that_does_not_open_is_left_out(caplog):
    ucx.load_ucx()
    good, bad = ({"TLS": "tcp", "NET_DEVICES": name} for name in ("lo", "nosuch0"))
    assert ucx._usable((bad, good)) == (good,)
    assert "nosuch0" in caplog.text
