from array import array

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.kv.block_table import BlockTable


@pytest.mark.parametrize("ids", [[], [0], [7, 2, 5]])
def test_an_array_gives_the_table_that_a_list_does(ids):
    assert BlockTable.of(array("I", ids), 8) == BlockTable.of(ids, 8)


def test_an_array_with_a_block_outside_the_pool_is_refused():
    with pytest.raises(UsageError, match="there is no block 8"):
        BlockTable.of(array("I", [1, 8, 2]), 8)
