import codecs
import json
import random
from collections import OrderedDict

import pytest
from msgspec.structs import replace

from kvfabric.base.errors import UsageError
from kvfabric.router.options import RouterOptions
from kvfabric.router.rates import read_rates, write_rates
from kvfabric.sizing import answer, search
from kvfabric.sizing.gpus import GPUS, assumed_rates
from kvfabric.sizing.models.geometry import geometry_of
from kvfabric.sizing.reuse import reuse_curve
from kvfabric.sizing.simulator import Scenario, Simulator
from kvfabric.sizing.traces.reading import Trace, TraceEntry, read_trace
from tests.model_configs import MODELS, config, save
from tests.sizing.command import run
from tests.sizing.test_replay import TEXT
from tests.sizing.test_simulator import RATES, request
from tests.support import kvfabric

LLAMA_70B = config("llama", 80, 8192, 64, 8, intermediate_size=28672, vocab_size=128_256)
TARGETS = "--ttft-target=2", "--itl-target=0.05"


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(TEXT)
    return path


def test_the_reuse_curve_is_that_of_an_lru_cache_of_each_size(trace):
    traffic = read_trace(trace)
    curve = reuse_curve(traffic, RATES.speeds)
    references = sum(len(entry.hash_ids) for entry in traffic.entries)
    for point in curve.points[-12:]:
        cache, hits = OrderedDict(), 0
        for entry in traffic.entries:
            hits += sum(block in cache for block in entry.hash_ids)
            for block in reversed(entry.hash_ids):
                cache[block] = cache.pop(block, None)
            while len(cache) > point.tokens // 512:
                cache.popitem(last=False)
        assert point.cached_token_fraction == pytest.approx(hits / references, abs=0.02)


def agents():
    """Return sessions of 30 turns, each of which adds 1,000 tokens to at least 60,000."""
    rng, entries = random.Random(0), []
    for session in range(12):
        at = rng.uniform(0, 600)
        for blocks in range(60, 90):
            ids = [session * 100 + block for block in range(blocks)]
            entries.append(TraceEntry(at * 1e3, blocks * 1000, 1, ids))
            at += 5 + rng.lognormvariate(0.7, 2)  # The median is 2 s, and P90 is 26 s.
    return Trace(sorted(entries, key=lambda each: each.timestamp), 1000, True, "", None, [])


def test_the_simulator_agrees_that_more_cache_buys_little_past_the_knee():
    traffic = agents()
    speeds = replace(RATES.speeds, prefill_token_s=1e-5, prefill_pair_s=3e-10)
    curve = reuse_curve(traffic, speeds)

    def simulated(tokens):
        rates = replace(RATES, speeds=speeds, pool_tokens=tokens)
        return Simulator(Scenario(rates, 1000), traffic.entries).run().prefill_seconds

    least = simulated(10**8)
    assert simulated(curve.knee.tokens) / least == pytest.approx(curve.knee.relative_prefill, 0.01)
    assert curve.knee.relative_prefill <= 1.05 < simulated(curve.knee.tokens * 3 // 4) / least
    most_hits = curve.points[-1].cached_token_fraction
    by_hits = next(each for each in curve.points if each.cached_token_fraction > 0.95 * most_hits)
    assert simulated(by_hits.tokens) > 1.3 * least


def test_a_miss_costs_more_the_later_it_lies_in_its_prompt():
    long, short = request(0, 2000, prefix=1), request(0, 1000, prefix=1)
    traffic = Trace([long, request(0, 500, prefix=2), short, long], 100, True, "", None, [])
    smallest, *_, unbounded = reuse_curve(traffic, RATES.speeds).points
    # The smallest cache misses the first 1,000 tokens once, in 1.5 s, and the next, in 2.5 s.
    assert smallest.relative_prefill == pytest.approx(1 + (1.5 + 2.5) / (4 + 0.625))
    assert unbounded.relative_prefill == 1


@pytest.mark.parametrize(
    ("gpus", "sentences"),
    [
        ((16, 16, 8, 8), "Disaggregation needs 8 more GPUs than colocated serving: 16 against 8."),
        ((2, 2, 1, 1), "Disaggregation needs 1 more GPU than colocated serving: 2 against 1."),
        ((4, 4, 4, 4), "Disaggregation needs as many GPUs as colocated serving: 4."),
        ((6, 6, 8, 8), "Disaggregation saves 2 of 8 GPUs."),
        ((6, 6, 0, 0), "Only disaggregated serving meets these targets."),
        ((0, 0, 0, 0), "No cluster meets these targets."),
        (
            (0, 3, 8, 4),
            (
                "Only colocated serving meets these targets. "
                "With the added cache, disaggregation saves 1 of 4 GPUs."
            ),
        ),
    ],
)
def test_a_plan_says_what_disaggregation_saves_or_costs(trace, monkeypatch, gpus, sentences):
    def size(traffic, *_):
        one = search.simulate(RATES, search.Demand([request(0, 100)], 100, 1, 1, 0), 1, 1)
        clusters = [replace(one, gpus=count) if count else None for count in gpus]
        options = [
            answer.SizedLayout(layout=answer.LAYOUTS[n // 2], has_knee_cache=n % 2, cluster=each)
            for n, each in enumerate(clusters)
        ]
        return answer.ClusterPlan(options, reuse_curve(traffic, RATES.speeds), RATES, 240)

    monkeypatch.setattr(answer, "size", size)
    write_rates(RATES, rates := trace.with_name("rates.json"))
    printed = " ".join(run("plan", "--trace", trace, "--rates", rates, *TARGETS).stdout.split())
    assert f"in each. {sentences} More cache" in printed


def test_no_smaller_cluster_than_the_one_found_meets_the_targets():
    rng = random.Random(0)
    times = sorted(rng.uniform(0, 60) for _ in range(200))
    entries = [request(at, rng.randrange(100, 900), rng.randrange(50, 300)) for at in times]
    demand = search.Demand(entries, 100, ttft_target=2, itl_target=0.03, most_reuse=0)

    def meets(prefill, decode):
        cluster = search.simulate(RATES, demand, prefill, decode)
        return cluster.ttft_p90_s <= 2 and cluster.itl_p90_s <= 0.03

    apart = search.ClusterSearch(RATES, demand).disaggregated()
    assert meets(apart.prefill, apart.decode)
    assert not any(meets(prefill, apart.gpus - 1 - prefill) for prefill in range(1, apart.gpus - 1))
    together = search.ClusterSearch(RATES, demand).colocated()
    assert meets(0, together.gpus) and not meets(0, together.gpus - 1)


def test_a_short_trace_does_not_hide_a_backlog():
    entries = [request(at, 1000) for at in range(12)]  # Each takes 1.5 s.
    demand = search.Demand(entries, 100, ttft_target=10, itl_target=1, most_reuse=0)
    assert search.simulate(RATES, demand, 1, 1).ttft_p90_s < 10
    assert search.ClusterSearch(RATES, demand).disaggregated().prefill == 2


def test_a_short_prefill_reads_nearly_all_experts(tmp_path):
    geometry = geometry_of(str(save(tmp_path, MODELS["Kimi-K2"])))
    speeds = assumed_rates(geometry, GPUS["B200"], 16, [8000]).speeds
    assert speeds.prefill_s(256) >= speeds.step_s(256) > 5 * speeds.step_s(1)


def test_a_long_trace_is_sized_for_its_busiest_part(monkeypatch):
    monkeypatch.setattr(search, "MAX_REQUESTS", 3)
    entries = [request(at, 100) for at in (0, 10, 20, 21, 23, 40)]
    assert [entry.timestamp for entry in search.busiest(entries)] == [0, 1000, 3000]


def test_assumed_rates_follow_from_the_data_sheet(tmp_path):
    geometry = geometry_of(str(save(tmp_path, LLAMA_70B)))
    assert assumed_rates(geometry, GPUS["H100"], 1, [8000]) is None
    rates = assumed_rates(geometry, GPUS["B200"], 1, [8000])
    assert rates.token_bytes == 327_680
    assert rates.speeds.prefill_token_s == pytest.approx(2 * 70e9 / 1125e12, rel=0.02)
    assert rates.speeds.prefill_pair_s == pytest.approx(80 * 4 * 8192 / 1125e12, rel=0.02)
    assert rates.speeds.step_s(1) == pytest.approx(0.001 + 140e9 / 5.39e12, rel=0.02)


def test_a_plan_labels_what_it_assumed_and_its_cluster_meets_the_targets(trace, tmp_path):
    model, rates, image = save(tmp_path, LLAMA_70B), tmp_path / "rates.json", tmp_path / "plan.png"
    flags = "plan", "--trace", trace, *TARGETS
    done = kvfabric(*flags, "--model", model, "--gpu=h100", "--plot", image, "--save-rates", rates)
    assert "Assumed, not measured: speeds" in done.stdout, done.stderr
    assert image.read_bytes().startswith(b"\x89PNG")
    plan = json.loads(kvfabric(*flags, "--rates", rates, "--json").stdout)
    assert "leave out --model" in run(*flags, "--rates", rates, "--dtype=fp8").stderr
    layouts = [(each["layout"], each["has_knee_cache"]) for each in plan["options"]]
    assert layouts == [(name, has) for name in ("disaggregated", "colocated") for has in (0, 1)]
    replay = run("bench", "trace", trace, "--rates", rates, "--policy=cost", "--json")
    (row,) = json.loads(replay.stdout)["rows"]
    assert row["ttft_p90_s"] <= 2 and 0 < row["itl_mean_s"] <= 0.05


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu=H100"], "--ttft-target and --itl-target"),
        (["--gpu=H1000", *TARGETS], "not one of A100-40GB"),
        (["--gpu=L4", "--tp=2", *TARGETS], "do not fit in 2 x L4"),
        (["--gpu=H100", "--ttft-target=2", "--itl-target=0.001"], "no cluster meets"),
        (["--gpu=H100", "--tiers=host=1GB", *TARGETS], "NAME=SIZE@SPEED"),
        (TARGETS, "--model and --gpu, or else --rates"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(trace, tmp_path, flags, cause):
    done = run("plan", "--trace", trace, "--model", save(tmp_path, LLAMA_70B), *flags)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_rates_are_read_back_from_an_ordinary_file_and_reach_the_router(tmp_path):
    write_rates(RATES, path := tmp_path / "rates.json")
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_rates(path) == RATES
    assert RouterOptions(rates=str(path), itl_target=0.05).speeds == RATES.speeds
    with pytest.raises(UsageError, match="--itl-target needs --rates"):
        RouterOptions(itl_target=0.05)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"token_bytes": 1000', '"token_bytes": -1', "token_bytes"),
        ("prefill_pair_s", "prefil_pair_s", "unknown field `prefil_pair_s`"),
        ('"batch": 2', '"batch": 1', "in order of batch"),
        ('"version": 1', '"version": 2', "version"),
    ],
)
def test_a_bad_file_of_rates_is_refused_by_its_field(tmp_path, old, new, cause):
    write_rates(RATES, path := tmp_path / "rates.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=cause):
        read_rates(path)
