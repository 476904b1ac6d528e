"""Prefill and decode servers behind SGLang's own router, started as the manual says."""

import contextlib
import itertools
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from tests.engines.sglang.servers import MANUAL, generate, sglang
from tests.engines.vllm.servers import Http, metric
from tests.models import random_prompt
from tests.support import comes_to, eventually, free_port

SECTION = MANUAL.read_text().partition("## From prefill to decode")[2]
EXPORT = re.search(r"```sh\nexport (\w+)=(\w+)", SECTION)
ON = {EXPORT[1]: EXPORT[2]}
LENGTHS = [5, 100, 600, 900]
IDLE = "--sleep-on-idle"  # Otherwise each scheduler would spin on one of the few cores.
_SEEDS = itertools.count()
CHAT = {"messages": [{"role": "user", "content": "What is in a KV cache? " * 5}], "temperature": 0}


class Server:
    """One side of a pair. It can start again on the same ports."""

    def __init__(self, role, model, *more, env=ON, **cache):
        self.bootstrap_port, self._port = free_port(), free_port()
        flags = [f"--disaggregation-mode={role}", "--chunked-prefill-size=256", IDLE, *more]
        flags += [f"--disaggregation-bootstrap-port={self.bootstrap_port}"]
        self._start = lambda: sglang(model, *flags, env=env, port=self._port, **cache)
        self.running = self._start()
        self.url, self.model = self.running.url, model

    def restart(self):
        self.running.__exit__()
        self.running = self._start().wait_until_healthy()

    def signal(self, what):
        """`kill`, `suspend` or `resume` the server and all its ranks."""
        parent = psutil.Process(self.running.process.pid)
        for process in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, what)()

    def moved(self, direction, lane):
        return metric(self.url, "kvfabric_transfer_bytes_total", direction=direction, lane=lane)

    def failures(self):
        return metric(self.url, "kvfabric_transfer_failures_total")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.running.process.poll() is None:
            self.signal("resume")
        self.running.__exit__()


@contextlib.contextmanager
def router_of(prefill, decode, *more):
    for server in prefill, decode:
        server.running.wait_until_healthy()
    command = re.search(r"python (-m sglang_router.*?)--prefill", SECTION.replace("\\\n", ""))[1]
    pools = ["--prefill", prefill.url, prefill.bootstrap_port, "--decode", decode.url]
    metrics = ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    with Http("python", prefill.model, *shlex.split(command), *pools, *metrics, *more) as router:
        router.wait_until_healthy()
        eventually(lambda: router.http.get("/readiness").status_code == 200, 120)
        yield router


def tokens_of(server, prompt):
    return generate(server, prompt)[0]


def tokens_or_none(server, prompt):
    """A request may fail, but must not hang."""
    try:
        return tokens_of(server, prompt)
    except httpx.TimeoutException:
        raise
    except (AssertionError, httpx.TransportError):
        return None


def chat(server, *, stream):
    body = CHAT | {"model": server.model, "max_tokens": 16, "stream": stream}
    response = server.http.post("/v1/chat/completions", json=body).raise_for_status()
    if not stream:
        return response.json()["choices"][0]["message"]["content"]
    events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    return "".join(each["delta"].get("content") or "" for e in events for each in e["choices"])


def fresh_prompts(lengths):
    """No server has seen these, so no pool has their KV already."""
    return [random_prompt(length, next(_SEEDS)) for length in lengths]


def check_pair(router, plain, prefill, decode, lane, token_bytes):
    """The pair gives the plain server's answers, and both sides count the KV of every prompt."""
    singly, at_once = fresh_prompts(LENGTHS), fresh_prompts(LENGTHS * 2)
    sent, received = prefill.moved("sent", lane), decode.moved("received", lane)
    answers = [tokens_of(router, prompt) for prompt in singly]
    with ThreadPoolExecutor(len(at_once)) as clients:
        answers += clients.map(tokens_of, [router] * len(at_once), at_once)
    assert answers == [tokens_of(plain, prompt) for prompt in singly + at_once]
    assert chat(router, stream=True) == chat(router, stream=False) == chat(plain, stream=False)
    least = 3 * sum(LENGTHS) * token_bytes
    comes_to(lambda: min(prefill.moved("sent", lane) - sent, least), least)
    comes_to(lambda: min(decode.moved("received", lane) - received, least), least)
    assert re.search(f"kvfabric writes to .* over .*:{lane}\n", prefill.running.output())
    assert re.search(f"kvfabric reads from .* over .*:{lane}\n", decode.running.output())
