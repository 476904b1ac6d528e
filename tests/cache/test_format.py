"""The stored format detects any change. tests/release opens what earlier releases stored."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from kvfabric.cache.backends.host import HostTier
from kvfabric.cache.format.sealing import Damaged, Seal
from kvfabric.cache.store.store import Store
from tests.cache.entries import ENTRY_BYTES, SECRET, chain, layers_of, read, write


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.integers(0, 600) | st.integers(0, ENTRY_BYTES), st.integers(0, 40), st.binary(max_size=40)
)
def test_any_edit_gives_the_right_bytes_or_none(at, removed, inserted):
    write(store := Store("fuzzed", tier := HostTier(), Seal(SECRET), 1 << 20), prefix := chain(1))
    (name,) = store.names_of(prefix.keys)
    stored = bytes(tier.get(name, 0, ENTRY_BYTES))
    tier.put(name, [stored[:at] + inserted + stored[at + removed :]])
    with contextlib.suppress(Damaged):
        assert read(store, prefix.keys[0]) in (None, layers_of(prefix.keys[0]))
