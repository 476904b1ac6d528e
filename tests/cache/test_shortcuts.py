"""A shortcut gives the key that the whole chain does, for less hashing."""

import random
from array import array

import pytest

from kvfabric.cache import shortcuts
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.shortcuts import STRIDE_CHUNKS, Shortcuts
from kvfabric.kv.keys import Scope

FORM = Form("a layout", 4, [])


@pytest.mark.parametrize("lookahead", [0, 1])
def test_prompts_that_grow_and_part_anywhere_get_their_own_keys(monkeypatch, lookahead):
    monkeypatch.setattr(shortcuts, "MOST_PREFIXES", 20)
    rng, known = random.Random(0), Shortcuts(FORM)
    prompts = [rng.choices(range(3), k=100)]
    for _ in range(400):
        salt = rng.choice([None, "another"])
        scope = Scope(model="m", revision="r", dtype="d", salt=salt, lookahead=lookahead)
        prompt = rng.choice(prompts[-5:]) + rng.choices(range(3), k=rng.choice([1, 8, 70]))
        if rng.random() < 0.3:  # Among these is the token just after a stride.
            prompt[rng.choice([rng.randrange(len(prompt)), (len(prompt) - 1) // 64 * 64])] += 1
        prompts.append(prompt)
        keys = FORM.chain(scope, prompt).keys
        chunk = rng.choice([len(keys) - 1, rng.randrange(STRIDE_CHUNKS, len(keys))])
        assert known.key_of(scope, array("I", prompt), chunk) == keys[chunk]
    assert len(known._hints) == 20
