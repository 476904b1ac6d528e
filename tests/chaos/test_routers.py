"""Two routers before the same workers."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.chaos.checkable import expected_tokens
from tests.chaos.network import run
from tests.chaos.rig import Rig
from tests.chaos.test_faults import PROMPT, SLOW, stream
from tests.models import random_prompt
from tests.support import eventually, free_port

WORKERS = ("prefill-0", "prefill-1", "decode-0", "decode-1")


@pytest.fixture
def rig(network, tiny_model):
    with Rig(network, tiny_model, **SLOW) as rig:
        rig.add_router()
        yield rig.start(*WORKERS)


def test_a_killed_router_costs_only_its_own_requests(rig):
    doomed, survivor = rig.routers
    have_begun = threading.Barrier(5, timeout=30)

    def answer(router):
        return stream(router.client, 1000, lambda index: index == 1 and have_begun.wait())

    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(answer, router) for router in rig.routers * 2]
        have_begun.wait()
        assert sum(worker["requests"] for worker in survivor.client.workers().values()) >= 2
        doomed.kill()
        for lost, kept in zip(answers[::2], answers[1::2], strict=True):
            assert isinstance(lost.exception(), httpx.TransportError | openai.APIError)
            assert (kept.result()["retries"], kept.result()["fallbacks"]) == (0, [])
    survivor.client.wait_until_idle()  # The lost requests' blocks are free again.
    assert stream(survivor.client, 1)["hits"] == {"pool": 592}


def test_a_router_sees_the_others_load_and_prefixes(rig):
    first, second = (router.client for router in rig.routers)
    with first.unread_request(prompt=PROMPT, stream=True, max_tokens=1400):
        eventually(lambda: first.http.get("/decisions").json()["decisions"])
        placed = first.last_decision()
        eventually(lambda: second.cache.lookup(tokens=PROMPT)["cached_tokens"] >= 592)
        assert second.workers()[placed["decode"]]["requests"] == 1
        assert stream(second, 1, prompt=random_prompt(100, 1))["decode"] != placed["decode"]
        assert stream(second, 1)["hits"] == {"pool": 592}


class Balancer:
    """Sends requests to the routers that were ready at its last look, and never retries."""

    def __init__(self, routers):
        self._routers = self._ready = [router.client for router in routers]
        self.is_running = True

    def keep_looking(self):
        while self.is_running:
            self._ready = [client for client in self._routers if self._is_ready(client)]
            time.sleep(0.3)

    def _is_ready(self, client):
        with contextlib.suppress(httpx.TransportError):
            return client.http.get("/health", timeout=2).status_code == 200

    def keep_asking(self, seed):
        receipts = []
        for number in itertools.takewhile(lambda _: self.is_running, itertools.count()):
            prompt = random.Random(f"{seed} {number}").choices(range(256), k=50)
            tokens, receipt, _ = random.choice(self._ready).complete(prompt, 30)
            assert tokens == expected_tokens(prompt, 30)
            receipts.append(receipt)
        return receipts


def test_a_rolling_restart_of_every_process_costs_no_request(rig):
    balancer = Balancer(rig.routers)
    with ThreadPoolExecutor(9) as threads:
        threads.submit(balancer.keep_looking)
        clients = [threads.submit(balancer.keep_asking, seed) for seed in range(8)]
        try:
            for node in (*rig.routers, *rig.nodes.values()):
                node.process.terminate()
                node.process.join(60)
                assert node.process.exitcode == 0
                node.start()
                rig.start()
                time.sleep(0.5)
        finally:
            balancer.is_running = False
        receipts = [receipt for client in clients for receipt in client.result()]
    print(len(receipts), "requests")
    assert len(receipts) > 100
    assert [each for each in receipts if each["retries"] or each["fallbacks"]] == []


def test_workers_follow_a_name_whose_addresses_change(network, tiny_model, tmp_path):
    def name_routers(*addresses):
        hosts.write_text("".join(f"{address} routers\n" for address in addresses))

    hosts, port = tmp_path / "hosts", free_port()
    addresses = [f"10.77.0.{number}" for number in (2, 3, 4)]
    name_routers()
    run(f"mount --bind {hosts} /etc/hosts")  # Only the tests' own namespace sees this.
    try:
        with Rig(network, tiny_model) as rig:
            for address in addresses:
                run(f"ip address add {address}/24 dev hub")
            first, second, third = (rig.add_router(address, port) for address in addresses)
            name_routers(*addresses[:2])
            for name in ("prefill-0", "decode-0"):
                rig.add(name, f"--router=routers:{port}")
            for router in (first, second):
                router.client.wait_for(*rig.nodes)
            assert third.client.workers() == {}

            first.kill()
            name_routers(*addresses[1:])
            third.client.wait_for(*rig.nodes)
            assert stream(third.client, 2)["transferred_tokens"] == 599
            assert stream(second.client, 2)["hits"] == {"pool": 592}
    finally:
        run("umount /etc/hosts")
