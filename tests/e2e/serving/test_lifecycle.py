"""Starting, joining, leaving and stopping."""

import contextlib
import os
import signal
import socket
import time

import psutil
import pytest

from tests.e2e.processes import Client, Command, Up, is_gone
from tests.models import random_prompt, reference_tokens
from tests.support import eventually, free_port, kvfabric


def test_workers_and_the_router_come_and_go_in_any_order(tiny_model):
    port, control = free_port(), free_port()
    client = Client(port, tiny_model)
    with contextlib.ExitStack() as running:

        def start(*arguments):
            return running.enter_context(Command(*arguments, "--model", tiny_model))

        def worker(role, name, *more):
            return start(
                "worker", "--role", role, "--id", name, f"--router=127.0.0.1:{control}", *more
            )

        def ask(seed):
            prompt = random_prompt(40, seed)
            tokens, receipt, _ = client.complete(prompt)
            assert tokens == reference_tokens(tiny_model, prompt, 8)
            return receipt

        decoders = {name: worker("decode", name) for name in ("d0", "d1")}
        router = start("router", "--port", port, "--control-port", control)
        client.wait_for("d0", "d1")
        assert "no prefill worker" in ask(1)["fallbacks"][0]

        prefiller, stranger = worker("prefill", "p"), worker("prefill", "x", "--dtype=bfloat16")
        assert stranger.process.wait(120) == 2
        assert "its dtype is bfloat16" in stranger.output()
        client.wait_for("d0", "d1", "p")
        assert ask(2)["transferred_tokens"] == 39

        router.process.kill()
        router.process.wait()
        start("router", "--port", port, "--control-port", control, "--canonicalize")
        client.wait_for("d0", "d1", "p")
        assert ask(3)["transferred_tokens"] == 39
        client.complete('{"second": 2, "first": 1} Which?')
        client.wait_until_idle()
        assert client.complete('{"first":1,"second":2} Which?')[2] == 16

        prefiller.process.kill()
        assert ask(4)["recomputed_tokens"] == 40

        expected = client.complete("go", 600, ignore_eos=True)[0]
        extras = {"ignore_eos": True, "return_token_ids": True}
        chunks = client.openai.completions.create(
            model=tiny_model,
            prompt="go",
            max_tokens=600,
            temperature=0,
            stream=True,
            extra_body=extras,
        )
        first = next(chunks)
        decoders.pop(client.last_decision()["decode"]).process.kill()
        ((name, survivor),) = decoders.items()
        received = [first, *chunks]
        assert [token for chunk in received for token in chunk.choices[0].token_ids] == expected
        assert (received[-1].kvfabric["decode"], received[-1].kvfabric["retries"]) == (name, 1)

        survivor.process.terminate()
        assert survivor.process.wait(30) == 0
        client.wait_for()
        assert client.http.get("/health").status_code == 503
        assert client.http.post("/v1/completions", json={"prompt": "x"}).status_code == 503


def shared_memory():
    with open("/proc/sysvipc/shm") as segments:
        return {*os.listdir("/dev/shm"), *(line.split()[1] for line in segments)}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_up_leaves_nothing_behind(tiny_model, ending):
    before = shared_memory()
    with Up(tiny_model) as cluster:
        receipt = cluster.complete("hello")[1]
        assert (receipt["transport"], receipt["lane"]) == ("shm", "mapped")
        children = psutil.Process(cluster.process.pid).children(recursive=True)
        assert len(children) == 4
        cluster.process.send_signal(ending)
        assert cluster.process.wait(30) == (0 if ending == signal.SIGINT else -ending)
        eventually(lambda: all(map(is_gone, children)))
        assert "Traceback" not in cluster.output()
    assert shared_memory() <= before


def test_up_restarts_a_crashed_worker_and_scales_while_it_serves(tiny_model):
    with Up(tiny_model, "--prefill", 0) as cluster:
        crashed = cluster.workers()["decode-0"]["pid"]
        os.kill(crashed, signal.SIGKILL)
        eventually(lambda: cluster.workers().get("decode-0", {}).get("pid", crashed) != crashed, 90)
        assert cluster.complete("hello")[1]["fallbacks"] == []
        for prefillers in (1, 0):
            with Command("scale", "--url", cluster.url, "--prefill", prefillers) as scaling:
                while scaling.process.poll() is None:
                    assert cluster.complete("hello")[1]["retries"] == 0
                    time.sleep(0.2)
            assert (scaling.process.returncode, len(cluster.workers())) == (0, 1 + prefillers)
            assert cluster.complete("hello")[1]["transferred_tokens"] == 4 * prefillers

        assert kvfabric("scale", "--url", cluster.url, "--prefill", 1).returncode == 0
        assert kvfabric("drain", "prefill-1", "--url", cluster.url).returncode == 0
        assert kvfabric("scale", "--url", cluster.url, "--prefill", 1).returncode == 0
        assert set(cluster.workers()) == {"decode-0", "prefill-2"}


def assert_refused(result, cause):
    assert result.returncode == 2
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", ["up", "router"])
def test_a_port_in_use_is_named(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(kvfabric(command, "--model", "m", "--port", port), f"port {port} is already")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("up --model /no/such/model --port 0", "cannot load the model '/no/such/model'"),
        ("up --model m --transport pigeon", "no transport 'pigeon'"),
        ("up --model m --transport tcp --require-lane rdma", "no lane 'rdma'"),
        ("up --model m --kv-memory lots", "'lots' is not a size"),
        ("up --model m --dtype int3", "unknown --dtype"),
        ("up --model m --decode 0", "--decode"),
        ("worker --model m --role decode --router nowhere", "not an address"),
        ("worker --model m --role decode --host 0.0.0.0", "own address"),
    ],
)
def test_wrong_use_exits_2_with_the_cause(arguments, cause):
    assert_refused(kvfabric(*arguments.split()), cause)


def test_status_without_a_router_says_so():
    result = kvfabric("status", "--url", f"http://127.0.0.1:{free_port()}")
    assert (result.returncode, "no router answers" in result.stderr) == (1, True)


def test_the_demo_answers_over_ucx():
    result = kvfabric("demo")
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    assert [result.stdout.count(word) for word in ("TTFT", "over ucx, lane", "GB/s")] == [3, 3, 3]
