import json

import pytest

from tests.bench.test_trace import TEXT
from tests.support import kvfabric


@pytest.mark.parametrize(("workload", "requests"), [("chat", 12), ("documents", 12), ("trace", 4)])
def test_each_workload_hits_only_with_the_cache_on(cluster, tmp_path, workload, requests):
    (trace := tmp_path / "trace.jsonl").write_text(TEXT)
    more = ["--trace", trace, "--slowdown", 0.2] if workload == "trace" else []
    done = kvfabric("bench", "serve", "--url", cluster.url, "--workload", workload, "--json", *more)
    assert done.returncode == 0, done.stderr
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
