"""Giving the router and vLLM the same tokenizer, whichever of them `up` was told it for."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import yaml

from kvfabric.base.errors import UsageError, describe

if TYPE_CHECKING:
    from kvfabric.router.options import RouterOptions

_WITH_VALUE = ("tokenizer", "revision", "chat_template")


def share_tokenizer(
    routing: "RouterOptions", engine_arguments: Sequence[str]
) -> tuple["RouterOptions", list[str]]:
    """Return the router's options and vLLM's arguments, each with the other's tokenizer flags."""
    if routing.engine != "vllm":
        if routing.revision:
            raise UsageError("--revision needs --engine vllm. Or give --model a folder.")
        return routing, list(engine_arguments)

    vllms = _read_vllms_flags(engine_arguments)
    added = []
    for name in _WITH_VALUE:
        flag = "--" + name.replace("_", "-")
        ours = getattr(routing, name)
        theirs = getattr(vllms, name)
        if ours is not None and theirs not in (None, ours):
            raise UsageError(f"{flag} is {ours} for the router, but {theirs} for vLLM. Give one.")
        if ours is not None and theirs is None:
            added.append(f"{flag}={ours}")
    if routing.trust_remote_code and not vllms.trust_remote_code:
        added.append("--trust-remote-code")
    routing = dataclasses.replace(
        routing,
        tokenizer=routing.tokenizer or vllms.tokenizer,
        revision=vllms.tokenizer_revision or routing.revision or vllms.revision,
        chat_template=routing.chat_template or vllms.chat_template,
        trust_remote_code=routing.trust_remote_code or vllms.trust_remote_code,
    )
    return routing, [*added, *engine_arguments]


def _read_vllms_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """vLLM takes each flag with underscores too. It is left to complain of a missing value."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in (*_WITH_VALUE, "tokenizer_revision"):
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, nargs="?")
    parser.add_argument("--trust-remote-code", "--trust_remote_code", action="store_true")
    try:
        return parser.parse_known_args(arguments)[0]
    except argparse.ArgumentError as error:
        raise UsageError(f"cannot read vLLM's arguments: {error}") from None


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
