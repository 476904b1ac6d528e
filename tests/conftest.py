import os

import pytest

from tests.support import HubCache

pytest_plugins = ["tests.stuck_teardown"]


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Pins outlive a cluster, so those of the tests must not land in the user's own."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.models import save_tiny_model  # late, because it imports torch

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache of the Hugging Face hub, which is then all that there is of the hub."""
    hub = HubCache(str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", hub.folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return hub
