"""The usage on every route, with a prefill worker and without one."""

import secrets

import pytest

from tests.e2e.processes import Up
from tests.engines.vllm.servers import SIZES, SMALL, START_S
from tests.engines.vllm.usage import REQUESTS, ask, assert_usage_is_true, cached_in
from tests.support import kvfabric

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def running(model):
    pools = ["--engine=vllm", "--decode-args=--enable-prompt-tokens-details", "--kv-memory=64MiB"]
    with Up(model, *pools, *SIZES, "--", *SMALL, timeout=START_S) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=[1, 0], ids=["handed over", "decoder alone"])
def prefillers(request, running):
    done = kvfabric("scale", "--url", running.url, "--prefill", request.param, timeout=START_S)
    assert done.returncode == 0, done.stderr
    return request.param


@pytest.mark.parametrize("case", REQUESTS)
def test_the_usage_is_that_of_one_plain_vllm(running, prefillers, case):
    assert_usage_is_true(running, case, is_handed_over=bool(prefillers))


@pytest.mark.parametrize("case", ["choices", "choices stream"])
def test_choices_never_count_each_others_blocks_as_cached(running, prefillers, case):
    path, body = REQUESTS[case]
    for _ in range(24):
        usages, receipt = ask(running.url, path, body | {"cache_salt": secrets.token_hex()})
        assert ({cached_in(usage) for usage in usages}, receipt["hits"]) == ({0}, {})
        prompt_tokens = usages[-1]["prompt_tokens"]
        moved = (prompt_tokens, 1) if prefillers else (0, prompt_tokens)
        assert (receipt["transferred_tokens"], receipt["recomputed_tokens"]) == moved
