import re
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.scheduler import Worker
from kvfabric.scheduler.policies import policy_named
from kvfabric.scheduler.scheduler import MEMORY_S, POOL, Hints, Load, Overloaded, Scheduler
from kvfabric.scheduler.speeds import Speeds, Step

RATE, TOKEN_BYTES = 1000, 100_000
PROMPT = list(range(100))  # the hints of 1,600 tokens
_jobs = count(1)


def cluster(policy="cost", **options):
    scheduler = Scheduler(policy_named(policy), **options)
    for name in ("p0", "p1", "d0", "d1"):
        role = "prefill" if name[0] == "p" else "decode"
        scheduler.join(Worker(id=name, role=role, token_bytes=TOKEN_BYTES, lends=True))
        scheduler.report(name, Load(prefill_rate=RATE), ())
    return scheduler


def place(scheduler, blocks=PROMPT, **options):
    hints = Hints({16: blocks}, blocks[15::16], 256)
    return scheduler.place(str(next(_jobs)), len(blocks) * 16 + 1, 8, hints, **options)


def fresh_prompt():
    return [1000 * next(_jobs) + block for block in PROMPT]


def test_a_prompt_goes_to_those_that_hold_its_prefix():
    scheduler = cluster()
    for name in ("p1", "d1"):
        scheduler.hold(name, POOL, PROMPT[:80], [])
    scheduler.measure_link("p1", "d0", 10**9, 1)
    decision = place(scheduler)
    assert (decision.prefiller.id, decision.decoder.id, decision.peer) == ("p1", "d1", None)
    assert (decision.estimate.cached_tokens, decision.estimate.prefill) == (1280, 0.321)


@pytest.mark.parametrize(("bandwidth", "fetches"), [(1e10, True), (1e7, False)])
def test_a_busy_peers_prefix_is_fetched_only_where_that_beats_recomputing(bandwidth, fetches):
    scheduler = cluster()
    scheduler.hold("p1", POOL, PROMPT, [])
    scheduler.report("p1", Load(queued_tokens=50_000, prefill_rate=RATE), ())
    scheduler.measure_link("p1", "p0", int(bandwidth), 1)
    decision = place(scheduler)
    assert (decision.prefiller.id, decision.estimate.cached_tokens) == ("p0", 1600 * fetches)
    assert decision.peer == (("p1", 1600) if fetches else None)


@pytest.mark.parametrize(("tier_rate", "cached"), [(100 * RATE, 1536), (RATE / 2, 0)])
def test_a_tier_counts_only_where_it_beats_recomputing(tier_rate, cached):
    scheduler = cluster()
    scheduler.hold("p1", "disk", PROMPT[15::16], [])
    scheduler.report("p1", Load(prefill_rate=RATE, tier_rates={"disk": tier_rate}), ())
    assert place(scheduler, avoid=["p0"]).estimate.cached_tokens == cached


def test_a_session_in_a_tier_resumes_at_its_holder_since_a_fetch_would_load_it_too():
    scheduler = cluster()
    scheduler.hold("p1", "host", PROMPT[15::16], [])
    scheduler.report("p1", Load(prefill_rate=RATE, tier_rates={"host": 10 * RATE}), ())
    decision = place(scheduler)
    assert (decision.prefiller.id, decision.peer) == ("p1", None)


def test_a_worker_with_checkpoints_is_expected_to_resume_only_at_one():
    scheduler = Scheduler(policy_named("cost"))
    blocks = [2 * block for block in PROMPT]
    held = {"a": (100, [20, 60]), "b": (50, [30, 60]), "c": (90, []), "prefill": (100, [99, 100])}
    for name, (length, checkpoints) in held.items():
        role = name if name == "prefill" else "both"
        scheduler.join(Worker(id=name, role=role, lends=role == "both", has_checkpoints=True))
        scheduler.hold(name, POOL, blocks[:length] + [blocks[at - 1] ^ 1 for at in checkpoints], [])
    chunks = blocks[15::16]
    scheduler.hold("c", "disk", [*chunks, chunks[1] ^ 1], [])
    request = scheduler.survey(1601, 8, Hints({16: blocks}, chunks, 256))
    assert request.pooled == {"a": 960, "b": 480, "prefill": 1584}
    assert (request.stored, request.peer) == ({"c": {"disk": 512}}, ("a", 960))

    other = fresh_prompt()
    place(scheduler, other, avoid=["b", "c", "prefill"])
    assert scheduler.survey(1700, 8, Hints({16: [*other, 1]})).pooled == {"a": 1600}
    assert scheduler.survey(1700, 8, Hints({16: [*other[:90], 1]})).pooled == {}


@pytest.mark.parametrize("policy", ["cost", "least-loaded", "round-robin"])
def test_a_burst_spreads_before_any_worker_has_reported_it(policy):
    scheduler = cluster(policy)
    decisions = [place(scheduler, fresh_prompt()) for _ in range(8)]
    shares = Counter(worker.id for d in decisions for worker in (d.prefiller, d.decoder))
    assert shares == dict.fromkeys(scheduler.workers, 4)
    for decision in decisions:
        scheduler.finish(decision)
    loads = [(w.queued_tokens, w.decoding, w.inbound_bytes) for w in scheduler.workers.values()]
    assert loads == [(0, 0, 0)] * 4


def test_a_prefix_that_is_still_queued_counts_as_held():
    scheduler = cluster()
    first, second = place(scheduler), place(scheduler, [*PROMPT, -1], avoid=["p1"])
    assert (second.prefiller, second.estimate.cached_tokens) == (first.prefiller, 1600)


def test_a_report_replaces_the_placements_that_it_lists():
    scheduler = cluster()
    decision = place(scheduler)
    scheduler.report("p0", Load(queued_tokens=0, prefill_rate=RATE), ())
    assert decision.prefiller.queued_tokens == 1601
    scheduler.report("p0", Load(queued_tokens=1000, prefill_rate=RATE), [decision.job])
    assert decision.prefiller.queued_tokens == 1000


def test_the_faster_prefiller_gets_more():
    scheduler = cluster()
    scheduler.report("p1", Load(prefill_rate=3 * RATE), ())
    shares = Counter(place(scheduler, fresh_prompt()).prefiller.id for _ in range(8))
    assert shares == {"p0": 2, "p1": 6}


def test_a_slow_link_is_avoided_and_later_tried_afresh():
    scheduler = cluster()
    for source in ("p0", "p1"):
        scheduler.measure_link(source, "d0", 10**7, 1)
        scheduler.measure_link(source, "d1", 10**9, 1)
    assert {place(scheduler, fresh_prompt()).decoder.id for _ in range(4)} == {"d1"}
    scheduler.tick(MEMORY_S + 1)
    assert place(scheduler, fresh_prompt()).decoder.id == "d0"


def test_an_untried_link_does_not_draw_a_prompt_from_the_decoder_that_holds_it():
    scheduler = cluster()
    for name in ("p0", "d0"):
        scheduler.hold(name, POOL, PROMPT[:95], [])
    scheduler.measure_link("p0", "d0", 10**8, 1)
    assert place(scheduler).decoder.id == "d0"


def test_a_decoder_without_room_is_avoided():
    scheduler = cluster()
    scheduler.report("d0", Load(free_tokens=10), ())
    assert place(scheduler).decoder.id == "d1"


@pytest.mark.parametrize("always", [True, False])
def test_only_auto_lets_a_short_or_cached_prompt_skip_the_handoff(always):
    scheduler = cluster(always_hand_off=always)
    scheduler.hold("d1", POOL, PROMPT[:98], [])
    cached, short, long = (place(scheduler, p) for p in (PROMPT, [-1], fresh_prompt()))
    assert [each.prefiller is None for each in (cached, short, long)] == [not always] * 2 + [False]


def test_a_target_that_cannot_be_met_refuses_and_books_nothing():
    scheduler = cluster(ttft_target=2)
    for _ in range(2):
        place(scheduler, fresh_prompt())
    with pytest.raises(Overloaded) as refusal:
        place(scheduler)
    assert refusal.value.excess == pytest.approx(1.2, abs=0.05)
    assert [scheduler.workers[name].queued_tokens for name in ("p0", "p1")] == [1601, 1601]


def test_a_worker_that_leaves_takes_its_prefixes_along():
    scheduler = cluster()
    scheduler.hold("p1", POOL, PROMPT, [])
    earlier = place(scheduler)
    scheduler.leave("p1")
    scheduler.finish(earlier)
    assert place(scheduler).estimate.cached_tokens == 0


def test_the_policy_in_the_docs_plugs_in(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/scheduling.md").read_text()
    (tmp_path / "my_policy.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    monkeypatch.syspath_prepend(tmp_path)
    scheduler = cluster("my_policy:LongestPrefix")
    scheduler.hold("p1", POOL, PROMPT[:1], [])
    scheduler.report("p1", Load(queued_tokens=10**6), ())
    assert place(scheduler).prefiller.id == "p1"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("best", "Choose from: cost"),
        ("no.such:Thing", "failed to load"),
        ("builtins:dict", "place"),
    ],
)
def test_a_wrong_policy_is_refused_with_the_cause(name, cause):
    with pytest.raises(UsageError, match=cause):
        policy_named(name)


SPEEDS = Speeds(
    prefill_token_s=1e-3,
    prefill_pair_s=1e-6,
    decode_steps=(Step(1, 0.01), Step(5, 0.05)),
    decode_context_s=1e-6,
)


def test_speeds_are_quadratic_in_the_prompt_and_linear_in_the_batch():
    assert SPEEDS.prefill_s(2000, cached=1000) == pytest.approx(1 + 1.5)
    steps = [SPEEDS.step_s(1), SPEEDS.step_s(3, 1000), SPEEDS.step_s(10)]
    assert steps == pytest.approx([0.01, 0.031, 0.1])
    estimate = place(cluster(speeds=SPEEDS)).estimate
    assert (estimate.prefill, estimate.decode) == pytest.approx((SPEEDS.prefill_s(1601), 0.011601))


@pytest.mark.parametrize("policy", ["cost", "round-robin"])
def test_no_decoders_batch_grows_past_the_target(policy):
    scheduler = cluster(policy, speeds=SPEEDS, itl_target=0.04)
    scheduler.hold("d0", POOL, PROMPT, [])
    scheduler.measure_link("p0", "d1", 1000, 1)
    scheduler.report("d1", Load(other_requests=1), ())
    decisions = [place(scheduler) for _ in range(5)]
    assert Counter(each.decoder.id for each in decisions) == {"d0": 3, "d1": 2}
    with pytest.raises(Overloaded, match=r"each further token would take 0\.046"):
        place(scheduler)
    scheduler.finish(decisions[0])
    assert place(scheduler).decoder is decisions[0].decoder
    assert place(scheduler, may_refuse=False).decoder.decoding == 4


def test_an_idle_decoder_takes_a_prompt_that_is_too_long_for_the_target():
    assert place(cluster(speeds=SPEEDS, itl_target=0.001)).decoder.decoding == 1


def test_only_the_part_of_a_prefix_that_one_pool_holds_moves():
    scheduler = cluster()
    scheduler.hold("p1", POOL, PROMPT, [])
    scheduler.hold("d0", POOL, PROMPT[:10], [])
    scheduler.report("p1", Load(queued_tokens=50_000, prefill_rate=RATE), ())
    assert place(scheduler).spare_from == 160
