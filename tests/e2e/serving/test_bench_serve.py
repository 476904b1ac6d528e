import json

import pytest

from kvfabric.router.rates import read_rates
from tests.sizing.test_replay import TEXT
from tests.support import kvfabric


@pytest.mark.parametrize(("workload", "requests"), [("chat", 12), ("documents", 12), ("trace", 4)])
def test_each_workload_hits_only_with_the_cache_on(cluster, tmp_path, workload, requests):
    (trace := tmp_path / "trace.jsonl").write_text(TEXT)
    more = ["--trace", trace, "--slowdown", 0.2] if workload == "trace" else []
    url = cluster.url.replace("//", "//ops:hunter2@")
    cluster.cache.clear(all=True)
    done = kvfabric("bench", "serve", "--url", url, "--workload", workload, "--json", *more)
    assert done.returncode == 0, done.stderr
    assert "hunter2" not in done.stdout + done.stderr and cluster.cache.list()["entries"] == []
    off, on = json.loads(done.stdout)["rows"]
    assert (off["requests"], on["requests"], off["hit_rate"]) == (requests, requests, 0)
    assert on["hit_rate"] > (0 if workload == "trace" else 0.5)
    assert 0 < on["ttft_p50_s"] <= on["ttft_p99_s"]


def test_a_decision_is_shown_with_its_terms(cluster):
    receipt = cluster.complete("Where does this run?")[1]
    last = cluster.last_decision()
    assert (last["prefill"], last["decode"]) == (receipt["prefill"], receipt["decode"])
    assert last["ttft_s"] == pytest.approx(sum(last["terms_s"].values()))
    assert last["request"][-10:] in kvfabric("status", "--url", cluster.url, "--decisions").stdout
    shown = cluster.http.get("/overview").json()["requests"][-1]["id"]
    for short in (last["request"][-10:], shown[-8:]):
        assert cluster.cache.explain(request_id=short)["request_id"] == shown


def test_calibration_measures_rates_that_a_replay_and_a_plan_take(cluster, tmp_path):
    path = tmp_path / "rates.json"
    cluster.wait_until_idle()
    cluster.cache.clear(all=True)
    done = kvfabric("bench", "serve", "--url", cluster.url, "--calibrate", path)
    assert done.returncode == 0, done.stderr
    assert cluster.cache.list()["entries"] == []
    rates = read_rates(path)
    assert set(rates.assumed) - {"max_batch"} == {"gpus", "speeds.step_tokens"}
    assert (rates.prefill_workers, rates.decode_workers) == (2, 2)
    assert [tier.name for tier in rates.tiers] == ["host"]
    assert rates.token_bytes == cluster.workers()["decode-0"]["token_bytes"]
    assert rates.speeds.decode_steps[0].batch == 1 < rates.speeds.decode_steps[-1].batch
    (trace := tmp_path / "trace.jsonl").write_text(TEXT)
    assert "speeds.step_tokens" in kvfabric("bench", "trace", trace, "--rates", path).stdout
