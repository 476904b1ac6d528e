"""Workers that llm-d and Dynamo name by their addresses, byte for byte."""

import contextlib
import socket
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import torch
from vllm.v1.engine import FinishReason
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from kvfabric.base.errors import UsageError
from kvfabric.control.routing import Prompt
from kvfabric.worker import peer_port
from tests.engines.vllm import stepped
from tests.engines.vllm.hybrid import HybridEngine
from tests.engines.vllm.stepped import LAYERS, run
from tests.engines.vllm.test_hybrid import HOST, computed, empty_pool, settle
from tests.engines.vllm.test_scheduler import finish, loads, prompt_of
from tests.support import eventually, free_port

SECRET = "the secret of these tests"
PROMPT = prompt_of(180)


@pytest.fixture
def make(model, monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    with contextlib.ExitStack() as stack:

        def make(layers="ffff", role="kv_both", **options):
            options = {"router": None, "peer_port": free_port()} | options
            engine = HybridEngine(model, role, layers, **options)
            engine.port = options["peer_port"]
            return stack.enter_context(contextlib.closing(engine))

        yield make


def remote(port, name="an id", host="127.0.0.1"):
    return {"kv_request_id": name, "remote_host": host, "remote_port": port}


def for_prefiller(name="an id"):
    return {"remote_decoder": {"kv_request_id": name}}


def kv_hint(endpoint):
    action = KvHintAction("a1", "kv.fetch", "1.0", {"source_control_endpoint": endpoint})
    return KvHintsEnvelope("0.1", "m", [KvHintAction("a0", "kv.other", "1.0", {}), action])


# ---- both sides at once ----


@pytest.mark.parametrize("layers", ["ffff", "fwfw", "fsss"])
@pytest.mark.parametrize("first", ["prefiller", "decoder"])
def test_a_decoder_reads_while_its_named_prefiller_runs(make, layers, first):
    engines = prefiller, decoder = make(layers, "kv_producer"), make(layers, "kv_consumer")
    receipts = loads(decoder)
    if first == "prefiller":
        prefiller.add(PROMPT, params=for_prefiller())
    request = decoder.add(PROMPT, 4, {"remote_prefiller": remote(prefiller.port)})
    if first == "decoder":
        time.sleep(0.2)
        decoder.step()
        assert not decoder.blocks_in_use
        prefiller.add(PROMPT, params=for_prefiller())
    prefiller.step()
    # The prefiller stands still after the first of its three steps.
    run([decoder], lambda: decoder.caches[0][LAYERS[0]].view(torch.int32).any())
    finish(engines, request, PROMPT, computed=1)
    steps = receipts[0].timeline_ms
    assert steps["first_read"] < steps["prefilled"]


def test_a_requests_choices_share_one_offer_and_one_load(make):
    engines = prefiller, decoder = make(role="kv_producer"), make(role="kv_consumer")
    receipts = loads(decoder)
    for _ in range(3):
        prefiller.add(PROMPT, params=for_prefiller())
    params = {"remote_prefiller": remote(prefiller.port)}
    first, *others = (decoder.add(PROMPT, 4, params) for _ in range(3))
    finish(engines, first, PROMPT, computed=1)
    assert [decoder.computed[each.request_id] for each in others] == [4 + 3] * 2
    assert len(receipts) == 1


def test_a_decoder_that_is_aborted_at_once_frees_its_prefiller(make):
    prefiller, decoder = make(role="kv_producer"), make(role="kv_consumer")
    theirs = prefiller.add(PROMPT, params=for_prefiller())
    run([prefiller], theirs.is_finished)
    request = decoder.add(PROMPT, 4, {"remote_prefiller": remote(prefiller.port)})
    decoder.scheduler.finish_requests(request.request_id, type(request.status).FINISHED_ABORTED)
    run([prefiller], lambda: not prefiller.blocks_in_use, timeout=5)


def test_a_prefiller_that_has_restarted_is_read_at_once(make):
    decoder, port = make(role="kv_consumer"), free_port()
    for life in "first", "second":
        prefiller, prompt = make(role="kv_producer", peer_port=port), prompt_of(100, life)
        prefiller.add(prompt, params=for_prefiller(life))
        request = decoder.add(prompt, 4, {"remote_prefiller": remote(port, life)})
        finish([prefiller, decoder], request, prompt, computed=1)
        prefiller.close()
        prefiller.close = lambda: None
        time.sleep(0.1)


@pytest.mark.parametrize("recompute", [True, False])
def test_a_prefiller_that_is_not_there_follows_the_policy(make, monkeypatch, caplog, recompute):
    monkeypatch.setattr(peer_port, "TICK_S", 0.05)
    decoder, port = make(role="kv_consumer", recompute=recompute), free_port()
    request = decoder.add(PROMPT, 4, {"remote_prefiller": remote(port)})
    if recompute:
        finish([decoder], request, PROMPT, computed=180)
    else:
        run([decoder], request.is_finished)
        assert decoder.replies[request.request_id].finish_reason == FinishReason.ERROR
    assert f"127.0.0.1:{port}: no worker with our secret answers there" in caplog.text


def test_each_data_parallel_rank_has_a_port_of_its_own(make, monkeypatch):
    port, plan = free_port(), HybridEngine._layers

    def as_rank_3(engine, spec):
        engine.config.parallel_config.data_parallel_index = 3
        return plan(engine, spec)

    decoder = make(role="kv_consumer")
    monkeypatch.setattr(HybridEngine, "_layers", as_rank_3)
    prefiller = make(role="kv_producer", peer_port=port - 3)
    prefiller.add(PROMPT, params=for_prefiller())
    request = decoder.add(PROMPT, 4, {"remote_prefiller": remote(port)})
    finish([prefiller, decoder], request, PROMPT, computed=1)


# ---- a peer's prefix ----


@pytest.mark.parametrize("layers", ["ffff", "fwfw", "fsss"])
@pytest.mark.parametrize("place", ["pool", "tiers"])
def test_a_named_peer_lends_from_wherever_it_has_the_prefix(make, layers, place):
    peer, engine = make(layers, **HOST if place == "tiers" else {}), make(layers)
    computed(peer, PROMPT)
    if place == "tiers":
        empty_pool(peer)
    receipts, longer = loads(engine), PROMPT + prompt_of(50, 1)
    left = computed(engine, longer, params={"remote_kv_source": remote(peer.port)}, peers=[peer])
    assert left <= 230 - 160
    assert receipts[0].transferred_tokens == 230 - left
    settle(peer)


@pytest.mark.parametrize("field", ["kv_hints", "kv_transfer_params"])
def test_dynamos_fetch_is_obeyed_also_by_a_prefiller(make, field):
    peer, engine = make(), make(role="kv_producer", **HOST)
    computed(peer, PROMPT)
    hint, params = kv_hint(f"tcp://127.0.0.1:{peer.port}"), {"do_remote_decode": True}
    if field == "kv_hints":
        with mock.patch.object(stepped, "Request", partial(stepped.Request, kv_hints=hint)):
            request = engine.add(PROMPT, params=params)
    else:
        request = engine.add(PROMPT, params=params | {"kv_hint": msgspec.to_builtins(hint)})
    run([peer, engine], request.is_finished)
    assert engine.computed[request.request_id] == 180 - 176
    assert engine.replies[request.request_id].kv_transfer_params["do_remote_prefill"]


def test_prompts_of_one_length_from_one_peer_each_get_their_own_prefix(make):
    peer, engine = make(), make()
    prompts = [prompt_of(100, seed) for seed in range(3)]
    for prompt in prompts:
        computed(peer, prompt)
    requests = [engine.add(each, 1, {"remote_kv_source": remote(peer.port)}) for each in prompts]
    run([peer, engine], lambda: all(each.is_finished() for each in requests))
    assert [engine.computed[each.request_id] for each in requests] == [4] * 3


def test_a_peer_without_the_prefix_leaves_the_request_its_own_tiers(make):
    peer, engine = make(**HOST), make(**HOST)
    computed(engine, PROMPT)
    empty_pool(engine)
    assert computed(engine, PROMPT, params={"remote_kv_source": remote(peer.port)}) == 20


# ---- input from outside ----


@pytest.mark.parametrize("place", ["pool", "tiers", "offer"])
def test_a_request_reads_nothing_of_another_salts(make, place):
    peer, engine = make(**HOST), make()
    request = peer.add(PROMPT, salt="theirs", params=for_prefiller() if place == "offer" else None)
    run([peer], request.is_finished)
    if place == "tiers":
        settle(peer)
        empty_pool(peer)
    field = "remote_prefiller" if place == "offer" else "remote_kv_source"
    assert computed(engine, PROMPT, params={field: remote(peer.port)}, peers=[peer]) == 180


def test_only_our_router_can_say_which_tenant_a_request_is_of(make, tmp_path):
    prompt, disk = Prompt([], tenant="theirs"), {"disk_cache": str(tmp_path)}
    claim = {
        "params": {"kvfabric": {"scope": prompt.folded_fields()}},
        "salt": prompt.folded_salt(),
    }
    first, second = (make(router="127.0.0.1:9", **disk) for _ in range(2))
    for engine, left in (first, 180), (second, 20), (make(**disk), 180):
        request = engine.add(PROMPT, **claim)
        run([engine], request.is_finished)
        settle(engine)
        assert engine.computed[request.request_id] == left


def test_a_worker_with_another_secret_is_told_nothing(make, monkeypatch, caplog):
    monkeypatch.setattr(peer_port, "TICK_S", 0.05)
    monkeypatch.setenv("KVFABRIC_SECRET", "the secret of another cluster")
    stranger = make()
    computed(stranger, PROMPT)
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    params = {"remote_kv_source": remote(stranger.port)}
    assert computed(make(), PROMPT, params=params, peers=[stranger]) == 180
    assert "no worker with our secret answers there" in caplog.text


@pytest.fixture
def listener():
    """Any server but a worker."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0.3)
        yield SimpleNamespace(port=server.getsockname()[1], accept=server.accept)


def test_any_other_server_gets_a_greeting_and_is_then_left_alone(make, listener, monkeypatch):
    monkeypatch.setattr(peer_port, "TICK_S", 0.05)
    monkeypatch.setattr(peer_port, "SHUNNED_TICKS", 1000)
    engine, params = make(), {"remote_kv_source": remote(listener.port)}
    assert computed(engine, PROMPT, params=params) == 180
    with listener.accept()[0] as connection:
        connection.settimeout(5)
        assert len(connection.makefile("rb").read()) == 10  # ZeroMQ's signature, and the end.
    assert computed(engine, prompt_of(100, 1), params=params) == 100
    with pytest.raises(TimeoutError):
        listener.accept()


def test_only_so_many_strange_addresses_are_tried_at_a_time(make, monkeypatch, caplog):
    monkeypatch.setattr(peer_port, "MOST_UNPROVED", 2)
    peer, engine = make(), make()
    known = {"remote_kv_source": remote(peer.port)}
    computed(engine, prompt_of(50), params=known)
    for seed in range(3):
        engine.add(prompt_of(50, seed + 1), params={"remote_prefiller": remote(free_port())})
    eventually(lambda: engine.step() or "2 other addresses have yet to answer" in caplog.text)
    computed(peer, PROMPT)
    request = engine.add(PROMPT, params=known)
    run([peer, engine], request.is_finished)
    assert engine.computed[request.request_id] == 4


def ticket_to(address):
    ticket = {"id": "t", "producer": "p", "incarnation": "i", "address": address}
    return {"do_remote_prefill": True, "kvfabric": {"ticket": ticket}}


def test_without_a_secret_no_named_address_is_tried(make, listener, monkeypatch, caplog):
    monkeypatch.delenv("KVFABRIC_SECRET")
    with pytest.raises(UsageError, match="`peer_port` needs a cluster secret"):
        make()
    engine = make(peer_port=None)
    for seed, params in enumerate(
        [
            {"remote_kv_source": remote(listener.port)},
            {"remote_prefiller": remote(listener.port)},
            {"kv_hint": msgspec.to_builtins(kv_hint(f"tcp://127.0.0.1:{listener.port}"))},
            ticket_to("192.0.2.1:9"),
        ]
    ):
        caplog.clear()
        assert computed(engine, prompt_of(50, seed), params=params) == 50
        assert "cannot prove that it is a worker" in caplog.text
    with pytest.raises(TimeoutError):
        listener.accept()


def test_malformed_parameters_are_recomputed_with_their_cause(make, listener, caplog):
    engine, port = make(), listener.port
    cases = [
        ({"remote_prefiller": remote(port, host="localhost")}, "no worker's IP address"),
        ({"remote_prefiller": remote(port, host="0.0.0.0")}, "no worker's IP address"),
        ({"remote_prefiller": remote(port, host="x\n" * 9999)}, "no worker's IP address"),
        ({"remote_prefiller": remote(port, host="127.0.0.1:1;127.0.0.1")}, "no worker's IP"),
        ({"remote_prefiller": remote(port, name=None)}, "has no kv_request_id"),
        ({"remote_prefiller": "text"}, "has no kv_request_id"),
        ({"remote_prefiller": remote(1 << 16)}, "remote_prefiller is malformed"),
        ({"remote_kv_source": remote(None)}, "remote_kv_source is malformed"),
        ({"remote_kv_source": [1]}, "remote_kv_source is malformed"),
        ({"remote_kv_source": remote(port, host="\ud800")}, "no worker's IP address"),
        ({"kv_hint": {"actions": 5}}, "KV hint is malformed"),
        ({"kv_hint": msgspec.to_builtins(kv_hint(None))}, "kv.fetch is malformed"),
        ({"kv_hint": msgspec.to_builtins(kv_hint("ipc:///run/a:1"))}, "is not an address"),
        (ticket_to(f"localhost:{port}"), "no worker's IP address"),
        ({"remote_decoder": "text"}, ""),
    ]
    for seed, (params, cause) in enumerate(cases):
        caplog.clear()
        assert computed(engine, prompt_of(50, seed), params=params) == 50
        assert cause in caplog.text and len(caplog.text) < 500 and caplog.text.count("\n") <= 1
    with pytest.raises(TimeoutError):
        listener.accept()
