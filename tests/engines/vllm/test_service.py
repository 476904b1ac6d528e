"""vLLM's scheduler on its host's cache, and borrowing from another host's, byte for byte."""

from unittest import mock

import msgspec
import pytest

from tests.cache.engines import Service
from tests.engines.vllm.stepped import run
from tests.engines.vllm.test_hybrid import SHAPES, computed, empty_pool, make, settle  # noqa: F401
from tests.engines.vllm.test_scheduler import answer_to, prompt_of
from tests.support import eventually


@pytest.fixture(scope="module")
def service():
    with Service("--host-cache=64MiB") as service:
        yield service


@pytest.fixture
def attached(make, service):  # noqa: F811
    return lambda layers, **more: make(layers, cache_service=service.name, **more)


def borrowing(lender, tokens):
    ticket = msgspec.to_builtins(lender.worker.cache.ticket())
    return {"kvfabric": {"fetch": {"ticket": ticket, "tokens": tokens}}}


@pytest.mark.parametrize("layers", ["ffff", *SHAPES])
def test_a_second_engine_and_another_host_resume_where_the_first_would(make, attached, layers):  # noqa: F811
    ranks = 1 if "s" in layers else 2  # A state is laid out by the number of ranks.
    first, second, far = attached(layers), attached(layers, ranks=ranks), make(layers)
    computed(first, prompt := prompt_of(180, layers))
    longer = prompt + prompt_of(50, 1)
    left = computed(far, longer, params=borrowing(first, 229))
    assert left <= 230 - 160
    assert computed(second, longer) == left


def test_a_turn_holds_no_block_of_a_prefix_that_the_service_has(attached):
    engine = attached("ffff")
    computed(engine, prompt := prompt_of(160, "turns"))
    holder = engine.side.adapter.holder
    with mock.patch.object(holder, "hold_chunks", wraps=holder.hold_chunks) as hold_chunks:
        request = engine.add(prompt + prompt_of(40, 1), 2)
        while not request.is_finished():
            engine.step()
            engine.worker.loop.run(engine.worker.cache.flush())  # A real step takes as long.
        settle(engine)
    assert {call.args[1] for call in hold_chunks.call_args_list} == {160}


def test_a_lender_that_lacks_the_prefix_leaves_the_request_its_own_tiers(make, attached):  # noqa: F811
    lender, engine = attached("ffff"), make("ffff", host_cache="1MiB")
    computed(engine, prompt := prompt_of(100, "only here"))
    empty_pool(engine)
    assert computed(engine, prompt, params=borrowing(lender, 96)) == 4


def test_requests_go_on_while_the_service_is_dead_and_hit_again_when_it_is_back(attached, service):
    engine, prompt = attached("ffff", ranks=2), prompt_of(100, "dies")
    computed(engine, prompt)
    empty_pool(engine)
    service.freeze()
    request = engine.add(prompt, 3)
    engine.step()
    service.kill()
    run([engine], request.is_finished)
    assert list(request.output_token_ids) == answer_to(prompt, 3)
    settle(engine)

    service.start()
    eventually(lambda: engine.worker.cache.tiers)
    assert computed(engine, prompt) == 4  # This is the pool's, and is saved again.
    empty_pool(engine)
    assert computed(engine, prompt) == 4
