"""A container's memory limit counts, in each way that a runtime shows its cgroups."""

from types import SimpleNamespace

import psutil
import pytest

from kvfabric.base import host_memory
from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import GIB, MIB
from kvfabric.transports import allocate

HOST = 500 * GIB


def v2(limit, held=GIB, cached=0):
    stat = f"active_anon {held // 2}\ninactive_anon {held // 2}\nactive_file {cached}"
    return {"memory.max": limit, "memory.stat": stat}


def v1(limit, held=GIB):
    stat = f"unevictable 0\nhierarchical_memory_limit {limit}\ntotal_unevictable {held}"
    return {"memory.stat": stat}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def contain(membership, cgroups):
        if membership is not None:
            (tmp_path / "membership").write_text(membership + "\n")
        for folder, files in cgroups.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / folder / name).write_text(f"{content}\n")

    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "MOUNT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    return contain


CASES = {
    "a container": ("0::/", {".": v2(8 * GIB)}, 7 * GIB),
    "weights in the page cache": ("0::/", {".": v2(8 * GIB, 2 * GIB, cached=6 * GIB)}, 6 * GIB),
    "a limit on the pod": ("0::/pod/c:1", {"pod": v2(4 * GIB), "pod/c:1": v2("max")}, 3 * GIB),
    "over its limit": ("0::/", {".": v2(GIB, 2 * GIB)}, 0),
    "a limit above the host's": ("0::/", {".": v2(2 * HOST)}, HOST),
    "no limit": ("0::/user.slice", {"user.slice": v2("max")}, HOST),
    "version 1": ("4:memory:/job\n0::/", {"memory/job": v1(8 * GIB, 2 * GIB)}, 6 * GIB),
    "version 1 in Docker": ("5:pids:/x\n4:memory:/docker/1f", {"memory": v1(8 * GIB)}, 7 * GIB),
    "a shared hierarchy": ("4:cpu,memory:/job", {"cpu,memory/job": v1(8 * GIB)}, 7 * GIB),
    "outside the namespace": ("0::/../other", {".": v2(8 * GIB)}, HOST),
    "no cgroups": (None, {}, HOST),
}


@pytest.mark.parametrize(("membership", "cgroups", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_decides(contain, membership, cgroups, expected):
    contain(membership, cgroups)
    assert host_memory.available_memory() == expected


def test_a_pool_past_the_limit_is_refused_before_it_is_touched(contain):
    contain("0::/", {".": v2(GIB + 4 * MIB)})
    with pytest.raises(UsageError, match="only 4 MiB is available"):
        allocate(8 * MIB)
