import httpx
import psutil
import pytest

from kvfabric import KVFabricError
from tests.cache.entries import SECRET
from tests.e2e.managed.conftest import ADMIN, ALICE, BOB, SCRAPER
from tests.models import random_prompt, reference_tokens
from tests.router.walk import OPEN_TO_LINKS, OPENING, Planted, walk
from tests.support import eventually, kvfabric

PROMPT = random_prompt(200, 0)


@pytest.fixture
def planted(cluster):
    return Planted(cluster.http, cluster.with_key(ALICE).http, "alice", "the-salt-of-carol")


def bearing(key, **more):
    return {"authorization": f"Bearer {key}", **more}


@pytest.mark.parametrize(
    ("headers", "admitted"),
    [
        pytest.param({}, [], id="no key"),
        pytest.param(bearing("a-key-that-nobody-has"), [], id="a wrong key"),
        pytest.param(bearing(SECRET), [], id="the secret itself"),
        pytest.param(bearing(BOB), ["CLIENTS", "TENANTS"], id="another tenant"),
        pytest.param(bearing(ADMIN, origin="http://a.example"), OPEN_TO_LINKS, id="a page"),
        pytest.param(bearing(SCRAPER), ["SCRAPERS"], id="Prometheus"),
    ],
)
def test_no_other_caller_sees_or_changes_a_prompt(running, planted, headers, admitted):
    salt = "the-salt-of-carol" if "TENANTS" in admitted else None
    with httpx.Client(base_url=running.url, headers=headers, trust_env=False) as client:
        walk(planted, client, admitted, salt, known=["alice"] * ("SCRAPERS" in admitted))


@pytest.mark.parametrize("salt", [None, "the-salt-of-dave"])
def test_nor_does_its_tenant_under_another_salt(running, planted, salt):
    alice = running.with_key(ALICE)
    walk(planted, alice.http, ["CLIENTS", "TENANTS"], salt, known=["alice"])
    explained = alice.cache.explain(planted.prompt, cache_salt=salt)
    assert explained["cause"] in ("new", "cleared") and explained["last_request"] is None
    _, receipt, cached = alice.complete(planted.prompt, cache_salt=salt)
    assert (cached, receipt["miss"] in ("new", "cleared")) == (0, True)


def test_its_own_salt_manages_it_and_is_shown_no_text(running, planted):
    cache, salt = running.with_key(ALICE).cache, {"cache_salt": "the-salt-of-carol"}
    assert {entry["key"] for entry in cache.list(**salt)["entries"]} == set(planted.keys)
    assert cache.lookup(key=planted.keys[0], **salt)["cached_tokens"]
    assert cache.explain(request_id=planted.client_id, **salt)["request_id"] == planted.id
    assert "first_difference" not in cache.explain(f"{OPENING}0 ?", **salt)
    with pytest.raises(KVFabricError, match="needs an admin key"):
        cache.explain(key=planted.keys[0], other={"prompt": "?"}, **salt)


def test_a_salt_clears_its_own_in_every_tier_and_no_more(cluster):
    alice = cluster.with_key(ALICE).cache
    for salt in ("one", "other", None):
        alice.pin(tokens=PROMPT, tier="redis", cache_salt=salt)
        alice.unpin(all=True, cache_salt=salt)
    alice.clear(all=True, cache_salt="one")
    cached = [
        alice.lookup(tokens=PROMPT, cache_salt=s)["cached_tokens"] for s in ("one", "other", None)
    ]
    assert cached == [0, 192, 192]


def test_the_secret_makes_an_admin_of_the_command_and_of_curl(running):
    config = "--config", running.folder / "up.toml"
    assert "decode-0" in kvfabric("status", "--url", running.url, *config).stdout
    key = kvfabric("key", *config).stdout.strip()
    assert running.with_key(key).http.get("/status").status_code == 200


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
    for salt in (None, "alice"):
        bob.cache.clear(all=True, cache_salt=salt)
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
