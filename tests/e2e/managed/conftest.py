"""A cluster with every tier, tenants, a secret, encryption and checksums."""

from functools import partial

import pytest

from kvfabric.scheduler import Placement
from tests.cache.entries import SECRET
from tests.e2e.processes import Up
from tests.redis_server import RedisServer
from tests.support import python_path_with

ADMIN, ALICE, BOB = (f"the-key-of-{name}-in-the-tests" for name in ("admin", "alice", "bob"))
SCRAPER = "the-key-of-prometheus-in-the-tests"
KEYS = f"""
admin = "{ADMIN}"
metrics = "{SCRAPER}"
[tenants]
alice = "{ALICE}"
"<i>bob</i>" = "{BOB}"
"""
SETTINGS = """
prefill = 2
policy = "tests.e2e.managed.conftest:Holder"
transport = "tcp"
encrypt = true
verify = true
kv-memory = "3MiB"
chunk-tokens = 64
disk-cache = "cache"
api-keys = "keys.toml"
secret-file = "secret"
"""


class Holder:
    """Unlike `cost`, it does not go by measured rates, which for a model this small are noise."""

    def place(self, request, prefillers, decoders):
        def held(worker):
            return max(
                [request.pooled.get(worker.id, 0), *request.stored.get(worker.id, {}).values()]
            )

        return Placement(max(prefillers, key=held).id, decoders[0].id)


@pytest.fixture(scope="package")
def running(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("managed")
    for name, content in {"keys.toml": KEYS, "secret": SECRET, "up.toml": SETTINGS}.items():
        (folder / name).write_text(content)
    with (
        RedisServer() as redis,
        Up(
            tiny_model,
            "--config",
            folder / "up.toml",
            "--redis",
            redis.url,
            key=ADMIN,
            env=python_path_with(),
        ) as cluster,
    ):
        cluster.folder = folder
        for action in ("pin", "ingest"):  # An admin must say whose requests these are for.
            setattr(cluster.cache, action, partial(getattr(cluster.cache, action), tenant="admin"))
        yield cluster


@pytest.fixture
def cluster(running):
    running.cache.unpin(all=True)
    running.wait_until_idle()
    running.cache.clear(all=True)
    return running
