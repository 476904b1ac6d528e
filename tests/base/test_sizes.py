import pytest

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("4KiB", 4096), (" 4 kib ", 4096), ("2GB", 2 * 10**9), ("1.5Mi", 3 << 19)],
)
def test_sizes_take_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1", "4XB", "1,5GB", "nan"])
def test_other_sizes_are_refused(text):
    with pytest.raises(UsageError):
        parse_size(text)
