"""The metrics, the dashboard and the terminal's view."""

import itertools
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.managed.conftest import ALICE, BOB
from tests.e2e.processes import Command
from tests.models import random_prompt
from tests.support import eventually

MARKUP = '<img src=x onerror="document.title=1">'


def program(name):
    path = shutil.which(name)
    assert path, f"this needs {name}, which scripts/test installs"
    return path


def test_the_metrics_count_hits_by_tier_and_tenant_and_pass_promtool(cluster):
    def value(name, **labels):
        families = text_string_to_metric_families(cluster.http.get("/metrics").text)
        samples = (s for f in families for s in f.samples if s.name == f"kvfabric_{name}")
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    expected = [
        ("cached_tokens_total", {"tenant": "alice", "tier": "redis"}, 128),
        ("prompt_tokens_total", {"tenant": "alice"}, 300),
        ("missed_tokens_total", {"tenant": "alice"}, 172),
        ("cache_hit_requests_total", {"tenant": "alice", "tier": "any"}, 1),
        ("ttft_seconds_count", {"cache": "hit"}, 1),
        ("ttft_seconds_count", {"cache": "miss"}, 1),
        ("ttft_phase_seconds_count", {}, 6),
        ("transfer_bytes_total", {"lane": "tcp-encrypted"}, 298 * 768),
    ]
    alice, prompt = cluster.with_key(ALICE), random_prompt(150, 0)
    alice.cache.pin(tokens=prompt, tier="redis")
    alice.cache.clear(all=True)
    before = [value(name, **labels) for name, labels, _ in expected]
    alice.complete(prompt)
    alice.complete(random_prompt(150, 1))
    eventually(lambda: value("ttft_seconds_count", cache="miss") > before[4])
    for (name, labels, growth), then in zip(expected, before, strict=True):
        assert value(name, **labels) - then == growth, name
    assert value("prefill_saved_seconds_total") > 0 and value("pool_blocks") == 3 * 256
    assert value("tier_saved_seconds_total", tenant="alice", tier="redis") > 0
    text = cluster.http.get("/metrics").content
    subprocess.run([program("promtool"), "check", "metrics"], input=text, check=True)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser.new_page()
        browser.close()


def test_the_dashboard_obeys_the_keys_and_shows_text_as_text(cluster, page):
    def overlaps():  # a model this small can be done before the first read
        steps = bob.complete(random_prompt(900, next(seeds)))[1]["timeline_ms"]
        return steps["first_read"] < steps["prefilled"] - 1

    bob, fetched, errors, seeds = cluster.with_key(BOB), [], [], itertools.count(3)
    bob.cache.pin(tokens=random_prompt(64, 2), name=MARKUP, tier="disk")
    eventually(overlaps)
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(cluster.url)
    body = page.locator("body")
    for key, refusal in (("wrong", "missing or wrong"), (BOB, "needs an admin key")):
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
        expect(body).to_contain_text(refusal)
        expect(body).not_to_contain_text("prefill-0")
    page.get_by_label("Admin key").fill(cluster.key)
    page.keyboard.press("Enter")
    for text in ("prefill-1", "decode-0", "tcp-encrypted", "redis", MARKUP, "<i>bob</i>"):
        expect(body).to_contain_text(text)
    # In one turn of the page's loop, which draws the timeline anew at each refresh.
    prefill, transfer = page.evaluate(
        """[".prefill", ".transfer"].map(part => document.querySelector("#requests .timeline")
            .querySelector(part).getBoundingClientRect().toJSON())"""
    )
    assert transfer["left"] < prefill["right"]
    assert page.evaluate("heldOf({tokens: 64, held_tokens: 0}).textContent") == "only 0"
    expect(page.locator("#tenants")).to_contain_text("<i>bob</i>")
    expect(page.locator("#hits")).to_contain_text("all beyond the pool")
    expect(page.locator("#misses")).to_contain_text("new")
    expect(page.locator("#forecast")).to_contain_text(re.compile(r"2x[\d.]+%4x[\d.]+%"))
    assert page.evaluate("beyondPool({pool: 1, host: 2, peer: 4})") == 6
    worker = {"tiers": {"host": {"used": 1024, "budget": 2048, "owner": MARKUP}}}
    show = "workers => (showHosts(workers), byId('hosts').textContent)"
    assert page.evaluate(show, [worker, worker]) == f"{MARKUP}host: 1 KiB of 2 KiB"
    assert (page.locator("img").count(), errors) == (0, [])
    assert all(url.startswith(cluster.url) for url in fetched)


def test_status_keeps_watching(running):
    env = os.environ | {"KVFABRIC_API_KEY": running.key}
    with Command("status", "--watch", "--url", running.url, env=env) as watching:
        eventually(lambda: watching.output().count("decode-0") >= 2)
