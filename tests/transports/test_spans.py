"""Flat spans and grids, and cutting them into slices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfabric.base.errors import UsageError
from kvfabric.transports import Memory, Spans
from kvfabric.transports.memory import memory_of


def byte_pairs(*span_lists):
    """Each (remote, local) pair of bytes that the spans copy, sorted."""
    rows = [row for spans in span_lists for row in spans.rows().tolist()]
    return sorted((r + at, to + at) for r, to, length in rows for at in range(length))


def flat(axes, length):
    sides = (sum(np.ix_(*map(np.array, side))).ravel() for side in zip(*axes, strict=True))
    return Spans(*sides, length)


@st.composite
def grids(draw):
    """Offsets are multiples of the length, and often in order, so that much merges."""
    length = draw(st.integers(1, 5))
    axes = []
    for _ in range(draw(st.integers(1, 4))):
        count, stride = draw(st.integers(1, 5)), length * draw(st.sampled_from([1, 1, 2, 3, 4, 6]))
        in_order = st.just(list(range(count)))
        places = in_order | st.lists(st.integers(0, 6), min_size=count, max_size=count)
        axes.append([np.array(draw(places)) * stride for _ in range(2)])
    return axes, length


@settings(max_examples=400, derandomize=True, deadline=None)
@given(grids(), st.integers(1, 200), st.integers(1, 40))
def test_a_grid_and_its_slices_copy_what_its_spans_do(grid, max_bytes, max_spans):
    axes, length = grid
    spans, expected = Spans.grid(*axes, length=length), flat(axes, length)
    assert byte_pairs(spans) == byte_pairs(expected)
    assert (spans.nbytes, spans._remote_end, spans._local_end) == (
        expected.nbytes,
        expected._remote_end,
        expected._local_end,
    )
    slices = list(spans.slices(max_bytes, max_spans))
    assert byte_pairs(*slices) == byte_pairs(expected)
    for piece in slices:
        assert piece.nbytes <= max_bytes and len(piece) <= max_spans
        sent = Spans.from_request(piece.request(), spans._remote_end, max_bytes)
        source_of = {slot: remote for remote, slot in byte_pairs(sent.gathering())}
        assert sorted(source_of) == list(range(piece.nbytes))
        through_buffer = [(source_of[slot], to) for slot, to in byte_pairs(piece.scattering())]
        assert sorted(through_buffer) == byte_pairs(piece)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(grids(), st.integers(1, 9), st.integers(1, 9))
def test_addresses_name_the_same_bytes_and_no_row_leaves_its_buffer(grid, theirs, ours):
    def apart(size, end):
        """Buffers of that size, with as large a gap after each."""
        return [(2 * start, size) for start in range(0, end, size)]

    spans = Spans.grid(*grid[0], length=grid[1])
    into = memory_of([Memory(*place) for place in apart(ours, spans._local_end)])
    rows = spans.addresses(apart(theirs, spans._remote_end), into).tolist()
    pairs = [(r + at, to + at) for r, to, length in rows for at in range(length)]
    expected = [(2 * r - r % theirs, 2 * to - to % ours) for r, to in byte_pairs(spans)]
    assert sorted(pairs) == expected


def test_a_copy_or_an_address_outside_the_memory_is_refused():
    small, large = memory_of(bytearray(8)), memory_of(bytearray(9))
    for source, into in ((small, large), (large, small)):
        with pytest.raises(UsageError, match="outside the memory"):
            Spans(0, 0, 9).addresses(source.places, into)
        with pytest.raises(UsageError, match="outside the memory"):
            Spans(0, 0, 9).copy(source, into)
    with pytest.raises(UsageError, match="writable"):
        Spans(0, 0, 8).copy(small, memory_of(bytes(8)))


def test_a_grid_of_a_trillion_spans_is_never_listed():
    axis = np.arange(1000)
    spans = Spans.grid(*[(axis * 2000**n, axis * 2000**n) for n in range(1, 5)], length=8)
    assert (len(spans), spans.nbytes) == (10**12, 8 * 10**12)
    assert len(next(spans.slices(1 << 20))) <= 16_384
    with pytest.raises(UsageError, match="can be listed"):
        spans.rows()


def test_requests_for_a_grid_are_far_shorter_than_for_its_spans():
    layers, blocks, pieces = np.arange(80) << 30, np.arange(512)[::-1] << 16, np.arange(16) << 12
    spans = Spans.grid((layers, layers), (blocks, blocks), (pieces, pieces), length=256)
    sent = sum(len(piece.request()) for piece in spans.slices(4 << 20))
    assert sent < 16 * len(spans) / 200


@pytest.mark.parametrize(
    ("blocks", "count"), [([5, 2, 9], 9), ([5, 6, 9], 6), ([5, 6, 7], 3), ([], 0)]
)
@pytest.mark.parametrize("order", [1, -1])
def test_neighbours_merge_on_whichever_axis_they_lie(blocks, count, order):
    layers, offsets = np.arange(3) * 1000, np.array(blocks, int) * 8
    axes = [(layers, layers), (offsets, offsets + 16), ([0, 4], [0, 4])]
    assert len(Spans.grid(*axes[::order], length=4)) == count


@pytest.mark.parametrize(
    ("axes", "length", "cause"),
    [
        ([], 8, "1 to 8 axes"),
        ([([0], [0])] * 9, 8, "1 to 8 axes"),
        ([([0, 8], [0])], 8, "axis 0 has 2 remote offsets and 1 local"),
        ([([64], [0]), ([0, -8], [0, 8])], 8, "entry 1 of axis 1 is negative"),
        ([([0.5], [0])], 8, "whole bytes"),
        ([([[0], [8, 16]], [0, 8])], 8, "bad spans"),
        ([np.arange(3)], 8, "a pair"),
        ([([0], [0])], -1, "negative"),
        ([([0], [0])], 1.5, "one whole number"),
        ([([0], [0])], 1 << 70, "too"),
        ([(np.array([1 << 63], np.uint64), [0])], 8, "too large"),
        ([(np.zeros(1 << 16, int),) * 2] * 4, 8, "too large"),
        ([([(1 << 56) - 1], [0])] * 8, 8, "too large"),
    ],
)
def test_a_bad_grid_is_refused_with_its_cause(axes, length, cause):
    with pytest.raises(UsageError, match=cause):
        Spans.grid(*axes, length=length)


def flat_lists():
    random = np.random.default_rng(0)
    pages, tokens, layers = random.permutation(999)[:201], np.arange(16), np.arange(56)[::-1, None]
    singles = np.delete(np.arange(4004), [17, 900, 901, 2500, 2501, 2502, 3999, 4000, 4001])[:3989]
    return {
        "tokens in pages": (
            (pages[:, None] * 4096 + tokens * 256).ravel(),
            (np.sort(pages)[:, None] * 8192 + tokens * 512).ravel(),
            256,
        ),
        "runs in layers": (
            ((layers << 24) + pages * 4096).ravel(),
            ((layers[::-1] << 25) + pages[::-1] * 8192).ravel(),
            np.tile(random.integers(1, 4000, 201), 56),
        ),
        "stretches of single tokens": (singles * 256, singles[::-1] * 512, 256),
    }


def sorted_rows(spans):
    return sorted(spans.rows().tolist())


@pytest.mark.parametrize("name", flat_lists())
def test_folding_finds_the_grid_in_a_flat_list(name):
    flat = Spans(*flat_lists()[name])
    folded = flat.folded()
    assert sorted_rows(folded) == sorted_rows(flat) and folded.nbytes == flat.nbytes
    assert (folded._remote_end, folded._local_end) == (flat._remote_end, flat._local_end)
    requests = [
        sum(len(part.request()) for part in each.slices(1 << 30)) for each in (flat, folded)
    ]
    assert requests[1] < requests[0] / 5


@pytest.mark.parametrize("seed", range(200))
def test_folding_never_changes_the_spans(seed):
    """Each list is regular but for a few entries, which must not be folded away."""
    random = np.random.default_rng(seed)
    outer, inner = random.integers(1, 70, 2)

    def offsets():
        within = (
            np.arange(inner) * 300 if random.random() < 0.7 else random.permutation(inner) * 300
        )
        starts = np.arange(outer) if random.random() < 0.5 else random.permutation(outer)
        return (starts[:, None] * inner * 300 + within).ravel()[:: random.choice([1, -1])]

    lengths = np.tile(random.integers(1, 200, inner) if seed % 3 == 0 else [100] * inner, outer)
    columns = [offsets(), offsets(), lengths]
    for _ in range(random.integers(0, 4)):
        columns[random.integers(3)][random.integers(outer * inner)] += 1
    flat = Spans(*columns)
    assert sorted_rows(flat.folded()) == sorted_rows(flat)
