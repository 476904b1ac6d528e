"""A rank's events, with threading's in place of CUDA's, against vLLM's real scheduler."""

import contextlib
import threading
import time
from functools import partial

import pytest
import torch

from kvfabric.engines.vllm.metadata import StepOrders
from tests.engines.vllm import stepped
from tests.engines.vllm.stepped import SteppedEngine, run
from tests.engines.vllm.test_scheduler import answer_to, prompt_of, streamed


@pytest.fixture
def engines(model):
    with (
        contextlib.closing(SteppedEngine(model, "kv_producer")) as prefiller,
        contextlib.closing(SteppedEngine(model, "kv_consumer")) as decoder,
    ):
        yield prefiller, decoder


def check_that_no_kv_moves_before(event, prefiller, decoder):
    prompt = prompt_of(40)
    # The prefill must not finish yet, since the end of a request proves that its steps have run.
    prefiller.add = partial(prefiller.add, max_tokens=3)
    _, request = streamed(prefiller, decoder, prompt)
    prefiller.step()
    until = time.monotonic() + 1
    run([decoder], lambda: time.monotonic() > until)
    assert not any(layer.any() for layer in decoder.caches[0].values())
    event.set()
    run([prefiller, decoder], lambda: request.request_id in decoder.replies)
    assert decoder.tokens[request.request_id][40:] == answer_to(prompt, 4)
    assert decoder.computed[request.request_id] < 10


def test_the_first_load_waits_for_what_was_queued_as_the_engine_started(engines):
    event = threading.Event()
    engines[1].halves[0]._worker_side._record_event = lambda: event
    check_that_no_kv_moves_before(event, *engines)


def hold_later_steps(decoder):
    """Return an event that stands for all the steps after the first."""
    side, first, later = decoder.halves[0]._worker_side, threading.Event(), threading.Event()
    first.set()
    side._record_event = lambda: first
    side.begin(StepOrders())
    side._record_event = lambda: later
    return later


def test_a_load_does_not_wait_for_the_step_in_flight_since_vllm_defers_its_frees(model):
    with (
        contextlib.closing(SteppedEngine(model, "kv_producer")) as prefiller,
        contextlib.closing(SteppedEngine(model, "kv_consumer", overlap=True)) as decoder,
    ):
        assert decoder.scheduler.defer_block_free
        hold_later_steps(decoder)
        _, request = streamed(prefiller, decoder, prompt_of(40))
        run([prefiller, decoder], lambda: request.request_id in decoder.replies)
        assert decoder.computed[request.request_id] < 10


def test_a_load_waits_for_the_step_in_flight_where_vllm_does_not_defer_frees(engines):
    engines[1].halves[0]._worker_side._defers_frees = False
    check_that_no_kv_moves_before(hold_later_steps(engines[1]), *engines)


def test_vllm_defers_a_prefillers_frees_exactly_if_the_connector_counts_on_it(model):
    with contextlib.closing(SteppedEngine(model, "kv_producer", overlap=True)) as engine:
        assert engine.scheduler.defer_block_free == engine.halves[0]._worker_side._defers_frees


def test_a_layer_is_announced_only_once_its_event_has_completed(engines):
    event = threading.Event()
    engines[0].halves[0]._worker_side._record_event = lambda: event
    check_that_no_kv_moves_before(event, *engines)


def test_layers_may_be_allocations_of_their_own(model, monkeypatch):
    def allocate_apart(*arguments):
        views = allocate_together(*arguments)
        return {name: torch.zeros_like(view) for name, view in views.items()}

    allocate_together = stepped.allocate_kv_cache
    monkeypatch.setattr(stepped, "allocate_kv_cache", allocate_apart)
    with (
        contextlib.closing(SteppedEngine(model, "kv_producer")) as prefiller,
        contextlib.closing(SteppedEngine(model, "kv_consumer")) as decoder,
    ):
        event = threading.Event()
        decoder.halves[0]._worker_side._record_event = lambda: event
        check_that_no_kv_moves_before(event, prefiller, decoder)
