from hypothesis import given
from hypothesis import strategies as st

from kvfabric.scheduler.index import PrefixIndex

HOLDERS, HINTS = st.sampled_from("abc"), st.lists(st.integers(0, 7), max_size=8)


@given(
    st.lists(st.tuples(st.sampled_from(["add", "remove", "drop"]), HOLDERS, HINTS, st.booleans()))
)
def test_it_matches_as_plain_sets_would(steps):
    index, sets, prompt = PrefixIndex(), {}, list(range(8))
    for action, holder, hints, promised in steps:
        ours = sets.setdefault(holder, (set(), set()))[promised]
        if action == "drop":
            index.drop(holder)
            del sets[holder]
        else:
            getattr(index, action)(holder, hints, promised=promised)
            (ours.update if action == "add" else ours.difference_update)(hints)
    lengths = {name: min(set(range(9)) - a - b) for name, (a, b) in sets.items()}
    assert index.match(prompt) == {name: length for name, length in lengths.items() if length}


def test_it_is_bounded_and_gets_its_room_back():
    index = PrefixIndex(max_entries=10)
    index.add("a", range(1000))
    assert (len(index), index.match(range(1000))) == (10, {"a": 10})
    index.drop("a")
    index.add("b", range(5))
    assert index.match(range(1000)) == {"b": 5}
