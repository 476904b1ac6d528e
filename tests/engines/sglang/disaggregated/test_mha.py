"""One decode server and its prefill servers, on the encrypted lane. The slow tests come last."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.engines.sglang.disaggregated.pairs import (
    IDLE,
    LENGTHS,
    ON,
    Server,
    check_pair,
    fresh_prompts,
    router_of,
    tokens_of,
    tokens_or_none,
)
from tests.engines.sglang.servers import flush, sglang
from tests.engines.vllm.servers import metric
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)
slow = pytest.mark.skipif("QUICK" in os.environ, reason="it starts more servers, and is not quick")
LANE = "tcp-encrypted"
SETTINGS = ON | {"KVFABRIC_TRANSPORT": "tcp", "KVFABRIC_ENCRYPT": "1"}
TOKEN_BYTES = 3 * 2 * 2 * 16 * 4
# Otherwise the router would hide a failure by trying again, or shun a server for minutes.
FRANK = ["--disable-retries", "--disable-circuit-breaker", "--disable-health-check"]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def servers(tiny_model, faults, tmp_path_factory):
    faulty = SETTINGS | {"FAULTS": str(faults), "KVFABRIC_TRANSFER_TIMEOUT": "4"}
    tier = str(tmp_path_factory.mktemp("tier"))
    with (
        sglang(tiny_model, IDLE) as plain,
        Server("prefill", tiny_model, env=faulty, disk_cache=tier) as prefill,
        Server("decode", tiny_model, env=SETTINGS) as decode,
        router_of(prefill, decode, *FRANK) as router,
    ):
        yield router, plain.wait_until_healthy(), prefill, decode


@contextlib.contextmanager
def ordered(faults, fault):
    (faults / "under way").unlink(missing_ok=True)
    (faults / fault).touch()
    try:
        yield
    finally:
        (faults / fault).unlink(missing_ok=True)


def test_a_pair_gives_a_plain_server_s_tokens(servers):
    check_pair(*servers, LANE, TOKEN_BYTES)


def test_the_control_that_drops_the_writes_gives_other_tokens(servers, faults):
    router, plain, *_ = servers
    with ordered(faults, "drop"):
        for prompt in fresh_prompts(LENGTHS[1:]):
            assert tokens_of(router, prompt) != tokens_of(plain, prompt)


def test_a_prefix_from_our_hicache_backend_is_handed_over(servers):
    router, plain, prefill, decode = servers
    (prompt,) = fresh_prompts([600])

    def tier_events(event):
        return metric(prefill.url, "kvfabric_tier_events_total", event=event)

    def backed_up():
        return metric(prefill.url, "sglang:backuped_tokens_total")

    for server in prefill, decode:
        flush(server.running)
    before, hits = backed_up(), tier_events("hits")
    assert tokens_of(router, prompt) == tokens_of(plain, prompt)
    eventually(lambda: backed_up() >= before + 592)
    for server in prefill, decode:
        flush(server.running)
    tokens_of(router, fresh_prompts([900])[0])  # It overwrites the pages in both pools.
    assert tokens_of(router, prompt) == tokens_of(plain, prompt)
    eventually(lambda: tier_events("hits") > hits)


def in_mid_transfer(servers, faults, harm, mend=lambda: None):
    """Whatever is answered during the harm and after it must be right."""
    router, plain, prefill, _ = servers
    victim, bystander = fresh_prompts([608, 304])

    def computed():
        return metric(prefill.url, "sglang:realtime_tokens_total", mode="prefill_compute")

    before = computed()
    with ThreadPoolExecutor(2) as clients:
        with ordered(faults, "prolong"):
            answers = [clients.submit(tokens_or_none, router, victim)]
            eventually((faults / "under way").exists)
            answers.append(clients.submit(tokens_or_none, router, bystander))
            # Until its two sides have met, which precedes its prefill, SGLang leaves a request
            # whose other side fails to a timeout of 300 s, whatever the engine.
            eventually(lambda: computed() > before + len(victim), 60)
            harm()
        mend()
        for prompt, answer in zip([victim, bystander], answers, strict=True):
            wanted = tokens_of(plain, prompt)
            assert (got := answer.result() or []) == wanted[: len(got)]
    eventually(lambda: tokens_or_none(router, [1, 2, 3]), 60)
    check_pair(*servers, LANE, TOKEN_BYTES)
    return answers[0].result()


@pytest.mark.parametrize("side", [2, 3], ids=["prefill", "decode"])
def test_an_abort_in_mid_transfer(servers, faults, side):
    def abort():
        request = {"abort_all": True}
        servers[side].running.http.post("/abort_request", json=request).raise_for_status()
        time.sleep(1)  # The write goes on while the scheduler acts on that.

    assert not in_mid_transfer(servers, faults, abort)


def test_a_decode_server_that_is_frozen_in_mid_transfer(servers, faults):
    *_, prefill, decode = servers
    before = prefill.failures()

    def freeze():
        decode.signal("suspend")
        eventually(lambda: prefill.failures() > before)

    assert not in_mid_transfer(servers, faults, freeze, lambda: decode.signal("resume"))


def lose_prefill(servers, signal):
    """Wait until the decode server has missed its heartbeats, which outlasts our timeout."""
    *_, prefill, decode = servers
    before = decode.running.output().count("Lost connection with prefill")
    prefill.signal(signal)
    eventually(lambda: decode.running.output().count("Lost connection with prefill") > before, 120)


def test_a_prefill_server_that_is_frozen_in_mid_transfer(servers, faults):
    freeze, thaw = partial(lose_prefill, servers, "suspend"), partial(servers[2].signal, "resume")
    assert not in_mid_transfer(servers, faults, freeze, thaw)


@pytest.mark.parametrize(
    ("prefill_ranks", "decode_ranks"), [(2, 1), pytest.param(1, 2, marks=slow)]
)
def test_unequal_tensor_parallelism(servers, tiny_model, prefill_ranks, decode_ranks):
    _, plain, prefill, decode = servers
    role = "prefill" if prefill_ranks > decode_ranks else "decode"
    with Server(role, tiny_model, "--tp-size=2", env=SETTINGS) as wide:
        pair = (wide, decode) if role == "prefill" else (prefill, wide)
        with router_of(*pair) as router:
            check_pair(router, plain, *pair, LANE, TOKEN_BYTES)


@slow
def test_a_prefill_server_that_is_killed_in_mid_transfer(servers, faults):
    kill = partial(lose_prefill, servers, "kill")
    assert not in_mid_transfer(servers, faults, kill, servers[2].restart)


@slow
def test_a_decode_server_that_is_killed_in_mid_transfer(servers, faults):
    *_, prefill, decode = servers
    before = prefill.failures()

    def kill():
        decode.signal("kill")
        eventually(lambda: prefill.failures() > before)

    assert not in_mid_transfer(servers, faults, kill, decode.restart)
    assert "failed: it has gone" in prefill.running.output()


@slow
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_side_with_mooncake_s_engine_is_named_at_once(servers, tiny_model, role):
    *_, prefill, decode = servers
    backend = "--disaggregation-transfer-backend=mooncake_tcp"
    with Server(role, tiny_model, backend, env={}) as other:
        pair = (other, decode) if role == "prefill" else (prefill, other)
        with router_of(*pair, *FRANK) as router:
            assert tokens_or_none(router, fresh_prompts([100])[0]) is None
        said = "Session kvfabric://" if role == "prefill" else "does not use kvfabric's engine"
        assert said in pair[0].running.output()
        assert "kvfabric carries" not in other.running.output()


@slow
def test_a_server_whose_plug_in_is_left_out_stops(tiny_model):
    with Server("decode", tiny_model, env=ON | {"SGLANG_PLUGINS": "cpu_stand_ins"}) as server:
        assert server.running.process.wait(300)
        assert "must be 'te' or 'tent', got 'kvfabric'" in server.running.output()
