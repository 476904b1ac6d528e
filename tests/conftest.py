import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.models import save_tiny_model  # late, because it imports torch

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
