"""A rank's events, with threading's in place of CUDA's, against vLLM's real scheduler."""

import contextlib
import threading
import time
from functools import partial

import pytest
import torch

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


def test_a_load_waits_for_the_steps_that_were_queued_before_it(engines):
    event = threading.Event()
    engines[1].halves[0]._worker_side._record_event = lambda: event
    check_that_no_kv_moves_before(event, *engines)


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
