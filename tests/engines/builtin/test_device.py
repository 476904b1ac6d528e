"""What the built-in engine does differently on a GPU."""

import asyncio
import threading

import pytest
import torch

from kvfabric.engines.builtin.chunking import chunk_at, find_chunk_tokens
from kvfabric.engines.builtin.progress import DeviceProgress
from tests.engines.builtin.harness import generate, service
from tests.models import random_prompt, reference_tokens
from tests.transports.gpu import emulated


@pytest.mark.parametrize(
    ("tokens_per_s", "fitting", "most", "chunk"),
    [
        (32_000, 1 << 20, 16_384, 8192),  # an H100 with 8 billion parameters
        (3_000, 1 << 20, 16_384, 1024),
        (300, 1 << 20, 16_384, 256),
        (32_000, 3000, 16_384, 2048),
        (10**6, 1 << 20, 3000, 3000),
    ],
)
def test_the_chunk_is_as_large_as_the_device_is_quick_and_roomy(tokens_per_s, fitting, most, chunk):
    def time_step(tokens):
        return tokens / tokens_per_s if tokens <= fitting else None

    assert find_chunk_tokens(time_step, most) == chunk


@pytest.mark.parametrize(("reserved_after", "fits"), [(400, True), (700, False)])
async def test_a_trial_step_fits_if_it_leaves_half_of_the_free_memory(
    tiny_model, monkeypatch, reserved_after, fits
):
    reserved = iter([100, reserved_after])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 8000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: next(reserved))
    async with service(tiny_model) as worker:
        assert (worker.engine.runner._time_prefill(512) is not None) == fits


def test_chunks_shrink_deep_in_a_long_prompt():
    assert [chunk_at(at, 8192) for at in (0, 16_384, 122_880, 10**7)] == [8192, 8192, 2048, 256]


async def test_prefill_takes_the_devices_chunks(tiny_model):
    async with service(tiny_model) as worker:
        runner, steps, prompt = worker.engine.runner, [], random_prompt(700, 0)
        run, runner.prefill_step_tokens = runner.run, 512
        runner.run = lambda inputs, *rest: steps.append(len(inputs[0].tokens)) or run(inputs, *rest)
        tokens, _, _ = await generate(worker, prompt, 2)
    assert (steps, tokens) == ([512, 188, 1], reference_tokens(tiny_model, prompt, 2))


async def test_a_handoff_waits_for_the_end_of_the_last_step(tiny_model):
    async with service(tiny_model, "prefill") as prefiller, service(tiny_model) as decoder:
        runner = decoder.engine.runner
        runner.progress.last_step, before = threading.Event(), runner.memory.clone()
        answer = asyncio.create_task(generate(decoder, random_prompt(100, 0), 1, prefiller))
        await asyncio.sleep(0.5)
        assert torch.equal(before, runner.memory)
        runner.progress.last_step.set()
        assert (await answer)[1].transferred_tokens == 99


def test_a_step_ends_only_when_its_writes_have_run(monkeypatch):
    stream, layer = emulated.Stream(1), emulated.Array(8, gpu=1)
    monkeypatch.setattr(torch.cuda, "Event", emulated.Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    progress = DeviceProgress(torch.device("cuda", 1))
    with stream.held():
        stream.fill(layer, 1)
    progress.end_step()
    assert layer.get().all() and progress.last_step.cuda_event
