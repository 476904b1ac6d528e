"""An earlier release's processes beside today's. `scripts/test-upgrade` builds it and runs this."""

import contextlib
import os
from tempfile import TemporaryDirectory

import pytest

from tests.cache.engines import Service
from tests.cache.entries import SECRET
from tests.e2e.processes import Client, Command
from tests.models import random_prompt, reference_tokens
from tests.support import eventually, free_port

PINNED = random_prompt(256, 100)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("secret", [SECRET, ""], ids=["a secret", "no secret"])
@pytest.mark.parametrize(
    "order", [("router", "prefill", "decode"), ("decode", "prefill", "router")], ids=str
)
def test_a_cluster_serves_and_keeps_its_cache_through_each_step(
    tiny_model, tmp_path, order, secret, monkeypatch
):
    port, control = free_port(), free_port()
    client, running = Client(port, tiny_model), {}
    worker = "worker", "--router", f"127.0.0.1:{control}", "--disk-cache", tmp_path, "--role"
    commands = {
        "router": ("router", "--port", port, "--control-port", control, "--policy=least-loaded"),
        "prefill": (*worker, "prefill"),
        "decode": (*worker, "decode"),
    }

    def start(name, **variables):
        if name in running:
            running[name].close()
        running[name] = stack.enter_context(contextlib.ExitStack())
        variables["KVFABRIC_SECRET"] = secret
        running[name].enter_context(Command(*commands[name], "--model", tiny_model, env=variables))

    def check(seed):
        eventually(lambda: len(client.workers()) == 2, 180)
        prompt = random_prompt(600, seed)
        tokens, receipt, _ = client.complete(prompt)
        assert (receipt["transferred_tokens"], receipt["fallbacks"]) == (599, [])
        assert tokens == reference_tokens(tiny_model, prompt, 8)

    def held_pins():
        return {pin["name"]: pin["held_tokens"] for pin in client.cache.list()["pins"]}

    with contextlib.ExitStack() as stack:
        for name in commands:
            start(name, PYTHONPATH=os.environ["EARLIER_RELEASE"])
        check(0)
        for tier in ("pool", "disk"):
            client.cache.pin(tokens=PINNED, tier=tier, name=tier)
        # Today's workers find this, and so read through it what the release has stored.
        monkeypatch.setenv("KVFABRIC_SECRET", secret)
        monkeypatch.setenv("KVFABRIC_SOCKET_FOLDER", stack.enter_context(TemporaryDirectory()))
        service = stack.enter_context(Service("--disk-cache", tmp_path, name="auto"))
        for seed, name in enumerate(order, 1):
            start(name)
            check(seed)
            assert client.cache.lookup(tokens=random_prompt(600, 0))["cached_tokens"] >= 512
        eventually(lambda: held_pins() == {"pool": 256, "disk": 256})
        assert len(client.cache.list()["pins"]) == 2
        assert len(service.look().engines) == 2
        assert client.complete(random_prompt(600, 0))[1]["hits"] == {"disk": 512}
