"""A cluster with every tier, tenants, a secret, encryption and checksums."""

import pytest

from tests.cache.entries import SECRET
from tests.cluster.processes import Up
from tests.redis_server import RedisServer

ADMIN, ALICE, BOB = (f"the-key-of-{name}-in-the-tests" for name in ("admin", "alice", "bob"))
KEYS = f'admin = "{ADMIN}"\n[tenants]\nalice = "{ALICE}"\n"<i>bob</i>" = "{BOB}"\n'
SETTINGS = """
prefill = 2
transport = "tcp"
encrypt = true
verify = true
kv-memory = "3MiB"
chunk-tokens = 64
disk-cache = "cache"
api-keys = "keys.toml"
secret-file = "secret"
"""


@pytest.fixture(scope="package")
def running(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("managed")
    for name, content in {"keys.toml": KEYS, "secret": SECRET, "up.toml": SETTINGS}.items():
        (folder / name).write_text(content)
    with (
        RedisServer() as redis,
        Up(tiny_model, "--config", folder / "up.toml", "--redis", redis.url, key=ADMIN) as cluster,
    ):
        cluster.folder = folder
        yield cluster


@pytest.fixture
def cluster(running):
    running.cache.unpin(all=True)
    running.wait_until_idle()
    running.cache.clear(all=True)
    return running
