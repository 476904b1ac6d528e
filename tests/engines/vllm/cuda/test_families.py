"""Every family, on both chips: handed over, saved and loaded, and lent, byte for byte."""

import pytest

from tests.engines.vllm.cuda import trials
from tests.engines.vllm.cuda.building import Built
from tests.engines.vllm.cuda.families import FAMILIES, UNBUILDABLE
from tests.engines.vllm.cuda.table import check_row, row_of
from tests.model_configs import MODELS


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_kv_moves_as_the_manual_says(name, on_b200):
    theirs = on_b200("move_every_way", FAMILIES[name])
    ours, theirs = trials.move_every_way(FAMILIES[name]), theirs.result()
    across = []
    if "refused" not in ours | theirs:
        from_b200, from_h100 = on_b200("prefill", 1), trials.prefill(2)
        to_b200 = on_b200("decode", *from_h100)
        across = [trials.decode(*from_b200.result()), to_b200.result()]
    check_row(name, row_of(name, ours, theirs, across))


@pytest.mark.parametrize("name", sorted(UNBUILDABLE))
def test_the_families_that_are_left_out_are_those_that_vllm_cannot_build(name):
    with pytest.raises(ValueError, match=r"does not recognize|does not dispatch|not found in the"):
        Built(trials.folder_with(MODELS[name] | {"architectures": [UNBUILDABLE[name]]}))
