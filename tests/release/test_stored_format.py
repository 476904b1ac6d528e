"""Never make `tests/cache/sample-v1` anew: every later release must open it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cache.entries import SECRET, chain, disk, read

SAMPLE = Path(__file__).parents[1] / "cache" / "sample-v1"
VALUES = np.linspace(-1, 1, 3 * 128, dtype=np.float32).reshape(3, -1)


def test_the_sample_of_version_1_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    store = disk(shutil.copytree(SAMPLE, tmp_path / "sample"))
    store.refresh()
    prefix = chain(1, 3, "tenant")
    for key, codec in zip(prefix.keys, ("none", "lossless", "int8"), strict=True):
        assert store.entries[key].header.codec == codec
        values = np.frombuffer(b"".join(read(store, key)), np.float32)
        assert values == pytest.approx(VALUES.ravel(), abs=0.004 if codec == "int8" else 0)
    (pin,) = store.live_pins()
    assert (pin.name, pin.prompt.tokens, pin.keys) == ("kept", prefix.tokens, prefix.keys)
    assert (len(store.entries), store.counters["damaged"]) == (3, 0)
    assert len(list((tmp_path / "sample").glob("*/*"))) == 4, "a file was deleted as unreadable"
