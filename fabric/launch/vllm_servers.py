"""What the arguments of `vllm serve` mean to a launcher: its GPUs, its workers, its tokenizer."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.engines.vllm.flags import read_flags
from kvfabric.router.options import RouterOptions


class Parallelism(NamedTuple):
    """What one vLLM server needs on its own machine, and what it adds to the cluster."""

    gpus: int = 1
    data_parallel_size: int = 1
    is_on_ray: bool = False
    """Whether vLLM itself asks Ray for the GPUs, which may then be on other machines."""

    def worker_ids(self, server: str) -> list[str]:
        """Return the ids under which the server joins the router: one for each rank."""
        if self.data_parallel_size == 1:
            return [server]
        return [f"{server}-dp{rank}" for rank in range(self.data_parallel_size)]


def parallelism_of(arguments: Sequence[str]) -> Parallelism:
    """Count a server's GPUs and ranks. Raises UsageError for arguments that cannot work."""
    given = read_flags(arguments)

    def size(name: str, default: int = 1) -> int:
        text = getattr(given, name.replace("-", "_"))
        if text is not None and not (text.isdecimal() and int(text)):
            raise UsageError(f"vLLM's --{name} takes a whole number from 1, not {text!r}")
        return int(text or default)

    if given.split_group is not None:
        raise UsageError(
            "`up` gives all servers of a pool the same arguments, so they cannot share a "
            "data-parallel group. Give only --data-parallel-size, or start the servers yourself."
        )
    ranks = size("data-parallel-size")
    gpus_of_a_rank = 1
    for kind in ("tensor", "pipeline", "prefill-context"):
        gpus_of_a_rank *= size(f"{kind}-parallel-size")
    gpus = gpus_of_a_rank * ranks // size("nnodes")
    gpus = min(gpus, gpus_of_a_rank * size("data-parallel-size-local", ranks))
    is_on_ray = "ray" in (given.distributed_executor_backend, given.data_parallel_backend)
    return Parallelism(max(gpus, 1), ranks, is_on_ray)


def check_leaves_ours(arguments: Sequence[str]) -> None:
    """Refuse the flags that a launcher sets. vLLM lets those win over any in its `--config`."""
    given = read_flags(arguments, with_file=False)
    for name in ("host", "port", "kv_transfer_config", "uds"):
        if getattr(given, name) is not None:
            raise UsageError(f"kvfabric sets vLLM's --{name.replace('_', '-')} itself")


def share_tokenizer(
    routing: RouterOptions, arguments: Sequence[str]
) -> tuple[RouterOptions, list[str]]:
    """Return the router's options and vLLM's arguments, each with the other's tokenizer flags."""
    if routing.engine != "vllm":
        if routing.revision:
            raise UsageError("--revision needs --engine vllm. Or give --model a folder.")
        return routing, list(arguments)

    on_its_line = read_flags(arguments, with_file=False)
    added = []
    for name in ("tokenizer", "revision", "chat_template"):
        flag = "--" + name.replace("_", "-")
        ours, theirs = getattr(routing, name), getattr(on_its_line, name)
        if ours is not None and theirs not in (None, ours):
            raise UsageError(f"{flag} is {ours} for the router, but {theirs} for vLLM. Give one.")
        if ours is not None and theirs is None:
            added.append(f"{flag}={ours}")
    if routing.trust_remote_code and not on_its_line.trust_remote_code:
        added.append("--trust-remote-code")
    arguments = [*added, *arguments]
    vllms = read_flags(arguments)
    routing = dataclasses.replace(
        routing,
        tokenizer=vllms.tokenizer,
        revision=vllms.tokenizer_revision or vllms.revision,
        chat_template=vllms.chat_template,
        trust_remote_code=vllms.trust_remote_code,
    )
    return routing, arguments
