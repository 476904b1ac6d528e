"""What `doctor` finds of GPUDirect's needs, on a host that is made of files."""

import pytest

from kvfabric.doctor import gpudirect
from kvfabric.transports.lanes import nics

SWITCH = "sys/devices/pci0000:16/0000:16:01.0/0000:17:00.0"


@pytest.fixture
def host(tmp_path, monkeypatch):
    def write(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    def plug(place, link, **files):
        for name, text in files.items():
            write(f"{place}/{name}", f"{text}\n")
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / place)

    for name, place, rate in [("mlx5_0", f"{SWITCH}/0000:18:00.0", 400), ("slow", "sys/x", 2.5)]:
        plug(place, f"sys/class/infiniband/{name}/device", numa_node=0)
        write(f"sys/class/infiniband/{name}/ports/1/state", "4: ACTIVE\n")
        write(f"sys/class/infiniband/{name}/ports/1/rate", f"{rate} Gb/sec (4X)\n")
    gpu = {"vendor": "0x10de", "class": "0x030200"}
    for name, place, node in [
        ("near", f"{SWITCH}/0000:19:00.0", 0),
        ("apart", "sys/devices/pci0000:16/0000:16:02.0", 0),
        ("far", "sys/devices/pci0000:97/0000:97:01.0", 1),
    ]:
        plug(place, f"sys/bus/pci/devices/{name}", numa_node=node, **gpu)
    monkeypatch.setattr(nics, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(gpudirect, "ROOT", tmp_path)
    return write


def checks():
    return {check.name: (check.passes, check.detail) for check in gpudirect.check_host()}


def test_each_gpu_is_placed_beside_its_nearest_fast_port(host):
    found = checks()
    assert found["ports"] == (True, "mlx5_0:1 400 Gbit/s, slow:1 2.5 Gbit/s")
    assert found["GPU near"] == (True, "it and mlx5_0:1 are under one PCIe switch")
    for name, words in [("GPU apart", "on one NUMA node"), ("GPU far", "on different NUMA nodes")]:
        assert not found[name][0] and f"mlx5_0:1 are {words}" in found[name][1]


@pytest.mark.parametrize(
    ("path", "text", "need", "detail"),
    [
        ("sys/module/nvidia_peermem/version", "", "GPU memory", "through peermem"),
        ("proc/driver/nvidia/version", "NVIDIA UNIX Open Kernel Module", "GPU memory", "dma-buf"),
        ("dev/infiniband/uverbs0", "", "devices", "can be opened"),
    ],
)
def test_a_need_is_met_once_its_file_is_there(host, path, text, need, detail):
    assert not checks()[need][0]
    host(path, text)
    assert checks()[need][0] and detail in checks()[need][1]


def test_a_low_memlock_limit_is_named(host, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda kind: (8 << 20, 8 << 20))
    assert not checks()["memlock"][0] and "8 MiB" in checks()["memlock"][1]
