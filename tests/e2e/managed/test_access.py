import psutil
import pytest

from kvfabric import KVFabricError
from tests.cache.entries import SECRET
from tests.e2e.managed.conftest import ADMIN, ALICE, BOB
from tests.models import random_prompt, reference_tokens
from tests.support import eventually

PROMPT = random_prompt(200, 0)


@pytest.mark.parametrize(
    ("route", "for_a_tenant"),
    [
        ("GET /v1/models", 200),
        ("POST /v1/completions", 400),
        ("POST /cache/list", 200),
        ("GET /status", 403),
        ("GET /overview", 403),
        ("GET /decisions", 403),
        ("GET /metrics", 403),
        ("POST /links/probe", 403),
        ("POST /pools", 403),
    ],
)
def test_each_route_needs_its_key(running, route, for_a_tenant):
    clients = map(running.with_key, ("wrong", ALICE))
    assert [c.http.request(*route.split()).status_code for c in clients] == [401, for_a_tenant]


def test_tenants_share_nothing(cluster):
    alice, bob = cluster.with_key(ALICE), cluster.with_key(BOB)
    (pin,) = alice.cache.pin(tokens=PROMPT, tier="disk", name="hers")["pins"]
    key = alice.cache.lookup(tokens=PROMPT)["locations"][0]["key"]
    assert pin["tenant"] == "alice"
    assert bob.cache.list() == {"entries": [], "pins": []}
    assert bob.cache.lookup(tokens=PROMPT)["cached_tokens"] == 0
    assert bob.cache.explain(tokens=[*PROMPT[:50], 1])["cause"] == "new"
    for action, fields in {
        "lookup": {"key": key},
        "list": {"tenant": "alice"},
        "unpin": {"name": "hers"},
    }.items():
        with pytest.raises(KVFabricError, match=r"No whole prefix|admin key|no such pin"):
            getattr(bob.cache, action)(**fields)
    assert bob.complete(PROMPT, cache_salt="alice")[2] == bob.complete(PROMPT)[2] == 0
    alice.cache.unpin(name="hers")
    cluster.wait_until_idle()
    bob.cache.clear(all=True)
    assert alice.complete(PROMPT)[2] == 192
    cluster.wait_until_idle()
    cluster.cache.clear(tenant="alice")
    assert cluster.cache.list()["entries"] == []


def test_the_kv_crosses_encrypted(cluster):
    tokens, receipt, _ = cluster.complete(PROMPT)
    assert tokens == reference_tokens(cluster.model, PROMPT, 8)
    assert (receipt["lane"], receipt["bytes"]) == ("tcp-encrypted", 199 * 768)


def test_one_id_runs_through_the_logs_and_no_secret_or_prompt_does(cluster):
    response = cluster.http.post("/v1/completions", json={"prompt": "Xyzzy plugh", "max_tokens": 1})
    name, receipt = response.headers["x-request-id"], response.json()["kvfabric"]

    def loggers():
        return {line.split()[1] for line in cluster.output().splitlines() if name in line}

    eventually(lambda: loggers() == {"router", receipt["prefill"], receipt["decode"]})
    family = psutil.Process(cluster.process.pid).children()
    shown = [cluster.output(), *(" ".join(process.cmdline()) for process in family)]
    shown += [cluster.http.get(path).text for path in ("/metrics", "/overview", "/decisions")]
    for secret in (SECRET, ADMIN, ALICE, "Xyzzy"):
        assert secret not in "".join(shown)
