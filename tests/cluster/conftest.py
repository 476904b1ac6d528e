import pytest

from tests.cluster.processes import Up


@pytest.fixture(scope="package")
def cluster(tiny_model):
    with Up(tiny_model, "--prefill", 2, "--decode", 2, "--transport", "ucx:tcp") as cluster:
        yield cluster
