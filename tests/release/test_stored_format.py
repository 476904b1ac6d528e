"""Never make `tests/cache/sample-v1` anew: every later release must open it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cache.entries import SECRET, chain, disk, entry_of, indexed, read

SAMPLE = Path(__file__).parents[1] / "cache" / "sample-v1"
VALUES = np.linspace(-1, 1, 3 * 128, dtype=np.float32).reshape(3, -1)


def test_the_sample_of_version_1_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    store = disk(shutil.copytree(SAMPLE, tmp_path / "sample"))
    prefix = chain(1, 3, "tenant")
    for key, codec in zip(prefix.keys, ("none", "lossless", "int8"), strict=True):
        assert entry_of(store, key).codec == codec
        values = np.frombuffer(b"".join(read(store, key, VALUES[0].nbytes)), np.float32)
        assert values == pytest.approx(VALUES.ravel(), abs=0.004 if codec == "int8" else 0)
    (pin,) = store.directory.live_pins()
    assert (pin.name, pin.prompt.tokens, pin.keys) == ("kept", prefix.tokens, prefix.keys)
    assert (len(indexed(store)), store.counters["damaged"]) == (3, 0)
    for path in SAMPLE.glob("*/*"):
        assert (tmp_path / "sample" / path.relative_to(SAMPLE)).read_bytes() == path.read_bytes()
