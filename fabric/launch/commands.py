"""The command and environment that start a router, a worker or a host's cache."""

import dataclasses
import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.base.lifecycle import DRAIN_S
from kvfabric.base.net import data_ports, listen_for_peers, reserve_port
from kvfabric.base.secret import RUN_SECRET, run_secret
from kvfabric.base.settings import as_variables
from kvfabric.launch.vllm_servers import Parallelism, check_leaves_ours, parallelism_of
from kvfabric.router.options import RouterOptions
from kvfabric.worker.options import WorkerOptions

# -P: a folder named like one of our modules may lie in the user's working directory.
_KVFABRIC = [sys.executable, "-P", "-m", "kvfabric"]
_IN_TURN = [sys.executable, "-P", "-m", "kvfabric.launch.gpu_turns"]
_SHARED_GPU_MEMORY = 0.85
"""The servers on one GPU divide this part of its memory among them."""
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "both": "kv_both"}
GUARD = "kvfabric.engines.vllm.guard.Guard"
"""It comes last among vLLM's middlewares, and so sees each request first."""


class Command(NamedTuple):
    """A command line, with the environment variables to add for it."""

    arguments: list[str]
    environment: dict[str, str]
    """Options travel here because some hold passwords and anyone can read arguments."""


class GpuShare(NamedTuple):
    """The GPUs of one vLLM server, and the part of each one's memory that is its own."""

    gpus: Sequence[str]
    part: float


def router_command(models: Sequence[str], options: RouterOptions, flags: dict[str, Any]) -> Command:
    """Make the command of one router process."""
    flags = {"model": ",".join(models), "processes": 1, **flags}
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    variables = as_variables(options)
    if options.record_trace is not None:
        variables[RUN_SECRET] = run_secret()
    return Command([*_KVFABRIC, "router", *arguments], variables)


def pool_of(role: str) -> str:
    """Return the pool of a worker with this role. One that does both jobs is a decoder."""
    return "prefill" if role == "prefill" else "decode"


def thread_limits(count: int) -> dict[str, str]:
    """Return the variables that keep a process to about `count` compute threads."""
    return {
        "OMP_NUM_THREADS": str(max(count, 1)),
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each engine would take every core
    }


@dataclasses.dataclass(frozen=True)
class Workers:
    """The settings of a cluster's workers. The pools differ only in their engine's arguments."""

    options: WorkerOptions
    engine: str = "builtin"
    engine_arguments: Sequence[str] = ()
    pool_arguments: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """These come after `engine_arguments` for the pool that they are listed under, and so win."""

    def __post_init__(self) -> None:
        for arguments in map(self._arguments, ("prefill", "decode")):
            if arguments and self.engine != "vllm":
                raise UsageError(f"only --engine vllm takes more arguments: {arguments[0]}")
            check_leaves_ours(arguments)
        if self.engine == "vllm" and os.environ.get("VLLM_USE_RUST_FRONTEND") == "1":
            raise UsageError(
                "vLLM's Rust frontend takes no middleware, and so would answer anyone. "
                "Unset VLLM_USE_RUST_FRONTEND."
            )

    def parallelism(self, pool: str) -> Parallelism:
        """Return the GPUs and the ranks of one of the pool's servers. Raises UsageError."""
        return parallelism_of(self._arguments(pool))

    def _arguments(self, pool: str) -> list[str]:
        return [*self.engine_arguments, *self.pool_arguments.get(pool, ())]

    def command(
        self,
        name: str,
        role: str,
        router: str,
        host: str,
        slot: int = 0,
        share: GpuShare | None = None,
    ) -> Command:
        """Make one worker's command. `slot` numbers a machine's workers, to spread them out."""
        options = dataclasses.replace(self.options, host=host)
        variables = as_variables(options) | {"KVFABRIC_HOST": host}
        if self.engine == "vllm":
            arguments, for_vllm = self._vllm(name, role, router, options, slot, share)
            return Command(arguments, variables | for_vllm)
        flags = f"--id={name}", f"--role={role}", f"--router={router}", f"--slot={slot}"
        return Command([*_KVFABRIC, "worker", *flags], variables)

    def with_cache_named(self, name: str) -> "Workers":
        """Return the same workers, which attach to their host's cache of that name."""
        cache = dataclasses.replace(self.options.cache, cache_service=name)
        return dataclasses.replace(self, options=dataclasses.replace(self.options, cache=cache))

    def cache_command(self, workers: int, host: str) -> Command:
        """Make the command of the cache for a host with that many workers."""
        variables = as_variables(self.options) | {"KVFABRIC_HOST": host}
        return Command([*_KVFABRIC, "cache", "serve", f"--workers={workers}"], variables)

    def _vllm(
        self,
        name: str,
        role: str,
        router: str,
        options: WorkerOptions,
        slot: int,
        share: GpuShare | None,
    ) -> Command:
        # The server binds this later. Meanwhile other workers take theirs from the range's start.
        from_the_end = (data_ports() or range(0))[::-1][slot:]
        port = reserve_port(listen_for_peers(options.host, from_the_end))
        connector = {
            "kv_connector": "KVFabricConnector",
            "kv_role": _KV_ROLES[role],
            "kv_connector_extra_config": {"id": name, "router": router},
        }
        flags = {
            "host": options.host,
            "port": port,
            "kv-transfer-config": json.dumps(connector),
            "dtype": options.dtype,
            "kv-cache-memory-bytes": options.kv_memory,
            "max-model-len": options.max_model_len,
            "shutdown-timeout": int(DRAIN_S),
        }
        program = _vllm_program()
        variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": options.host}
        if share is not None:
            program = [*_IN_TURN, router, options.host, str(port), *program]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(share.gpus)
            if share.part < 1:
                flags["gpu-memory-utilization"] = f"{_SHARED_GPU_MEMORY * share.part:.3f}"
        ours = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        ours.append("--enable-scale-out")  # The router has requests rendered at those routes.
        theirs = self._arguments(pool_of(role))
        arguments = [*program, "serve", options.model, *ours, *theirs, f"--middleware={GUARD}"]
        return Command(arguments, variables)


def _vllm_program() -> list[str]:
    if find_spec("vllm"):
        return [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]
    program = shutil.which("vllm")
    if program:
        return [program]
    raise UsageError("--engine vllm needs vLLM. Install kvfabric into vLLM's environment.")
