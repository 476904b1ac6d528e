"""The forecast for more host memory, beside real host tiers."""

import random
from array import array

import pytest

from kvfabric.control.routing import TierUse
from kvfabric.kv.keys import hints_of
from kvfabric.router.misses.forecast import HIGHEST_RATE, SAMPLED_ENTRIES, Forecast, Sample
from kvfabric.router.misses.shadow import ShadowCache
from tests.router.replay import CHUNK_BYTES, Host, Setup, agents, key_of, replay


@pytest.mark.parametrize("setup", [Setup(400, 100), Setup(400, 100, hosts=2, copies=2)])
def test_the_forecast_for_twice_the_memory_is_within_two_points_of_a_replay(setup):
    requests = agents(sessions=150, at_once=30, longest=90)
    now, twice = replay(requests, setup), replay(requests, setup._replace(slots=2 * setup.slots))
    assert twice.hit_rate > now.hit_rate + 0.1
    assert now.forecasts[2] == pytest.approx(twice.hit_rate, abs=0.02)


def test_a_shadow_hits_what_a_real_tier_of_its_size_does():
    host, shadow = Host(Setup(slots=300, pool=1)), ShadowCache(299)  # Entries have headers.
    real = shadowed = 0
    for request in agents(sessions=100, at_once=20, longest=60):
        keys = list(map(key_of, request.chunks))
        names = host.store.names_of(keys)
        held = host.count(names)
        host.store.touch(names[:held], CHUNK_BYTES, hit=True)
        host.save(keys, names)
        real += held
        shadowed += shadow.use(hints_of(keys), pooled=0)
    assert shadowed == pytest.approx(real, rel=0.02)


def test_a_shadow_stays_within_its_size_while_that_and_the_sampling_change():
    rng, shadow = random.Random(0), ShadowCache(50)
    for _ in range(5000):
        shadow.capacity, rate = rng.randint(40, 60), rng.uniform(0.5, 1)
        session = rng.randrange(12)
        chunks = range(100 * session, 100 * session + rng.randint(1, 30))
        shadow.use([each for each in chunks if each * 0.618 % 1 < rate], pooled=0)
        assert len(shadow) <= 60 and len(shadow._tails) <= len(shadow)
    assert shadow.use(range(-1, -100, -1), pooled=0) == 0
    assert shadow.use(range(-1, -100, -1), pooled=0) == len(shadow) == shadow.capacity


@pytest.mark.parametrize("terabytes", [0.01, 1, 100])
def test_the_sample_is_bounded_whatever_the_memory(terabytes):
    forecast, slots = Forecast(), int(terabytes * 2**40) >> 25
    forecast.follow({"a": TierUse(slots << 25, 1 << 25, 1, {})})
    assert forecast.rate <= HIGHEST_RATE and forecast.rate * slots <= SAMPLED_ENTRIES + 1e-6
    chunks = array("q", random.Random(0).randbytes(8 * 500_000))
    sample = forecast.sample(chunks, pooled=0, cached=250_000)
    assert len(sample.hints) == pytest.approx(forecast.rate * len(chunks), rel=0.2)
    assert sample.cached == pytest.approx(len(sample.hints) / 2, rel=0.2)


def test_a_miss_that_room_would_not_have_spared_gains_nothing():
    forecast = Forecast()
    forecast.follow({"a": TierUse(800, 1, 1, {})})
    for _ in ("two requests that run side by side", "and so both miss"):
        assert forecast.replay(Sample([1, 2, 3], pooled=0, cached=0)) == {2: 0, 4: 0}


@pytest.mark.parametrize("hosts", [{}, {"a": TierUse(0, 0, 0, {})}, {"a": TierUse(9, 0, 0, {})}])
def test_nothing_is_sampled_without_an_entry_in_host_memory(hosts):
    forecast = Forecast()
    forecast.follow(hosts)
    assert forecast.sample(array("q", [-(2**63)]), 0, 0) is None
    assert forecast.replay(Sample([1], 0, 0)) == {}
