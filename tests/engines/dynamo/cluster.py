"""Dynamo's real frontend and workers, started as the manual says. They listen on every address."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

import httpx

from kvfabric.base.event_loop import EventLoop
from tests.e2e.processes import Command
from tests.engines.vllm.servers import SIZES, SMALL, START_S, metric
from tests.support import eventually, free_port, python_path_with

BLOCK = 128
"""vLLM's default on a CPU."""


def on_one_machine(folder):
    """Return the variables with which Dynamo needs neither etcd nor NATS."""
    hosts = "TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM"
    return {f"DYN_{name}_HOST": "127.0.0.1" for name in hosts} | {
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(folder),
        "DYN_REQUEST_PLANE": "tcp",
        "DYN_EVENT_PLANE": "zmq",
        "OTEL_EXPORT_ENABLED": "0",
    }


class Module(Command):
    def __init__(self, module, port, *arguments, env=None):
        super().__init__(*arguments, program=[sys.executable, "-m", module], env=env)
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def wait_for(self, path, text=""):
        def answers():
            assert self.process.poll() is None, self.output()
            with contextlib.suppress(httpx.TransportError):
                response = self.http.get(path)
                return response.status_code == 200 and text in response.text

        eventually(answers, START_S)


class Worker(Module):
    """With forward-pass metrics, Dynamo gives vLLM a scheduler class of its own."""

    def __init__(self, model, env, role, *flags, **settings):
        port = free_port()
        transfer = {"kv_connector": "KVFabricConnector", "kv_role": role}
        events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{free_port()}"}
        super().__init__(
            "kvfabric.engines.dynamo.vllm", port, "--model", model, "--served-model-name", "tiny",
            *SMALL, *SIZES, "--kv-cache-memory-bytes", 64 << 20, *flags,
            "--kv-transfer-config", json.dumps(transfer | {"kv_connector_extra_config": settings}),
            "--kv-events-config", json.dumps(events),
            env=env | python_path_with(Path(__file__).parent / "stand_ins")
            | {"DYN_SYSTEM_PORT": str(port), "DYN_FORWARDPASS_METRIC_PORT": str(free_port())},
        )  # fmt: skip

    def empty_pool(self):
        assert self.http.post("/engine/flush_cache", json={}).json()["status"] == "ok"

    def tokens_from(self, source):
        return metric(self.url, "vllm:prompt_tokens_by_source_total", source=source)


class Frontend(Module):
    def __init__(self, env):
        port = free_port()
        flags = "--router-mode", "kv", "--http-host", "127.0.0.1", "--http-port", port
        super().__init__("dynamo.frontend", port, *flags, env=env)

    def wait_for_workers(self, *workers):
        for worker in workers:
            worker.wait_for("/health")
        self.wait_for("/v1/models", "tiny")

    def greedy(self, prompt, max_tokens=8, **nvext):
        """Return the answer's tokens, and the id of the worker that has prefilled the prompt."""
        nvext |= {"extra_fields": ["completion_token_ids", "worker_id"]}
        body = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        response = self.http.post("/v1/completions", json=body | {"nvext": nvext})
        assert response.status_code == 200, response.text
        answer = response.json()["nvext"]
        return answer["completion_token_ids"], answer["worker_id"]["prefill_worker_id"]


class Router:
    """One more of Dynamo's KV routers, which is only asked for its scores."""

    def __init__(self, endpoint):
        from dynamo.llm import KvRouter, KvRouterConfig
        from dynamo.runtime import DistributedRuntime

        async def join():
            runtime = DistributedRuntime(
                asyncio.get_running_loop(), "file", "tcp", event_plane="zmq"
            )
            return runtime, KvRouter(runtime.endpoint(endpoint), BLOCK, KvRouterConfig())

        self._loop = EventLoop()
        self._runtime, self._router = self._loop.run(join())

    def _rows(self, prompt, salt=None):
        async def ask():
            return await self._router.get_overlap_scores(prompt, cache_namespace=salt)

        return self._loop.run(ask())["workers"]

    def worker_ids(self):
        return {row["worker_id"] for row in self._rows([0] * BLOCK)}

    def scores(self, prompt, salt=None):
        """Return the tokens in the pool, and in it or the host tier, of each worker with any."""
        return {
            row["worker_id"]: (BLOCK * row["device_blocks"], BLOCK * row["host_pinned_blocks"])
            for row in self._rows(prompt, salt)
            if row["host_pinned_blocks"]
        }

    def close(self):
        self._runtime.shutdown()
        self._loop.stop()
