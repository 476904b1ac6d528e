from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py", "shapes"]
collect_ignore = ["cuda"]  # It must have a process to itself, and so runs only if it is named.

# The CPU build of scripts/vllm-cpu-env has attention kernels for heads of 64 and 128.
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}


def pytest_report_header():
    return [] if find_spec("vllm") else ["tests/engines/vllm needs vLLM: scripts/test-vllm runs it"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("llama"), **SHAPE)
