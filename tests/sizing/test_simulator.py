"""The simulator's arithmetic, on traces whose answers can be worked out by hand."""

import pytest
from msgspec.structs import replace

from kvfabric.router.rates import Rates, TierRates
from kvfabric.scheduler.speeds import Speeds, Step
from kvfabric.sizing.simulator import Scenario, Simulator
from kvfabric.sizing.traces.reading import TraceEntry

SPEEDS = Speeds(
    prefill_token_s=1e-3,
    prefill_pair_s=1e-6,
    decode_steps=(Step(1, 0.01), Step(2, 0.02)),
    handoff_s=0,
    step_tokens=100,
    mixes_steps=False,
)
RATES = Rates(
    speeds=SPEEDS,
    token_bytes=1000,
    pool_tokens=100_000,
    link_bytes_per_s=1e15,
    prefill_workers=1,
    decode_workers=1,
)


def request(at_s, tokens, output=1, prefix=None):
    blocks = [] if prefix is None else [prefix * 1000 + n for n in range(tokens // 100)]
    return TraceEntry(at_s * 1e3, tokens, output, blocks)


def simulate(entries, itl_target=None, policy="cost", **changes):
    setup = Scenario(replace(RATES, **changes), 100, policy, itl_target=itl_target)
    return Simulator(setup, entries).run()


def test_prefill_grows_with_the_square_of_the_length_less_that_of_the_cached_part():
    tally = simulate([request(0, 1000, prefix=1), request(9, 2000), request(19, 2000, prefix=1)])
    assert tally.ttfts == pytest.approx([1.5 + 0.01, 4 + 0.01, 2.5 + 0.01])


def test_decode_slows_with_the_batch_and_with_its_contexts():
    pair = [request(0, 2, output=1001)] * 2
    assert simulate(pair[:1]).itls == pytest.approx([0.01])
    assert simulate(pair).itls == pytest.approx([0.02, 0.02], rel=0.01)
    speeds = replace(SPEEDS, decode_context_s=1e-5)
    assert simulate(pair[:1], speeds=speeds).itls == pytest.approx([0.01 + 502e-5])


def test_a_target_for_the_time_between_tokens_caps_the_batch():
    tally = simulate([request(0, 2, output=1001)] * 5, itl_target=0.035)
    assert (tally.rejected, max(tally.itls)) == (2, pytest.approx(0.03, rel=0.01))


@pytest.mark.parametrize(("mixes_steps", "waits"), [(False, 0.1), (True, 0)])
def test_on_a_colocated_worker_prefill_and_decode_hold_each_other_up(mixes_steps, waits):
    speeds = replace(SPEEDS, mixes_steps=mixes_steps)
    tally = simulate(
        [request(0, 2, output=1001), request(1, 1000)], prefill_workers=0, speeds=speeds
    )
    assert tally.ttfts[1] == pytest.approx(1.5 + waits, abs=0.01)
    assert tally.itls == pytest.approx([(10 + 1.5 + waits - 0.1) / 1000])
    assert tally.bytes_moved == 0


@pytest.mark.parametrize(("bytes_per_s", "seconds"), [(1e7, 0.1), (1e5, 1.5)])
def test_an_evicted_prefix_comes_from_a_tier_if_that_beats_recomputing(bytes_per_s, seconds):
    entries = [request(10 * at, 1000, prefix=prefix) for at, prefix in enumerate([1, 2, 1])]
    tier = TierRates(name="host", bytes=10**7, bytes_per_s=bytes_per_s)
    tally = simulate(entries, pool_tokens=1100, tiers=(tier,))
    assert tally.ttfts[2] == pytest.approx(seconds + 0.01, rel=0.1)


@pytest.mark.parametrize(("shared", "cached"), [(True, 1000), (False, 0)])
def test_only_a_shared_tier_serves_another_worker(shared, cached):
    tier = TierRates(name="tier", bytes=10**7, bytes_per_s=1e9, shared=shared)
    entries = [request(0, 1000, prefix=1), request(10, 1000, prefix=1)]
    tally = simulate(entries, policy="round-robin", prefill_workers=2, tiers=(tier,))
    assert tally.cached_tokens == cached


@pytest.mark.parametrize("prefill_workers", [0, 2])
def test_every_request_is_answered_though_pools_are_short_and_lengths_are_odd(prefill_workers):
    lengths = [(0, 0), (1, 5), (5000, 300), (950, 60), (100, 1), (999, 0)] * 5
    entries = [request(at / 10, *each, prefix=at % 4) for at, each in enumerate(lengths)]
    tally = simulate(entries, prefill_workers=prefill_workers, pool_tokens=1000, max_batch=2)
    assert len(tally.ttfts) == len(entries)
