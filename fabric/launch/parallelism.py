"""Reading from the arguments of `vllm serve` how many GPUs it takes, and how many workers it is."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import yaml

from kvfabric.base.errors import UsageError, describe

_SIZES = {
    "--tensor-parallel-size": "-tp",
    "--pipeline-parallel-size": "-pp",
    "--prefill-context-parallel-size": "-pcp",
    "--data-parallel-size": "-dp",
    "--data-parallel-size-local": "-dpl",
    "--nnodes": "-n",
}
# With these, several servers share one data-parallel group, and each needs arguments of its own.
_SPLIT_GROUP = {
    "--data-parallel-rank": "-dpn",
    "--data-parallel-start-rank": "-dpr",
    "--data-parallel-hybrid-lb": "-dph",
    "--data-parallel-external-lb": "-dpe",
    "--data-parallel-multi-port-external-lb": "-dpm",
}


class Parallelism(NamedTuple):
    """Says what one vLLM server needs on its own machine, and what it adds to the cluster."""

    gpus: int = 1
    data_parallel_size: int = 1
    is_on_ray: bool = False
    """Whether vLLM itself asks Ray for the GPUs, which may then be on other machines."""

    def worker_ids(self, server: str) -> list[str]:
        """Return the ids under which the server joins the router: one for each rank."""
        if self.data_parallel_size == 1:
            return [server]
        return [f"{server}-dp{rank}" for rank in range(self.data_parallel_size)]


class _Parser(argparse.ArgumentParser):
    """Knows only the flags that matter here. As vLLM's does, it takes the last, and prefixes."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        for flag, short in _SIZES.items():
            self.add_argument(flag, short, type=_size)
        for flag, short in _SPLIT_GROUP.items():
            self.add_argument(flag, short, dest="split_group", nargs="?", const="")
        self.add_argument("--distributed-executor-backend")
        self.add_argument("--data-parallel-backend", "-dpb")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"in vLLM's arguments, {message}")


def parallelism_of(arguments: Sequence[str]) -> Parallelism:
    """Read the arguments, and the YAML file that their `--config` names. Raises UsageError."""
    words = [_with_dashes(word) for word in [*_from_config(arguments), *arguments]]
    given, _ = _Parser().parse_known_args(words)
    if given.split_group is not None:
        raise UsageError(
            "`up` gives all servers of a pool the same arguments, so they cannot share a "
            "data-parallel group. Give only --data-parallel-size, or start the servers yourself."
        )
    ranks = given.data_parallel_size or 1
    gpus_of_a_rank = 1
    for size in ("tensor", "pipeline", "prefill_context"):
        gpus_of_a_rank *= getattr(given, f"{size}_parallel_size") or 1
    gpus = gpus_of_a_rank * ranks // (given.nnodes or 1)
    if given.data_parallel_size_local:
        gpus = min(gpus, gpus_of_a_rank * given.data_parallel_size_local)
    is_on_ray = "ray" in (given.distributed_executor_backend, given.data_parallel_backend)
    return Parallelism(max(gpus, 1), ranks, is_on_ray)


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it takes a whole number from 1, not {text!r}")
    return int(text)


def _with_dashes(word: str) -> str:
    """vLLM takes underscores for dashes in the name of a flag."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _from_config(arguments: Sequence[str]) -> list[str]:
    if "--config" not in arguments[:-1]:
        return []
    path = Path(arguments[arguments.index("--config") + 1])
    try:
        values = dict(yaml.safe_load(path.read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read vLLM's --config {path}: {describe(error)}") from None
    return [f"--{key}={value}" for key, value in values.items() if value is not False]
