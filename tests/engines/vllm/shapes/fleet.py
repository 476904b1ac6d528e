"""Our router, with vLLM servers of any shape that join it by themselves."""

import contextlib

from tests.e2e.processes import Client, Command
from tests.engines.vllm.servers import START_S, counting, greedy, vllm
from tests.support import eventually, free_port


class Fleet(contextlib.ExitStack, Client):
    def __init__(self, model, key="none"):
        contextlib.ExitStack.__init__(self)
        port, control_port = free_port(), free_port()
        Client.__init__(self, port, model, key)
        self.control = f"127.0.0.1:{control_port}"
        ports = ["--port", port, "--control-port", control_port]
        self.router = self.enter_context(
            Command("router", "--engine=vllm", "--model", model, *ports)
        )
        self.servers = {}

    def add(self, name, role, *flags, **settings):
        server = vllm(self.model, role, *flags, router=self.control, id=name, **settings)
        self.servers[name] = self.enter_context(server)
        return server

    def wait_for(self, *names, timeout=START_S):
        def have_joined():
            for server in self.servers.values():
                assert server.process.poll() is None, "a server has exited"
            return set(self.workers()) == set(names)

        eventually(have_joined, timeout)

    def check_handoff(self, plain, prompt, decoder="d", **fields):
        """The tokens must be those of one plain vLLM, and all of the prompt's KV must move."""
        with counting(self.servers[decoder].url, transferred=len(prompt), computed=0):
            tokens, receipt, _ = self.complete(prompt, **fields)
        assert tokens == greedy(plain, prompt, **fields)
        assert receipt["bytes"] and not receipt["fallbacks"]
        return receipt
