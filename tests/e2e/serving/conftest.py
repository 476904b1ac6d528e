import pytest

from tests.e2e.processes import Up


@pytest.fixture(scope="package")
def cluster(tiny_model):
    """`cost` goes by measured rates, which for a model this small are noise. tests/chaos has it."""
    flags = ["--prefill=2", "--decode=2", "--transport=ucx:tcp", "--policy=least-loaded"]
    with Up(tiny_model, *flags) as cluster:
        yield cluster
