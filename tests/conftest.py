import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Pins outlive a cluster, so those of the tests must not land in the user's own."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.models import save_tiny_model  # late, because it imports torch

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
