"""Real vLLM servers, and what their /metrics say."""

import contextlib
import json
import sys
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.processes import Client, Command
from tests.support import eventually, free_port

BIN = Path(sys.executable).parent
START_S = 600
SMALL = ["--enforce-eager", "--max-num-seqs", 4, "--max-num-batched-tokens", 256]
SIZES = ["--dtype", "float32", "--max-model-len", 2048]
SPAWNING = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
"""As users' servers start: each process must install the connector's patches for itself."""


class Http(Command, Client):
    def __init__(self, program, model, *arguments, env=None, port=None):
        port = port or free_port()
        address = ["--host", "127.0.0.1", "--port", port]
        Command.__init__(self, *arguments, *address, program=[BIN / program], env=env)
        Client.__init__(self, port, model)

    def wait_until_healthy(self):
        def is_healthy():
            assert self.process.poll() is None, self.output()
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").status_code == 200

        eventually(is_healthy, START_S)
        return self


def vllm(
    model, role=None, *more, connector="KVFabricConnector", memory=64 << 20, env=None, **extra
):
    transfer = {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra}
    if connector == "NixlConnector":
        transfer["kv_buffer_device"] = "cpu"
    flags = ["--kv-transfer-config", json.dumps(transfer)] if role else []
    arguments = [*SMALL, *SIZES, "--kv-cache-memory-bytes", memory, *flags, *more]
    return Http("vllm", model, "serve", model, *arguments, env=env)


def stock_router(prefiller, decoder):
    pools = ["--prefill", prefiller.url, "--decode", decoder.url]
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return Http("vllm-router", prefiller.model, "--vllm-pd-disaggregation", *pools, *metrics)


def greedy(server, prompt, max_tokens=8, **more):
    body = {"model": server.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    response = server.http.post("/v1/completions", json=body | {"return_token_ids": True} | more)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["token_ids"]


def metric(url, name, **labels):
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


@contextlib.contextmanager
def counting(*urls, transferred, computed):
    """Asserts where the prompt tokens of the requests within came from, over all the servers."""

    def sources():
        name = "vllm:prompt_tokens_by_source_total"
        return [
            sum(metric(url, name, source=source) for url in urls)
            for source in ("external_kv_transfer", "local_compute")
        ]

    def grown():
        return [now - then for now, then in zip(sources(), before, strict=True)]

    before = sources()
    yield
    eventually(lambda: sum(grown()) >= transferred + computed, 10)
    assert grown() == [transferred, computed]
