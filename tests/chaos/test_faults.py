"""One fault at a time, at a chosen step."""

import contextlib
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvfabric.router.server import SPARE_CONNECTIONS
from tests.chaos.checkable import TOKEN_BYTES, expected_tokens, kv_of, next_token
from tests.chaos.network import GATEWAY_6
from tests.chaos.rig import Rig
from tests.models import random_prompt
from tests.support import eventually

PROMPT = random_prompt(600, 0)
SLOW = {"SECONDS_A_TOKEN": "0.002"}
WORKERS = ("prefill-0", "decode-0", "decode-1")


def stream(rig, count, on_token=lambda index: None, prompt=PROMPT):
    """Returns the receipt of an answer that is right, token for token."""
    extras, tokens = {"return_token_ids": True}, []
    for chunk in rig.openai.completions.create(
        model=rig.model,
        prompt=prompt,
        max_tokens=count,
        temperature=0,
        stream=True,
        extra_body=extras,
    ):
        on_token(len(tokens))
        tokens += chunk.choices[0].token_ids
    assert tokens == expected_tokens(prompt, count)
    return chunk.kvfabric


def wait_until_loading(rig):
    eventually(lambda: rig.workers()["decode-0"]["blocks"]["in_use"])


def test_one_wrong_bit_of_kv_changes_the_checkable_answer():
    (kv := kv_of(PROMPT))[2, 300, 7] ^= 1
    assert next_token(kv) != expected_tokens(PROMPT, 1)[0]


@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off", "restarted"])
@pytest.mark.parametrize(
    ("victim", "step"),
    [("prefill-0", "transfer"), ("decode-0", "transfer"), ("decode-0", "answer")],
)
def test_the_client_sees_a_right_answer_and_the_worker_comes_back(
    network, tiny_model, victim, step, fault
):
    with Rig(network, tiny_model, **SLOW) as rig, ThreadPoolExecutor() as threads:
        node = rig.start(*WORKERS, flags=["--transport=ucx:tcp"]).nodes[victim]
        begin, end = {
            "killed": (node.kill, node.start),
            "frozen": (node.freeze, node.thaw),
            "cut off": (node.host.cut, node.host.mend),
            "restarted": (lambda: (node.kill(), node.start()), lambda: None),
        }[fault]
        if step == "transfer":
            answer = threads.submit(stream, rig, 20)
            wait_until_loading(rig)
            begin()
            receipt = answer.result()
        else:
            receipt = stream(rig, 600, lambda index: index == 10 and begin())
        assert victim in "".join(receipt["fallbacks"])
        end()
        rig.wait_until_whole()
        rig.wait_until_idle()
        assert all(link["works"] for link in rig.http.post("/links/probe").json()["links"])


def test_a_worker_deep_in_a_long_step_is_not_taken_for_dead(network, tiny_model):
    with Rig(network, tiny_model, SECONDS_A_TOKEN="0.1") as rig:
        receipt = stream(rig.start(*WORKERS[:2]), 1, prompt=PROMPT[:70])  # one step of 7 s
    assert (receipt["transferred_tokens"], receipt["fallbacks"]) == (69, [])


def test_a_restarted_router_gets_its_workers_and_its_index_back(network, tiny_model):
    with Rig(network, tiny_model) as rig:
        stream(rig.start(*WORKERS), 1)
        rig.router.kill()
        rig.router.start()
        rig.wait_until_whole()
        assert stream(rig, 1)["hits"] == {"pool": 592}
        assert rig.last_decision()["cached_tokens"] == 592


@pytest.mark.parametrize("victim", WORKERS[:2])
def test_sigterm_drains_a_worker(network, tiny_model, victim):
    with Rig(network, tiny_model, **SLOW) as rig, ThreadPoolExecutor() as threads:
        answer = threads.submit(stream, rig.start(*WORKERS), 100)
        wait_until_loading(rig)
        (process := rig.nodes[victim].process).terminate()
        eventually(lambda: rig.workers()[victim]["draining"])
        later = stream(rig, 1, prompt=PROMPT[1:9])
        assert victim not in (later["prefill"], later["decode"])
        assert (answer.result()["fallbacks"], answer.result()["transferred_tokens"]) == ([], 599)
        process.join(30)
        assert process.exitcode == 0


def test_a_client_that_leaves_during_the_transfer_frees_both_pools(network, tiny_model):
    with Rig(network, tiny_model, SECONDS_A_TOKEN="0.005") as rig:
        with rig.start(*WORKERS[:2]).unread_request(prompt=random_prompt(2000, 1)):
            wait_until_loading(rig)
        rig.wait_until_idle()  # sooner than the prefill or the lease would end


def test_a_crowd_that_queues_and_then_leaves_harms_no_worker(network, tiny_model):
    with Rig(network, tiny_model, **SLOW) as rig:
        rig.start(*WORKERS[:2])
        with contextlib.ExitStack() as crowd:
            for seed in range(900):
                crowd.enter_context(rig.unread_request(prompt=random_prompt(100, seed)))
                if seed % 10 == 0:
                    rig.http.get("/status")  # The router keeps up, and so turns few away.
            eventually(lambda: rig.http.get("/status").json()["workers"][0]["requests"] > 600)
        rig.wait_until_idle()
        assert stream(rig, 2)["fallbacks"] == []
        complaints = re.findall(r"(?:WARNING|ERROR) (?!overloaded).*", rig.output())
        assert complaints == []


def test_a_client_that_does_not_read_holds_neither_blocks_nor_others(network, tiny_model):
    with (
        Rig(network, tiny_model) as rig,
        rig.start(*WORKERS[:2]).unread_request(prompt=PROMPT, stream=True, max_tokens=1400),
    ):
        wait_until_loading(rig)
        assert stream(rig, 5)["fallbacks"] == []
        rig.wait_until_idle()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--max-requests=1", "in progress"), ("--ttft-target=4", "the target is 4 s")],
)
def test_past_a_limit_comes_429_before_any_prefill(network, tiny_model, flag, cause):
    with Rig(network, tiny_model, flag, **SLOW) as rig, ThreadPoolExecutor() as threads:
        stream(rig.start(*WORKERS[:2]), 1, prompt=PROMPT[1:100])  # which measures the rate
        rig.wait_until_idle()
        answer = threads.submit(stream, rig, 1)
        wait_until_loading(rig)
        refusal = rig.http.post("/v1/completions", json={"prompt": random_prompt(1950, 1)})
        assert (refusal.status_code, cause in refusal.text) == (429, True)
        assert int(refusal.headers["retry-after"]) >= 1
        answer.result()
        rig.wait_until_idle()
        assert rig.workers()["prefill-0"]["blocks"]["cached"] == 98 // 16 + 599 // 16


def test_past_the_limit_on_connections_none_is_kept_and_the_router_still_lives(network, tiny_model):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Rig(network, tiny_model, "--max-requests=1") as rig:
        address = "127.0.0.1", rig.start("decode-0").http.base_url.port
        with contextlib.ExitStack() as crowd:
            for _ in range(SPARE_CONNECTIONS + 1):
                crowd.enter_context(socket.create_connection(address))
            eventually(lambda: rig.http.get("/live").headers.get("connection") == "close")
            assert rig.http.get("/live").status_code == 200
        eventually(lambda: "connection" not in rig.http.get("/live").headers)


def test_a_second_request_follows_its_prefix_through_fresh_pools(network, tiny_model):
    with Rig(network, tiny_model, **SLOW) as rig:
        stream(rig.start(*WORKERS, "prefill-1"), 1)
        rig.wait_until_idle()
        receipt = stream(rig, 1, prompt=[*PROMPT, 1])
    assert (receipt["hits"], receipt["bytes"]) == ({"pool": 592}, 8 * TOKEN_BYTES)


def test_traffic_shifts_away_from_a_throttled_link(network, tiny_model):
    with Rig(network, tiny_model, SECONDS_A_TOKEN="0.00005") as rig:
        rig.start(*WORKERS).nodes["decode-0"].host.throttle(10e6)
        receipts = [stream(rig, 2, prompt=random_prompt(600, seed)) for seed in range(12)]
    assert [receipt["decode"] for receipt in receipts] == ["decode-0"] + ["decode-1"] * 11


def test_auto_runs_a_short_prompt_on_the_decoder_and_hands_a_long_one_over(network, tiny_model):
    with Rig(network, tiny_model, "--disaggregate=auto") as rig:
        short, long = stream(rig.start(*WORKERS[:2]), 2, prompt=PROMPT[1:9]), stream(rig, 2)
    assert (short["prefill"], short["fallbacks"], long["transferred_tokens"]) == (None, [], 599)


def test_a_prefiller_fetches_the_prefix_of_a_busy_peer(network, tiny_model):
    with Rig(network, tiny_model, **SLOW) as rig, ThreadPoolExecutor() as threads:
        stream(rig.start("prefill-0", "decode-0"), 1)
        rig.wait_until_idle()
        busy = threads.submit(stream, rig, 1, prompt=random_prompt(2000, 1))
        wait_until_loading(rig)
        receipt = stream(rig.start("prefill-1"), 1, prompt=[*PROMPT, 1])
        assert (receipt["prefill"], receipt["hits"]) == ("prefill-1", {"peer": 592})
        busy.result()


def test_a_dead_prefillers_pool_is_let_go(network, tiny_model):
    def mapped_pools():
        with open(f"/proc/{decoder.process.pid}/maps") as maps:
            return maps.read().count("memfd:kvfabric")

    with Rig(network, tiny_model, KVFABRIC_TRANSPORT="shm") as rig:
        prefiller = rig.add("prefill-0")
        decoder = rig.add("decode-0", host=prefiller.host)
        assert stream(rig.start(), 1)["lane"] == "mapped"
        before = mapped_pools()
        prefiller.kill()
        eventually(lambda: mapped_pools() < before)


@pytest.mark.parametrize("transport", ["tcp", "ucx:tcp"])
@pytest.mark.parametrize("is_ipv6", [False, True])
def test_workers_with_several_addresses_advertise_the_one_that_reaches(
    network, tiny_model, transport, is_ipv6
):
    with Rig(network, tiny_model, **{"gateway": GATEWAY_6} if is_ipv6 else {}) as rig:
        for name in WORKERS[:2]:
            (host := network.host()).ip("link add aside up type veth")
            host.ip("link set veth0 up")
            host.ip("address add 10.1.0.2/24 dev aside")
            host.ip("route add default via 10.1.0.1 dev aside")
            rig.add(name, f"--transport={transport}", host=host)
        receipt = stream(rig.start(), 2)
        assert (receipt["bytes"], receipt["fallbacks"]) == (599 * TOKEN_BYTES, [])
        address = rig.workers()["decode-0"]["address"]
        assert address.startswith(f"[{host.address_6}]" if is_ipv6 else host.address)
