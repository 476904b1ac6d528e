import pytest

from tests.e2e.processes import Up


@pytest.fixture(scope="package")
def recording(tmp_path_factory):
    return tmp_path_factory.mktemp("recording") / "trace.jsonl"


@pytest.fixture(scope="package")
def cluster(tiny_model, recording):
    """`cost` goes by measured rates, which for a model this small are noise. tests/chaos has it."""
    flags = ["--prefill=2", "--decode=2", "--transport=ucx:tcp", "--policy=least-loaded"]
    with Up(tiny_model, *flags, "--record-trace", recording) as cluster:
        yield cluster
