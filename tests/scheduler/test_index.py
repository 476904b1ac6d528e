import random
from collections import defaultdict
from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from kvfabric.scheduler.index import PrefixIndex
from kvfabric.scheduler.inflight import InflightPrefixes

HOLDERS, HINTS = st.sampled_from("abc"), st.lists(st.integers(0, 7), max_size=8)


@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "drop"]), HOLDERS, HINTS)))
def test_it_matches_as_plain_sets_would(steps):
    index, sets = PrefixIndex(), {}
    for action, holder, hints in steps:
        ours = sets.setdefault(holder, set())
        if action == "drop":
            index.drop(holder)
            ours.clear()
        else:
            getattr(index, action)(holder, hints)
            (ours.update if action == "add" else ours.difference_update)(hints)
    lengths = {name: min(set(range(9)) - held) for name, held in sets.items()}
    assert index.match(range(8)) == {name: length for name, length in lengths.items() if length}


def test_inflight_prefixes_go_on_from_what_is_held_and_from_each_other():
    inflight, held = InflightPrefixes(), {"a": 3, "b": 1}
    inflight.add("a", [0, 1, 2, 3, 4, -5], 2)
    inflight.add("a", [0, 1, 2, 3, 4, 5, 6], 5)
    inflight.add("b", [0, 1, 2, 3], 2)  # after a gap
    inflight.remove(inflight.add("c", [0, 1], 0))
    inflight.extend(held, range(9))
    assert held == {"a": 7, "b": 1}


def test_it_is_bounded_and_gets_its_room_back():
    index = PrefixIndex(max_entries=10)
    index.add("a", range(1000))
    assert (len(index), index.ignored, index.match(range(1000))) == (10, 990, {"a": 10})
    index.drop("a")
    index.add("b", range(5))
    assert index.match(range(1000)) == {"b": 5}


def test_a_fleet_whose_pools_turn_over_is_matched_exactly():
    rng, index, sets = random.Random(0), PrefixIndex(), defaultdict(set)
    prompts = [[rng.getrandbits(64) - 2**63 for _ in range(40)] for _ in range(300)]
    for _ in range(20_000):
        holder, hints, cut = str(rng.randrange(70)), rng.choice(prompts), rng.randrange(41)
        index.add(holder, hints[:cut])
        index.remove(holder, hints[cut : cut + 30])
        sets[holder] = sets[holder].union(hints[:cut]).difference(hints[cut : cut + 30])
        if rng.random() < 0.002:
            index.drop(holder)
            del sets[holder]
    for hints in prompts:
        counts = {name: len([*takewhile(held.__contains__, hints)]) for name, held in sets.items()}
        found = index.match(hints)
        assert found == {name: count for name, count in counts.items() if count}
        assert list(found.values()) == sorted(found.values())


def test_a_tier_that_many_workers_share_takes_little_room():
    index = PrefixIndex()
    for worker in range(64):
        index.add(str(worker), range(1000))
    assert (len(index), len(index.match(range(1000)))) == (2000, 64)
