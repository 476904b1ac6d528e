"""What `up` starts for vLLM, with a stand-in for the processes."""

from types import SimpleNamespace
from unittest import mock

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.cli import cluster_options, status
from kvfabric.launch import commands, local
from kvfabric.launch.commands import Workers
from kvfabric.launch.launcher import Deployment
from kvfabric.launch.vllm_servers import parallelism_of
from kvfabric.router.options import RouterOptions
from kvfabric.worker.options import WorkerOptions

SPELLINGS = [
    ("--max-num-seqs 4 -dpp 29000 -dcp 2 --enable-expert-parallel", 1, 1),
    ("--tensor-parallel-size 2 --pipeline-parallel-size 3 --data-parallel-size 4", 24, 4),
    ("-tp 2 -pp=3 -dp 4 -pcp 2", 48, 4),
    ("--tensor_parallel_size=2 --data_parallel_size 2", 4, 2),
    ("--tensor-parallel 2 --pipeline 2", 4, 1),
    ("-tp 8 --tensor-parallel-size 2", 2, 1),
    ("-tp 2 -dp 4 -dpl 2", 4, 4),
    ("-tp 8 -pp 2 --nnodes 2", 8, 1),
]


@pytest.mark.parametrize(("arguments", "gpus", "ranks"), SPELLINGS)
def test_every_spelling_of_parallelism_is_counted(arguments, gpus, ranks):
    assert parallelism_of(arguments.split())[:2] == (gpus, ranks)


def test_vllms_own_file_is_read_and_its_flags_win(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text("tensor_parallel_size: 4\ndata-parallel-size: 2")
    assert parallelism_of(["-tp", "2", "--config", str(path)])[:2] == (4, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-tp two", "tensor-parallel-size.*whole number.*'two'"),
        ("-dp 0", "data-parallel-size.*from 1"),
        ("-pp", "pipeline-parallel-size.*expected one"),
        ("-dp 2 --data-parallel-rank 0", "cannot share a data-parallel group"),
        ("-dp 2 -dph", "cannot share a data-parallel group"),
        ("--config missing.yaml", "cannot read vLLM's --config missing.yaml"),
        ("--kv-transfer-config.kv_role kv_both", "sets vLLM's --kv-transfer-config itself"),
        ("-tp 16", "each decode server needs 16 GPUs.*has 8"),
    ],
)
def test_arguments_that_cannot_work_are_refused_before_anything_starts(launch, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        launch("", arguments)


@pytest.fixture
def launch(monkeypatch):
    """Make a launcher on eight GPUs. Its children only keep their commands."""

    def child(name, command, *_):
        return SimpleNamespace(
            name=name, command=command(), process=mock.Mock(), restart_if_crashed=mock.Mock()
        )

    def launch(prefill_args, decode_args, prefill=1, decode=1):
        by_pool = {"prefill": prefill_args.split(), "decode": decode_args.split()}
        workers = Workers(WorkerOptions("m"), "vllm", ["-tp", "1"], by_pool)
        return local.LocalLauncher(Deployment(workers, RouterOptions(), prefill, decode), print)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    monkeypatch.setattr(commands, "_vllm_program", lambda: ["vllm"])
    monkeypatch.setattr(local, "Child", child)
    monkeypatch.setattr(local, "stop", lambda *_: None)
    monkeypatch.setattr(local, "kill", lambda *_: None)
    return launch


def gpus_of(cluster):
    servers = {n: each for n, each in cluster._children.items() if n not in ("router", "cache")}
    return {
        name: each.command.environment["CUDA_VISIBLE_DEVICES"] for name, each in servers.items()
    }


def test_pools_that_differ_in_parallelism_get_gpus_of_their_own(launch):
    with launch("-tp 2 -pp 2", "-dp 2", decode=2) as cluster:
        assert gpus_of(cluster) == {"prefill-0": "0,1,2,3", "decode-0": "4,5", "decode-1": "6,7"}
        ranks = [f"decode-{server}-dp{rank}" for server in (0, 1) for rank in (0, 1)]
        assert cluster.names == ["prefill-0", *ranks]
        assert "--wait-for=5" in cluster._children["router"].command.arguments
        arguments = cluster._children["decode-0"].command.arguments
        assert arguments[-5:] == ["-tp", "1", "-dp", "2", f"--middleware={commands.GUARD}"]
        assert not any("gpu-memory" in argument for argument in arguments)


def test_a_frontend_that_would_answer_anyone_is_refused(launch, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(UsageError, match="Unset VLLM_USE_RUST_FRONTEND"):
        launch("", "")


def test_a_drained_server_keeps_its_gpus_until_it_has_ended(launch):
    with launch("-tp 2", "-dp 2", decode=2) as cluster:
        cluster._scale({"decode": 1})
        cluster._scale({"prefill": 2})
        assert gpus_of(cluster)["prefill-1"] == "6,7"
        cluster._maintain()
        cluster._scale({"decode": 2})
        assert gpus_of(cluster)["decode-2"] == "4,5"
        assert cluster.names[-2:] == ["decode-2-dp0", "decode-2-dp1"]


def test_servers_that_share_gpus_split_their_memory(launch):
    with launch("-tp 8", "-tp 2 -dp 2") as cluster:
        for name in ("prefill-0", "decode-0"):
            assert "--gpu-memory-utilization=0.425" in cluster._children[name].command.arguments


def test_scale_counts_servers_and_waits_for_each_of_their_ranks(monkeypatch, capsys):
    ids = ["decode-0-dp0", "decode-0-dp1", "decode-1-dp0", "decode-1-dp1"]
    workers = [{"id": each, "role": "decode"} for each in ids]
    router = mock.Mock()
    router.status.side_effect = [{"workers": workers[:count]} for count in (2, 3, 4)]
    monkeypatch.setattr(status, "RouterClient", lambda url: router)
    status.scale(decode=2)
    assert capsys.readouterr().out == "0 prefill and 4 decode workers.\n"


def test_only_a_size_that_the_user_gave_reaches_the_workers(tmp_path):
    options = cluster_options.worker_options(model="m", disk_cache=str(tmp_path), redis_size=7)
    variables = Workers(options).command("decode-0", "both", "127.0.0.1:1", "127.0.0.1").environment
    assert {name for name in variables if name.endswith("_SIZE")} == {"KVFABRIC_REDIS_SIZE"}
