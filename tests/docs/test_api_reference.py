"""docs/api.md has an entry for every public name, and for no other."""

import re
from importlib import import_module
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/api.md"
PACKAGES = ["kvfabric", "kvfabric.transports", "kvfabric.scheduler", "kvfabric.cache"]


def documented_names(package):
    """Return the names in backticks in the headings of the page's section on that package."""
    _, _, rest = PAGE.read_text().partition(f"\n## {package}\n")
    section, _, _ = rest.partition("\n## ")
    headings = re.findall(r"^### .*", section, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(headings)))


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_has_a_heading_for_each_public_name(package):
    assert documented_names(package) == set(import_module(package).__all__)
