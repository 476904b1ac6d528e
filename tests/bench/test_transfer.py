import json
import re
from importlib.util import find_spec

import numpy as np
import pytest

from kvfabric.bench.transfer import workload
from tests.e2e.processes import Command
from tests.support import eventually, free_port, kvfabric

SMALL = ["bench", "transfer", "--size", "4MiB", "--runs", 1]


def report(*arguments):
    done = kvfabric(*SMALL, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_each_lane_gets_a_verified_row_beside_its_limit(tmp_path):
    plot = tmp_path / "plot.png"
    result = report("--transport", "shm,tcp", "--page-size", "4KiB,1MiB", "--plot", plot)
    rows, (handoff,) = result["rows"], result["handoffs"]
    assert (handoff["name"], handoff["lane"], handoff["verified"]) == ("kvfabric", "shm:cma", True)
    assert handoff["idle_us"] > 0 < handoff["busy_us"] and handoff["idle_to_nixl"] is None
    names = {("shm", "mapped"), ("shm", "cma"), ("tcp", "tcp")}
    names |= {("limit", lane) for _, lane in names} | {("tcp", "tcp-encrypted")}
    assert {(row["name"], row["lane"], row["page_bytes"]) for row in rows} == {
        (*name, page) for name in names for page in (4096, 1 << 20)
    }
    assert all(row["verified"] and row["gb_per_s"] > 0 < row["cpu_s_per_gb"] for row in rows)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_whole_handoff_has_a_row_in_the_table_beside_nixls_if_that_is_installed():
    done = kvfabric(*SMALL, "--transport", "shm:mapped", "--page-size", "1MiB", "--peers", "nixl")
    table = done.stdout.partition("A whole handoff of 40 KiB in 80 layers")[2]
    ratios = r" +[\d.]+ +[\d.]+" if find_spec("nixl") else ""
    assert re.search(rf"kvfabric +shm:mapped +\d+ +\d+{ratios} +yes", table), done.stderr
    assert bool(re.search(r"nixl +same-host .* 1.00 +1.00 +yes", table)) == bool(ratios)


def test_a_peer_is_measured_or_named_as_missing():
    result = report("--transport", "tcp", "--page-size", "32KiB", "--peers", "mooncake")
    if find_spec("mooncake"):
        assert any(row["name"] == "mooncake" and row["verified"] for row in result["rows"])
    else:
        assert "pip install mooncake" in result["skipped"][0]["reason"]


def test_a_listening_side_serves_a_models_geometry(tiny_model):
    with Command("bench", "transfer", "--listen", "127.0.0.1:0") as listener:
        address = eventually(lambda: re.search(r"--connect (\S+)", listener.output()))[1]
        rows = report("--connect", address, "--model", tiny_model, "--tokens", 160)["rows"]
    assert {row["name"] for row in rows} == {"tcp", "ucx", "limit"}
    with open(f"{tiny_model}/config.json") as file:
        config = json.load(file)
    page = 16 * 2 * config["num_key_value_heads"] * config["head_dim"] * 4
    sizes = {(row["page_bytes"], row["total_bytes"], row["verified"]) for row in rows}
    assert sizes == {(page, page * 10 * config["num_hidden_layers"], True)}


def test_one_wrong_byte_fails_verification():
    source, remote, local = np.empty(1 << 16, np.uint8), np.array([3, 9]), np.array([1, 0])
    workload.fill(source)
    target = np.zeros_like(source)
    target.reshape(16, -1)[local] = source.reshape(16, -1)[remote]
    assert workload.holds(target, 4096, remote, local)
    target[4097] ^= 1
    assert not workload.holds(target, 4096, remote, local)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--transport", "pigeon"], 2, "no transport 'pigeon'"),
        (["--page-size", "8MiB"], 2, "must hold from 1"),
        (["--page-size", "big"], 2, "not a size"),
        (["--peers", "nobody"], 2, "unknown peer"),
        (["--size", "900TiB", "--page-size", "1GiB"], 2, "more than is free"),
        (["--plot", "plot.txt"], 2, "must end in"),
        (["--connect", f"127.0.0.1:{free_port()}"], 1, "nothing listens"),
    ],
    ids=range(7),
)
def test_wrong_use_names_its_cause(arguments, status, cause):
    done = kvfabric(*SMALL, *arguments)
    assert done.returncode == status
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
