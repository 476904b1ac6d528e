"""Compares a host's cache with LMCache's daemon and Mooncake Store, each under a real vLLM.

The model has Llama-3-8B's KV and almost no weights. The contenders take turns, and those that wait
are suspended. vLLM's metrics prove each hit, and each answer must be that of a plain vLLM. Run it
as `scripts/test-vllm --beside-caches`, with the names of some contenders if not all are wanted.
"""

import contextlib
import ctypes
import json
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from kvfabric.base.sizes import GIB, MIB
from kvfabric.launch.children import kill
from scripts.experiments.in_vllm import (
    WRONG,
    Contender,
    Figures,
    compare,
    loading,
    processes_of,
    random_model,
    signal_all,
)
from scripts.experiments.timing import timed
from tests.cache.engines import Service
from tests.e2e.processes import Command
from tests.engines.vllm.servers import BIN, Http, greedy
from tests.models import random_prompt
from tests.support import eventually, free_port

RUNS = 11
HIT_TOKENS, SAVED_TOKENS, BLOCK_TOKENS, TOKEN_BYTES = 2048, 512, 128, 128 << 10
TIER_BYTES = GIB + 256 * MIB
"""Nothing is evicted from this."""
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
PROMPT = random_prompt(HIT_TOKENS + 1, 0)
QUIET = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "PYTHONHASHSEED": "0"}
FAR = "another host"
_libc = ctypes.CDLL(None)


@dataclass
class Cache:
    """Says how a vLLM reaches one contender, and which processes that needs beside it."""

    connector: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    daemons: list[Command] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    program: str = "vllm.entrypoints.cli.main"
    module: str | None = None
    """The connector's, if it is not the one that vLLM knows by that name."""


class Bed:
    """Starts the contenders. They share the model, and what a plain vLLM has answered."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = random_model(str(folder / "model"), SHAPE, HIT_TOKENS)
        self.service = Service(f"--host-cache={TIER_BYTES}", "--transport=tcp")
        self.answer: object = None
        self.caches: dict[str, Callable[[contextlib.ExitStack], Cache]] = {
            "plain": lambda _: Cache(),
            "embedded": lambda _: Cache("KVFabricConnector", {"host_cache": TIER_BYTES}),
            "cache serve": self.attached,
            FAR: self.borrowing,
            "LMCache's daemon": self.lmcache,
            "Mooncake, embedded": lambda running: self.mooncake(running, has_own_process=False),
            "Mooncake's process": lambda running: self.mooncake(running, has_own_process=True),
        }

    def attached(self, running: contextlib.ExitStack) -> Cache:
        """Start our service."""
        daemons = [running.enter_context(self.service).command]
        return Cache("KVFabricConnector", {"cache_service": self.service.name}, daemons)

    def borrowing(self, _: contextlib.ExitStack) -> Cache:
        """It has no tier, and reads the service's slab over TCP."""
        self.service.thaw()
        settings = {"host_cache": 0, "transport": "tcp"}
        return Cache("KVFabricConnector", settings, [self.service.command])

    def lmcache(self, running: contextlib.ExitStack) -> Cache:
        """Start LMCache's daemon, in the mode in which the engine copies to shared memory."""
        port, http_port = free_port(), free_port()
        flags = {
            "host": "127.0.0.1",
            "port": port,
            "http-port": http_port,
            "l1-size-gb": TIER_BYTES / GIB,
            "eviction-policy": "LRU",
            "supported-transfer-mode": "engine_driven",
            "shm-name": f"lmcache-{port}",
            "worker-reap-timeout-seconds": 0,  # An engine that is suspended has not died.
        }
        daemon = _daemon(running, [BIN / "lmcache", "server", "--no-l1-use-lazy"], flags, http_port)
        settings = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        env = {"LMCACHE_MP_TRANSFER_MODE": "engine_driven"}
        program = "scripts.experiments.beside.vllm_for_lmcache"
        module = "lmcache.integration.vllm.lmcache_mp_connector"  # vLLM's needs a later release.
        return Cache("LMCacheMPConnector", settings, [daemon], env, program, module)

    def mooncake(self, running: contextlib.ExitStack, *, has_own_process: bool) -> Cache:
        """Start Mooncake's master, and perhaps a process that holds its memory."""
        programs = Path(find_spec("mooncake").origin).parent
        port, size = free_port(), f"{TIER_BYTES // MIB}MB"
        flags = {"rpc_address": "127.0.0.1", "rpc_port": port, "client_ttl": 3600}
        flags |= {"metrics_host": "127.0.0.1", "metrics_port": free_port()}
        daemons = [_daemon(running, [programs / "mooncake_master"], flags, port)]
        store = {
            "protocol": "tcp",
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": f"127.0.0.1:{port}",
            "global_segment_size": size,
        }
        if has_own_process:
            flags = store | {"host": "127.0.0.1", "port": free_port()}
            daemons.append(_daemon(running, [programs / "mooncake_client"], flags, flags["port"]))
            store |= {"mode": "standalone-store", "global_segment_size": 0}
        config = self.folder / f"mooncake-{port}.json"
        config.write_text(json.dumps({"mode": "embedded", "local_buffer_size": "16MB"} | store))
        env = {"MOONCAKE_CONFIG_PATH": str(config), "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
        return Cache("MooncakeStoreConnector", {}, daemons, env)

    def vllm(self, cache: Cache) -> Http:
        """Start a server whose scheduler and model share a process, as they do on one GPU."""
        longest = HIT_TOKENS + BLOCK_TOKENS
        flags = ["--enforce-eager", "--dtype=bfloat16", "--max-num-seqs=4"]
        flags += [f"--max-model-len={longest}", f"--max-num-batched-tokens={longest}"]
        flags += [f"--block-size={BLOCK_TOKENS}", "--disable-uvicorn-access-log"]
        flags += [f"--kv-cache-memory-bytes={(longest + 2 * BLOCK_TOKENS) * TOKEN_BYTES}"]
        if cache.connector:
            transfer = {"kv_connector": cache.connector, "kv_role": "kv_both"}
            transfer["kv_connector_extra_config"] = cache.settings
            transfer["kv_connector_module_path"] = cache.module
            flags.append(f"--kv-transfer-config={json.dumps(transfer)}")
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | QUIET
        env["VLLM_RPC_BASE_PATH"] = tempfile.mkdtemp(dir=self.folder)
        serve = "-m", cache.program, "serve", self.model
        server = Http("python", self.model, *serve, *flags, env=env | cache.env)
        server.is_quiet = True
        return server

    def is_wrong(self, server: Http) -> bool:
        """Tell whether the KV in a server's pool gives another answer than the first server's."""
        body = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 0}
        response = server.http.post("/v1/completions", json=body | {"return_token_ids": True})
        (choice,) = response.raise_for_status().json()["choices"]
        answer = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        self.answer = self.answer or answer
        return answer != self.answer

    def contender(self, name: str, running: contextlib.ExitStack) -> Contender:
        """Start one, and have it compute the long prompt."""
        cache = self.caches[name](running)
        server = running.enter_context(self.vllm(cache)).wait_until_healthy()
        everyone, fetch = [server, *cache.daemons], {}
        if name == FAR:
            (ticket,) = msgspec.to_builtins(self.service.look().tickets)
            lent = {"fetch": {"ticket": ticket, "tokens": HIT_TOKENS}}
            fetch = {"kv_transfer_params": {"kvfabric": lent}}
        else:
            greedy(server, PROMPT, 1)
        _settle(everyone)
        print(f"{name} has started", flush=True)

        def cost_of(prompt: list[int], **more: Any) -> tuple[float, float]:
            before = _settle(everyone)
            seconds, _ = timed(greedy, server, prompt, 1, **more)
            return seconds * 1e3, (_settle(everyone) - before) * 1e3

        def measure(run: int) -> Figures:
            if cache.connector is None:
                return {WRONG: run == 0 and self.is_wrong(server), **miss(run)}
            figures = miss(run)
            _forget(server)
            with loading(server, HIT_TOKENS):
                hit_ms, hit_cpu_ms = cost_of(PROMPT, **fetch)
            pool_ms, pool_cpu_ms = cost_of(PROMPT)
            figures |= {"hit_ms": hit_ms - pool_ms, "hit_cpu_ms": hit_cpu_ms - pool_cpu_ms}
            return figures | {"pool_ms": pool_ms, WRONG: self.is_wrong(server)}

        def miss(run: int) -> Figures:
            """This also overwrites blocks, so that a load which copied nothing would show."""
            prompt = random_prompt(SAVED_TOKENS + 1, 1 + run)
            _forget(server)
            before = _cpu_by_thread(server)
            _, cpu_ms = cost_of(prompt)
            model_ms = max((_cpu_by_thread(server) - before).values()) / 1e6
            if cache.connector is not None and name != FAR:  # A dropped save would look cheap.
                _forget(server)
                with loading(server, SAVED_TOKENS):
                    greedy(server, prompt, 1)
            return {"miss_cpu_ms": cpu_ms, "beside_model_cpu_ms": cpu_ms - model_ms}

        return everyone, measure

    def outlast(self) -> None:
        """Show that three engines keep one copy, and that it is there after they are killed."""
        with contextlib.ExitStack() as running:
            cache = self.attached(running)
            servers = [running.enter_context(self.vllm(cache)) for _ in range(3)]
            greedy(servers[0].wait_until_healthy(), PROMPT, 1)
            wrong = self.is_wrong(servers[0])
            for server in servers[1:]:
                with loading(server.wait_until_healthy(), HIT_TOKENS):
                    greedy(server, PROMPT, 1)
                wrong += self.is_wrong(server)
            _settle([*servers, *cache.daemons])
            held = self.service.look().held_bytes / (HIT_TOKENS * TOKEN_BYTES)
            print(f"result: three engines hit, and hold {held:.2f} times the distinct KV")
            for server in servers:
                signal_all([server], "kill")
                kill(server.process)
            server = running.enter_context(self.vllm(cache)).wait_until_healthy()
            with loading(server, HIT_TOKENS):
                greedy(server, PROMPT, 1)
            wrong += self.is_wrong(server)
            print(f"result: after SIGKILL of all three a new one hits. Wrong answers: {wrong}")
            assert not wrong


def _daemon(
    running: contextlib.ExitStack, program: list[Any], flags: dict[str, Any], port: int
) -> Command:
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    daemon = running.enter_context(Command(*arguments, program=program, env=QUIET))
    daemon.is_quiet = True

    def listens() -> bool:
        assert daemon.process.poll() is None, daemon.output()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens, 300)
    return daemon


def _forget(server: Http) -> None:
    """A connector may give its blocks back only in a step."""
    reset = "/reset_prefix_cache"
    eventually(lambda: server.http.post(reset).json()["success"] or not greedy(server, [1], 1))


def _settle(commands: list[Command]) -> float:
    """Wait until the processes are nearly idle, and return all their threads' CPU seconds."""
    clocks = []
    for process in processes_of(commands):
        clock = ctypes.c_int()
        _libc.clock_getcpuclockid(process.pid, ctypes.byref(clock))
        clocks.append(clock.value)
    readings = [sum(map(time.clock_gettime, clocks))]
    while len(readings) < 2 or (readings[-1] - readings[-2] > 0.01 and len(readings) < 50):
        time.sleep(0.1)
        readings.append(sum(map(time.clock_gettime, clocks)))
    return readings[-1]


def _cpu_by_thread(server: Http) -> Counter[str]:
    """Return nanoseconds. In a prefill, the model's thread is the busiest by far."""
    spent = Counter[str]()
    for process in processes_of([server]):
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            with contextlib.suppress(OSError):  # It has just ended.
                spent[thread.name] = int((thread / "schedstat").read_text().split()[0])
    return spent


def main(names: list[str]) -> None:
    """Print each contender's medians. A hit's are beyond those of a hit in vLLM's own pool."""
    with tempfile.TemporaryDirectory() as folder:
        bed = Bed(Path(folder))
        chosen = [name for name in bed.caches if not names or name in ("plain", *names)]
        medians = compare(bed.contender, chosen, RUNS)
        plain_beside_model = medians["plain"]["beside_model_cpu_ms"]
        for name, figures in medians.items():
            figures["save_cpu_ms"] = figures.pop("beside_model_cpu_ms") - plain_beside_model
            print(f"result: {name}:", ", ".join(f"{key} {it:.1f}" for key, it in figures.items()))
        assert not any(figures[WRONG] for figures in medians.values())
        if not names or "outlast" in names:
            bed.outlast()


if __name__ == "__main__":
    main(sys.argv[1:])
