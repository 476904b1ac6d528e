import asyncio

import pytest
import torch

from kvfabric.control.routing import Sampling
from kvfabric.engines.builtin.runner import BLOCK_TOKENS
from kvfabric.engines.builtin.sampler import sample
from kvfabric.handoff import pools as handoff_pools
from kvfabric.kv.keys import block_keys
from kvfabric.transports import Spans
from tests.engines.builtin.harness import generate, service
from tests.models import random_prompt, reference_tokens, save_tiny_model
from tests.support import until

TOKEN_BYTES = 3 * 2 * 2 * 16 * 4
BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES


@pytest.fixture
async def pools(tiny_model):
    async with service(tiny_model, "prefill") as prefiller, service(tiny_model) as decoder:
        yield prefiller, decoder


def cached_kv(adapter, prompt):
    keys = block_keys(adapter.worker.scope.root(), prompt, BLOCK_TOKENS)
    runner = adapter.engine.runner
    pages = runner.memory.view(runner.layout.layers, runner.layout.blocks, -1)
    return pages[:, adapter.engine.pool.match(keys)].cpu()


async def check_handoff(model, prefiller, decoder):
    prompt = random_prompt(20 * BLOCK_TOKENS + 1, 1)
    tokens, receipt, _ = await generate(decoder, prompt, 8, prefiller)
    assert (receipt.bytes, receipt.recomputed_tokens) == (20 * BLOCK_BYTES, 1)
    await until(lambda: not prefiller.blocks().in_use)
    assert cached_kv(decoder, prompt).numel() == receipt.bytes
    assert torch.equal(cached_kv(decoder, prompt), cached_kv(prefiller, prompt))
    assert tokens == reference_tokens(model, prompt, 8)


async def test_the_received_kv_is_byte_identical(tiny_model, pools):
    await check_handoff(tiny_model, *pools)


async def test_that_check_fails_when_the_transfer_is_sabotaged(tiny_model, pools, monkeypatch):
    honest = handoff_pools.spans_between

    def from_the_wrong_place(*arguments):
        remote, local, length = honest(*arguments).rows().T
        return Spans(remote + BLOCK_BYTES, local, length)

    monkeypatch.setattr(handoff_pools, "spans_between", from_the_wrong_place)
    with pytest.raises(AssertionError):
        await check_handoff(tiny_model, *pools)
    prompt = random_prompt(100, 2)
    tokens, _, _ = await generate(pools[1], prompt, 8, pools[0])
    assert tokens != reference_tokens(tiny_model, prompt, 8)


async def test_kv_moves_while_prefill_still_runs(pools):
    prefiller, decoder = pools
    runner, seen = prefiller.engine.runner, []
    run, loop = runner.run, asyncio.get_running_loop()

    def pausing_run(inputs, on_layer):
        def pause_until_the_decoder_has_read(layers):
            before = decoder.engine.runner.memory.clone()
            on_layer(layers)
            changed = until(lambda: not torch.equal(before, decoder.engine.runner.memory))
            asyncio.run_coroutine_threadsafe(changed, loop).result()
            seen.append((inputs[0].start, layers))

        return run(inputs, pause_until_the_decoder_has_read if inputs[0].start == 0 else None)

    runner.run = pausing_run
    _, receipt, _ = await generate(decoder, random_prompt(300, 3), 1, prefiller)
    assert seen == [(0, 1), (0, 2), (0, 3)]
    assert receipt.transferred_tokens == 299


async def test_a_second_request_computes_and_moves_only_the_rest(tiny_model, pools):
    prefiller, decoder = pools
    prefix, runner, computed = random_prompt(400, 4), prefiller.engine.runner, []
    await generate(decoder, [*prefix, 1, 2, 3], 2, prefiller)
    await until(lambda: not prefiller.blocks().in_use)
    run = runner.run
    runner.run = lambda inputs, *_: computed.append(len(inputs[0].tokens)) or run(inputs, *_)
    prompt = prefix + random_prompt(21, 5)
    tokens, receipt, cached = await generate(decoder, prompt, 6, prefiller)
    assert (cached, computed, receipt.bytes) == (400, [20], 20 * TOKEN_BYTES)
    assert tokens == reference_tokens(tiny_model, prompt, 6)


async def test_another_salt_shares_nothing(pools):
    prompt = random_prompt(64, 6)
    await generate(pools[1], prompt, 1, pools[0], salt="a")
    _, receipt, cached = await generate(pools[1], prompt, 1, pools[0], salt="b")
    assert (cached, receipt.transferred_tokens) == (0, 63)


async def test_kv_of_other_weights_is_refused_and_recomputed(tmp_path, tiny_model):
    other, prompt = save_tiny_model(tmp_path, seed=1), random_prompt(40, 7)
    async with service(other, "prefill") as prefiller, service(tiny_model) as decoder:
        tokens, receipt, _ = await generate(decoder, prompt, 6, prefiller)
    assert tokens == reference_tokens(tiny_model, prompt, 6)
    assert (receipt.bytes, receipt.recomputed_tokens) == (0, 40)
    assert "another prompt, model or revision" in receipt.fallbacks[0]
    assert receipt.fallback_causes == ["handoff_failed"]


async def test_full_pools_queue_and_preempt(tiny_model):
    small = {"kv_memory": 8 * BLOCK_BYTES}
    prompts = [random_prompt(30 + seed, seed) for seed in range(6)]
    async with (
        service(tiny_model, "prefill", **small) as prefiller,
        service(tiny_model, **small) as decoder,
    ):
        results = await asyncio.gather(*(generate(decoder, p, 60, prefiller) for p in prompts))
        await until(lambda: prefiller.blocks().in_use == decoder.blocks().in_use == 0)
    assert [r[0] for r in results] == [reference_tokens(tiny_model, p, 60) for p in prompts]
    assert any("preempted" in "".join(receipt.fallbacks) for _, receipt, _ in results)
    assert {cause for _, each, _ in results for cause in each.fallback_causes} == {"preempted"}
    assert all(receipt.transferred_tokens for _, receipt, _ in results)
    assert all(receipt.recomputed_tokens >= 1 for _, receipt, _ in results)


async def test_decoding_is_batched_as_requests_come_and_go(pools):
    _, decoder = pools
    runner, sizes = decoder.engine.runner, []
    run = runner.run
    runner.run = lambda inputs, *_: sizes.append(len(inputs)) or run(inputs, *_)
    requests = [generate(decoder, random_prompt(9, n), n, ignore_eos=True) for n in (10, 20, 30)]
    await asyncio.gather(*requests)
    assert (max(sizes), sizes[-1]) == (3, 1)


@pytest.mark.parametrize("delay_ms", [0, 1, 3, 8, 20, 60])
async def test_a_request_cancelled_at_any_stage_leaks_nothing(tiny_model, pools, delay_ms):
    prefiller, decoder = pools
    await generate(decoder, [1, 2], 1, prefiller)
    prompt = random_prompt(600, 8)
    task = asyncio.create_task(generate(decoder, prompt, 400, prefiller, ignore_eos=True))
    await asyncio.sleep(delay_ms / 1e3)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await until(lambda: prefiller.blocks().in_use == decoder.blocks().in_use == 0, timeout=5)
    tokens, _, _ = await generate(decoder, prompt, 4, prefiller)
    assert tokens == reference_tokens(tiny_model, prompt, 4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
async def test_half_precision_moves_half_the_bytes(tiny_model, dtype):
    prompt = random_prompt(33, 9)
    async with service(tiny_model, dtype=dtype) as one, service(tiny_model, dtype=dtype) as other:
        _, receipt, _ = await generate(other, prompt, 2, one)
        assert receipt.bytes == BLOCK_BYTES
        await until(lambda: not one.blocks().in_use)
        assert torch.equal(cached_kv(one, prompt), cached_kv(other, prompt))


def test_sampling_follows_temperature_and_top_p():
    logits = torch.tensor([0.1, 0.6, 0.3]).log()

    def shares(**settings):
        draws = [sample(logits, Sampling(1, **settings), position) for position in range(2000)]
        return [draws.count(token) / 2000 for token in range(3)]

    assert shares(temperature=1) == pytest.approx([0.1, 0.6, 0.3], abs=0.04)
    assert shares(temperature=0.5) == pytest.approx([1 / 46, 36 / 46, 9 / 46], abs=0.04)
    assert shares(temperature=1, top_p=0.8) == pytest.approx([0, 2 / 3, 1 / 3], abs=0.04)
    assert shares(temperature=1, top_p=0) == shares(temperature=0) == [0, 1, 0]
