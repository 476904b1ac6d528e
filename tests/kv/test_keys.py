import hashlib
import os
import subprocess
import sys
from array import array

import msgspec
import pytest

from kvfabric.kv import _hashing
from kvfabric.kv.keys import Scope, block_hints, block_keys, hint_of, pack_tokens, prompt_key

BASE = Scope(model="m", revision="r", dtype="float16")
TOKENS = list(range(40))


def keys(scope=BASE, tokens=TOKENS):
    return block_keys(scope.root(), tokens, 16)


@pytest.mark.parametrize("field", Scope.__struct_fields__)
def test_every_field_of_the_scope_changes_every_key(field):
    value = {"media": ("image",), "lossy": True}.get(field, "other")
    assert not set(keys()) & set(keys(msgspec.structs.replace(BASE, **{field: value})))


def test_a_salt_spelled_like_an_adapter_is_another_scope():
    roots = {
        msgspec.structs.replace(BASE, **{f: "x"}).root() for f in ("salt", "adapter", "tenant")
    }
    assert len(roots) == 3


def test_a_key_names_the_whole_prefix_and_only_full_blocks_have_one():
    assert len(keys()) == 2
    assert keys(tokens=TOKENS[:31]) == keys()[:1]
    assert not set(keys(tokens=[99, *TOKENS[1:]])) & set(keys())
    assert block_keys(keys()[0], TOKENS[16:], 16) == keys()[1:]


def test_with_lookahead_a_key_also_names_the_tokens_after_its_block():
    def ahead(tokens):
        return block_keys(BASE.root(), tokens, 16, lookahead=2)

    tokens = list(range(34))
    assert [len(ahead(tokens[:length])) for length in (17, 18, 33, 34)] == [0, 1, 1, 2]
    assert ahead([*tokens[:17], 99]) != ahead(tokens)[:1] == ahead([*tokens[:18], 99])
    assert msgspec.structs.replace(BASE, lookahead=1).root() != BASE.root()


@pytest.mark.parametrize("is_plain", [False, True])
def test_the_native_chain_is_sha_256_at_every_length(is_plain):
    for named in range(200):
        data, parent, expected = os.urandom(named + 14), os.urandom(32), b""
        chained = _hashing.chain(b"tag" + parent, data, 7, named, is_plain)
        for start in (0, 7, 14):
            parent = hashlib.sha256(b"tag" + parent + data[start : start + named]).digest()
            expected += parent
        assert chained == expected


def test_hints_are_those_of_the_keys_and_a_wrong_token_is_refused():
    hints = block_hints(BASE.root(), pack_tokens(TOKENS), 16)
    assert list(hints) == [hint_of(key) for key in keys(tokens=range(40))]
    for wrong in (-1, 1 << 32, 1 << 70):
        with pytest.raises(OverflowError):
            pack_tokens([1, wrong])


def test_a_prompt_key_is_no_block_key():
    assert prompt_key(BASE.root(), TOKENS[:16]) not in keys()


@pytest.mark.parametrize("tokens", [TOKENS, range(40), array("i", TOKENS), array("I", TOKENS)])
@pytest.mark.parametrize("stop", [None, 0, 17, 41])
def test_a_prompt_key_names_the_tokens_up_to_its_stop_in_any_container(tokens, stop):
    named = b"kvfabric/1/prompt\0" + BASE.root() + pack_tokens(TOKENS[:stop])
    assert prompt_key(BASE.root(), tokens, stop) == hashlib.sha256(named).digest()


def test_keys_are_the_same_in_every_process():
    code = "from tests.kv.test_keys import keys; print(keys()[-1].hex())"
    for seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        assert printed.strip() == keys()[-1].hex()
