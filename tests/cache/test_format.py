"""The stored format. Never make `sample-v1` anew: every later release must open it."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfabric.cache.backends.host import HostTier
from kvfabric.cache.sealing import Damaged, Seal
from kvfabric.cache.store import Store
from tests.cache.entries import ENTRY_BYTES, SECRET, chain, disk, layers_of, read, write

VALUES = np.linspace(-1, 1, 3 * 128, dtype=np.float32).reshape(3, -1)


def test_the_sample_of_version_1_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    store = disk(shutil.copytree(Path(__file__).with_name("sample-v1"), tmp_path / "sample"))
    store.refresh()
    prefix = chain(1, 3, "tenant")
    for key, codec in zip(prefix.keys, ("none", "lossless", "int8"), strict=True):
        assert store.entries[key].header.codec == codec
        values = np.frombuffer(b"".join(read(store, key)), np.float32)
        assert values == pytest.approx(VALUES.ravel(), abs=0.004 if codec == "int8" else 0)
    (pin,) = store.live_pins()
    assert (pin.name, pin.prompt.tokens, pin.keys) == ("kept", prefix.tokens, prefix.keys)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.integers(0, 600) | st.integers(0, ENTRY_BYTES), st.integers(0, 40), st.binary(max_size=40)
)
def test_any_edit_gives_the_right_bytes_or_none(at, removed, inserted):
    write(store := Store("fuzzed", tier := HostTier(), Seal(SECRET), 1 << 20), prefix := chain(1))
    (name,) = tier.names()
    stored = bytes(tier.get(name, 0, ENTRY_BYTES))
    tier.put(name, [stored[:at] + inserted + stored[at + removed :]])
    with contextlib.suppress(Damaged):
        assert read(store, prefix.keys[0]) in (None, layers_of(prefix.keys[0]))
