"""Sets KVFabricConnector beside vLLM's own connectors, in real servers.

`handoff` compares a prefill and a decode server with NixlConnector's, behind the stock vllm-router.
`host` compares the host tier, embedded and as the host's service, with that of OffloadingConnector.
Only one contender runs at a time, and they take turns. Every request is checked against vLLM's
metrics, because one whose KV is recomputed gives the right text too, and the KV that was loaded
must give the same answer as the KV that was computed. Run it as `scripts/test-gpu --vllm`.
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvfabric.base.sizes import parse_size
from tests.cache.engines import Service
from tests.e2e.processes import Command
from tests.engines.vllm.conftest import SHAPE
from tests.engines.vllm.servers import Http, greedy, metric
from tests.models import random_prompt, save_tiny_model
from tests.support import eventually, free_port

OURS = "KVFabricConnector"
SERVICE = "cache-serve"
CONTENDERS = {"handoff": [OURS, "NixlConnector"], "host": [OURS, SERVICE, "OffloadingConnector"]}
CROWD = 6
CHUNK_TOKENS = 256
ANSWER_TOKENS = 64
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}

Figures = dict[str, float]
WRONG = "wrong_answers"
"""This figure is a sum over the runs. The others are medians."""


@dataclass
class Setup:
    """Says what every contender's servers run, and on what."""

    model: str
    prompt_tokens: int
    kv_memory: int
    is_on_cpu: bool
    more_arguments: list[str]

    def server(self, connector: str, role: str, **settings: Any) -> Http:
        """Start one vLLM server. With two GPUs or more, a decoder is on the second."""
        transfer = {"kv_connector": connector, "kv_role": role}
        transfer["kv_connector_extra_config"] = settings
        arguments = [
            f"--max-model-len={self.prompt_tokens + CHUNK_TOKENS}",
            f"--kv-cache-memory-bytes={self.kv_memory}",
            "--max-num-seqs=8",
        ]
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        if self.is_on_cpu:
            arguments += ["--enforce-eager", "--dtype=float32"]
            transfer["kv_buffer_device"] = "cpu"
            env |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
            env["UCX_NET_DEVICES"] = "lo"
        else:
            # Both servers see both GPUs, which CUDA IPC needs. Four servers may share one.
            gpu = int(role == "kv_consumer" and torch.cuda.device_count() > 1)
            arguments += [f"--device-ids={gpu}", "--gpu-memory-utilization=0.1"]
        arguments += [f"--kv-transfer-config={json.dumps(transfer)}", *self.more_arguments]
        serve = ["-m", "vllm.entrypoints.cli.main", "serve", self.model]
        return Http("python", self.model, *serve, *arguments, env=env)

    def prompt(self, run: int) -> list[int]:
        """Make a run's prompt: the tokens whose KV must move, and one that vLLM always computes."""
        return random_prompt(self.prompt_tokens + 1, run)


def timed_stream(server: Http, prompt: list[int]) -> tuple[float, float]:
    """Return the milliseconds to the first token, and the mean of those between later tokens."""
    body = {"model": server.model, "prompt": prompt, "max_tokens": ANSWER_TOKENS, "stream": True}
    body |= {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    request = server.http.build_request("POST", "/v1/completions", json=body)
    arrivals = []
    started = time.perf_counter()
    with contextlib.closing(server.http.send(request, stream=True)) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                arrivals.append(time.perf_counter())
                last = json.loads(line.removeprefix("data: "))
    assert last.get("usage", {}).get("completion_tokens") == ANSWER_TOKENS, last
    first, *_, final, _usage = arrivals
    return (first - started) * 1e3, (final - first) * 1e3 / (ANSWER_TOKENS - 1)


@contextlib.contextmanager
def loading(server: Http, tokens: int) -> Iterator[None]:
    """Fail unless the request within has the server load that many tokens through its connector."""

    def counts() -> tuple[float, float]:
        name = "vllm:prompt_tokens_by_source_total"
        return metric(server.url, name, source="external_kv_transfer"), metric(server.url, name)

    loaded_before, all_before = counts()
    yield
    eventually(lambda: counts()[1] > all_before + tokens)
    loaded = counts()[0] - loaded_before
    assert loaded >= tokens, f"only {loaded:.0f} of {tokens} tokens were loaded, the rest computed"


def answer_of(server: Http, prompt: list[int]) -> list[float]:
    """Return the log-probabilities of a greedy answer, which any wrong KV would change."""
    body = {"model": server.model, "prompt": prompt, "max_tokens": 4, "temperature": 0}
    response = server.http.post("/v1/completions", json=body | {"logprobs": 0, "ignore_eos": True})
    return list(response.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"])


Contender = tuple[list[Command], Callable[[int], Figures]]
"""A connector's processes, and the function that measures one run on them."""


def handoff(setup: Setup, connector: str, running: contextlib.ExitStack) -> Contender:
    """Start a prefill server, a decode server and the stock router."""
    # One after the other, since vLLM takes a change in the GPU's free memory for its own use.
    prefiller = running.enter_context(setup.server(connector, "kv_producer")).wait_until_healthy()
    decoder = running.enter_context(setup.server(connector, "kv_consumer")).wait_until_healthy()
    program = ["-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    pools = ["--prefill", prefiller.url, "--decode", decoder.url]
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    router = Http("python", setup.model, *program, *pools, *metrics)
    running.enter_context(router).wait_until_healthy()

    def measure(run: int) -> Figures:
        greedy(router, [1, 2])  # This wakes all that was suspended.
        with loading(decoder, setup.prompt_tokens):
            ttft, between = timed_stream(router, setup.prompt(run))
        # Each now has the prompt in its pool, and computes only the last token.
        loaded, computed = (answer_of(each, setup.prompt(run)) for each in (decoder, prefiller))
        return {"ttft_ms": ttft, "between_tokens_ms": between, WRONG: loaded != computed}

    return [prefiller, decoder, router], measure


def host(setup: Setup, connector: str, running: contextlib.ExitStack) -> Contender:
    """Start one server, with twice as much host memory for KV as it has on its device."""
    size, processes = 2 * setup.kv_memory, []
    settings: dict[str, Any] = {"host_cache" if connector == OURS else "cpu_bytes_to_use": size}
    if connector == SERVICE:
        service = running.enter_context(Service(f"--host-cache={size}"))
        connector, settings, processes = OURS, {"cache_service": service.name}, [service.command]
    server = running.enter_context(setup.server(connector, "kv_both", **settings))
    server.wait_until_healthy()
    crowd = [setup.prompt(1000 + number) for number in range(CROWD)]

    def has_forgotten() -> bool:
        greedy(server, [1, 2])  # A connector's saves begin and end with the engine's steps.
        time.sleep(0.3)
        return bool(server.http.post("/reset_prefix_cache").json()["success"])

    def forget() -> None:
        eventually(has_forgotten, 60)
        greedy(server, [1, 2])

    def serve_crowd() -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(CROWD) as clients:
            list(clients.map(partial(timed_stream, server), crowd))
        return (time.perf_counter() - started) * 1e3

    def measure(run: int) -> Figures:
        prompt = setup.prompt(run)
        greedy(server, [1, 2])  # This wakes all that was suspended.
        miss_ttft, while_saving = timed_stream(server, prompt)
        pool_ttft, _ = timed_stream(server, prompt)
        computed = answer_of(server, prompt)
        if run == 0:
            serve_crowd()
        forget()
        with loading(server, setup.prompt_tokens):
            ttft, between = timed_stream(server, prompt)
        figures = {"ttft_ms": ttft, "pool_ttft_ms": pool_ttft, "between_tokens_ms": between}
        figures[WRONG] = answer_of(server, prompt) != computed
        forget()
        with loading(server, CROWD * setup.prompt_tokens):
            figures["crowd_ms"] = serve_crowd()
        return figures | {"miss_ttft_ms": miss_ttft, "miss_between_tokens_ms": while_saving}

    return [server, *processes], measure


def processes_of(servers: list[Command]) -> list[psutil.Process]:
    """List the servers' processes and all their children."""
    parents = [psutil.Process(each.process.pid) for each in servers]
    return [process for parent in parents for process in (parent, *parent.children(True))]


def signal_all(servers: list[Command], what: str) -> None:
    """Call `suspend` or `resume` on all the servers' processes."""
    for process in processes_of(servers):
        getattr(process, what)()


def compare(
    start: Callable[..., Contender], connectors: list[str], runs: int
) -> dict[str, Figures]:
    """Return each connector's medians. The first run connects and warms up, and is not counted."""
    contenders = {}
    samples = {connector: [] for connector in connectors}
    with contextlib.ExitStack() as running:
        for connector in connectors:
            contenders[connector] = servers, _ = start(connector, running)
            signal_all(servers, "suspend")  # An idle engine may spin, and take the other's cores.
            running.callback(signal_all, servers, "resume")
        for run in range(runs + 1):
            for connector in reversed(connectors) if run % 2 else connectors:
                servers, measure = contenders[connector]
                signal_all(servers, "resume")
                samples[connector].append(measure(run))
                signal_all(servers, "suspend")
    return {
        connector: {name: median(row[name] for row in rows[1:]) for name in rows[0]}
        | {WRONG: sum(row.get(WRONG, 0) for row in rows)}
        for connector, rows in samples.items()
    }


def random_model(folder: str, shape: dict[str, Any], prompt_tokens: int) -> str:
    """Save a model of that shape with random weights. vLLM's dummy ones would ignore their KV."""
    save_tiny_model(folder)
    config = AutoConfig.from_pretrained(folder)
    config.update(shape | {"max_position_embeddings": prompt_tokens + CHUNK_TOKENS})
    config.initializer_range = config.hidden_size**-0.5
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Return our own options, and the remaining arguments, which are for every vLLM server."""
    parser = argparse.ArgumentParser("scripts/test-gpu --vllm", allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True, help="The folder of the report.")
    parser.add_argument("--model", help="Default: random weights in the shape of Llama 3.2 1B.")
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    parser.add_argument("--kv-memory", type=parse_size, default="2GiB", help="Each server's.")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument(
        "--only", choices=sorted(set(CONTENDERS).union(*CONTENDERS.values())), action="append"
    )
    parser.add_argument(
        "--cpu", action="store_true", help="Use vLLM's CPU build, and a tiny model."
    )
    options, for_vllm = parser.parse_known_args()
    if options.prompt_tokens < 1 or options.prompt_tokens % CHUNK_TOKENS:
        parser.error(f"--prompt-tokens must be a positive multiple of {CHUNK_TOKENS}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    return options, for_vllm


def chosen(names: list[str], only: list[str] | None) -> list[str]:
    """Return those of the names that `--only` lists, or all if it lists none of them."""
    return [name for name in names if name in (only or ())] or names


def main() -> None:
    """Run the comparisons, print their medians, and write them to vllm.json."""
    options, for_vllm = parse_arguments()
    device = "cpu" if options.cpu else torch.cuda.get_device_name()
    report = {"device": device, "model": options.model or "random", "rows": []}
    report |= {"prompt_tokens": options.prompt_tokens, "runs": options.runs}
    with tempfile.TemporaryDirectory() as folder:
        model = options.model
        if model is None:
            model = random_model(folder, SHAPE if options.cpu else LLAMA_1B, options.prompt_tokens)
        setup = Setup(model, options.prompt_tokens, options.kv_memory, options.cpu, for_vllm)
        for name in chosen(list(CONTENDERS), options.only):
            connectors = chosen(CONTENDERS[name], options.only)
            if options.cpu and name == "host":
                print("result: OffloadingConnector is left out, because it needs a GPU.")
                connectors = [each for each in connectors if each != "OffloadingConnector"]
            start = partial({"handoff": handoff, "host": host}[name], setup)
            for connector, figures in compare(start, connectors, options.runs).items():
                report["rows"].append({"comparison": name, "connector": connector, **figures})
                shown = ", ".join(f"{figure} {value:.2f}" for figure, value in figures.items())
                print(f"result: {name} with {connector} on {device}: {shown}", flush=True)
            (options.out / "vllm.json").write_text(json.dumps(report, indent=2))
    if any(row[WRONG] for row in report["rows"]):
        raise SystemExit("KV that was loaded gave another answer than the KV that was computed")


if __name__ == "__main__":
    main()
