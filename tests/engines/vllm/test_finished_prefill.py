"""A decoder takes a finished prefill's ticket at its word for giving blocks, and for no more."""

import re
import threading
from unittest import mock

import msgspec
import pytest
from vllm.v1.request import RequestStatus

from kvfabric.control.records import Ticket
from kvfabric.handoff.tickets import stating
from tests.engines.vllm import test_scheduler
from tests.engines.vllm.stepped import run
from tests.engines.vllm.test_scheduler import finish, loads, prefilled, prompt_of

pair = test_scheduler.pair


@pytest.fixture
def hold_up():
    """Blocks an engine's event loop, and returns the event that lets it go on."""
    go_on = threading.Event()

    def hold(engine):
        engine.worker.loop.post(go_on.wait, 30)
        return go_on

    yield hold
    go_on.set()


def over_http(params):
    return msgspec.json.decode(msgspec.json.encode(params))


def ticket_in(params):
    return msgspec.convert(params["kvfabric"]["ticket"], Ticket)


def with_ticket(params, **changes):
    ticket = msgspec.structs.replace(ticket_in(params), **changes)
    return params | {"kvfabric": {"ticket": msgspec.to_builtins(ticket)}}


@pytest.mark.parametrize("window", [None, 17])
def test_blocks_are_given_in_the_first_step_though_the_prefiller_has_not_answered(
    pair, hold_up, window
):
    engines = prefiller, decoder = pair(ours={"ranks": 2}, window=window)
    params = over_http(prefilled(prefiller, prompt := prompt_of(50)))
    answers = hold_up(prefiller)
    request = decoder.add(prompt, 4, params)
    decoder.step()
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    answers.set()
    finish(engines, request, prompt, computed=1)


def test_the_ranks_may_finish_before_their_scheduler_has_asked_for_the_offer(pair, hold_up):
    engines = prefiller, decoder = pair()
    prompt = prompt_of(50)
    run([prefiller], prefiller.add(prompt).is_finished)
    params, receipts = prefilled(prefiller, prompt), loads(decoder)
    asks = hold_up(decoder)
    request = decoder.add(prompt, 4, params)
    run(engines, lambda: receipts, timeout=10)
    asks.set()
    finish(engines, request, prompt, computed=1)
    assert receipts[0].hits == {"pool": 48}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("used", "every reader has released the lease"),
        ("unknown", "no such offer as the ticket states"),
        ("of another life", "it has restarted"),
        # The scheduler's reader sees the real key, and the ranks' are not confirmed.
        ("of another prompt", "another prompt|no such offer as the ticket states"),
    ],
)
def test_a_ticket_whose_terms_are_untrue_ends_in_a_recompute(pair, fault, reason):
    engines = prefiller, decoder = pair(ours={"ranks": 2})
    params = prefilled(prefiller, prompt := prompt_of(50))
    if fault == "of another prompt":
        other = prefilled(prefiller, prompt_of(50, 1))
        untrue = with_ticket(other, terms=ticket_in(params).terms)
    else:
        changes = {"unknown": {"id": "x"}, "of another life": {"incarnation": "x"}}
        untrue = with_ticket(params, **changes.get(fault, {}))
    used = decoder.add(prompt, 4, params)
    run(engines, used.is_finished)
    run([decoder], decoder.scheduler.reset_prefix_cache)
    receipts = loads(decoder)
    finish(engines, decoder.add(prompt, 4, untrue), prompt, computed=50)
    assert re.search(reason, receipts[0].fallbacks[0])


@pytest.mark.parametrize(
    "metadata",
    [b"\x81\xa1x" + b"\x91" * 5000 + b"\x00", b"\x81\xa4miss\xa1\xff"],
    ids=["nested too deeply", "not UTF-8"],
)
def test_a_tickets_unreadable_metadata_does_not_stop_the_engine(pair, hold_up, metadata):
    engines = prefiller, decoder = pair()
    with mock.patch("kvfabric.handoff.offer.stating", wraps=stating) as issuing:
        params, receipts = prefilled(prefiller, prompt := prompt_of(50)), loads(decoder)
    ticket, offered = issuing.call_args.args
    terms = msgspec.structs.replace(offered, blocks=[], metadata=metadata)
    asks = hold_up(decoder)
    request = decoder.add(prompt, 4, with_ticket(params, terms=stating(ticket, terms).terms))
    run(engines, lambda: receipts, timeout=10)
    asks.set()
    finish(engines, request, prompt, computed=1)


@pytest.mark.parametrize("terms", [b"", b"junk"], ids=["of an older release", "unreadable"])
def test_a_ticket_without_terms_waits_for_its_offer(pair, hold_up, terms):
    engines = prefiller, decoder = pair()
    params = with_ticket(prefilled(prefiller, prompt := prompt_of(50)), terms=terms)
    answers = hold_up(prefiller)
    request = decoder.add(prompt, 4, params)
    decoder.step()
    assert not decoder.blocks_in_use
    answers.set()
    finish(engines, request, prompt, computed=1)
