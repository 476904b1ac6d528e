"""Real kvfabric processes, and a client for them."""

import json
import os
import socket
import subprocess
import tempfile

import httpx
import openai
import psutil

from kvfabric import CacheClient
from kvfabric.launch.children import spawn, stop
from tests.support import KVFABRIC, eventually, free_port


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    is_quiet = False

    def __init__(self, *arguments, env=None, program=KVFABRIC):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = spawn(
            [*map(str, (*program, *arguments))],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        )

    def output(self):
        with open(self._log.name, errors="replace") as log:
            return log.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop([self.process], grace_s=30)
        if not self.is_quiet:
            print(self.output())
        self._log.close()


class Client:
    def __init__(self, port, model, key="none"):
        self.url, self.model, self.key = f"http://127.0.0.1:{port}", model, key
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.cache = CacheClient(self.url, key)

    def with_key(self, key):
        return Client(self.http.base_url.port, self.model, key)

    def workers(self):
        try:
            return {w["id"]: w for w in self.http.get("/status", timeout=2).json()["workers"]}
        except httpx.TransportError:
            return {}

    def last_decision(self):
        return self.http.get("/decisions").json()["decisions"][-1]

    def wait_for(self, *names, timeout=120):
        eventually(lambda: set(self.workers()) == set(names), timeout)

    def wait_for_reports(self):
        """An answer can overtake its worker's report of what the request has left in the cache.

        A lookup is a job at each worker, which reports when that ends, and so before the next.
        """
        for _ in range(2):
            self.cache.lookup(tokens=[1])

    def wait_until_idle(self):
        def is_idle():
            return not any(
                w["blocks"]["in_use"] for w in self.http.get("/status").json()["workers"]
            )

        eventually(is_idle, 8)

    def complete(self, prompt, max_tokens=8, **more):
        """Greedy. Returns the tokens, the receipt and the cached token count."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        response = self.http.post("/v1/completions", json=body | {"return_token_ids": True} | more)
        assert response.status_code == 200, response.text
        answer = response.json()
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return answer["choices"][0]["token_ids"], answer["kvfabric"], cached

    def unread_request(self, **fields):
        """Returns the socket, whose small buffer soon fills. Closing it is leaving."""
        client, body = socket.socket(), json.dumps(fields)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", self.http.base_url.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        return client


class Up(Command, Client):
    def __init__(self, model, *arguments, env=None, timeout=180, key="none"):
        port = free_port()
        Command.__init__(self, "up", "--model", model, "--port", port, *arguments, env=env)
        Client.__init__(self, port, model, key)
        eventually(lambda: "Ready" in self.output() or self.process.poll() is not None, timeout)
        assert "Ready" in self.output(), self.output()
