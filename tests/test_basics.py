import subprocess
import sys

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


def test_the_handoff_and_the_command_load_neither_torch_nor_cupy():
    code = (
        "import sys, kvfabric.cli.main, kvfabric.handoff.borrower, kvfabric.handoff.lender\n"
        "from kvfabric.transports import Endpoint\n"
        "Endpoint().register(bytearray(8))\n"
        "print({'torch', 'cupy', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
