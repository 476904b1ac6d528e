"""The chart's commands, variables and probes, run behind its network policies."""

import contextlib
import json
import os
import re
import subprocess
import sys

import httpx
import pytest
import yaml

from tests.chaos.network import Network
from tests.engines.vllm.conftest import SHAPE
from tests.kubernetes.chart import CHART, DEPLOY, render, run
from tests.kubernetes.pods import Cluster
from tests.models import random_prompt, reference_tokens, save_tiny_model
from tests.router.walk import Planted, walk
from tests.support import eventually

pytestmark = pytest.mark.timeout(1200)

IS_VLLM = os.environ.get("POD_ENGINE") == "vllm"
VLLM_ARGUMENTS = [
    "--enforce-eager", "--dtype=float32", "--max-model-len=1024", "--max-num-seqs=4",
    "--kv-cache-memory-bytes=67108864",
]  # fmt: skip
VLLM_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), **SHAPE) if IS_VLLM else tiny_model


@contextlib.contextmanager
def running(model, folder, routers, **values):
    if IS_VLLM:
        variables = [{"name": name, "value": value} for name, value in VLLM_ON_A_CPU.items()]
        pool = {"args": VLLM_ARGUMENTS}
        values |= {"engine": "vllm", "env": variables, "prefill": pool, "decode": pool}
    objects = render(CHART / "examples/builtin-cpu.yaml", model=model, **values)
    with Network() as network, Cluster(objects, network, folder) as cluster:
        # The workers come first, while the routers' name has no address.
        cluster.prefiller, cluster.decoder = cluster.start("prefill"), cluster.start("decode")
        cluster.routers = [cluster.start("router") for _ in range(routers)]
        if any(each["kind"] == "DaemonSet" for each in objects):
            cluster.service = cluster.start("cache")
        cluster.wait_until_ready()
        cluster.key = cluster.admin_key()
        for router in cluster.routers:
            wait_for_workers(router, cluster.key)
        yield cluster


@pytest.fixture(scope="class")
def cluster(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    cache = {"host": "64MiB", "service": {"workersPerNode": 2}, "volume": {"enabled": True}}
    values = {"router": {"processes": 2}, "cache": cache}
    with running(model, folder, 1, **values) as cluster:
        cluster.cache = folder / "cache"
        yield cluster


def client_of(router, key="none"):
    url, headers = f"http://{router.host.address}:8000", {"authorization": f"Bearer {key}"}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120)


def wait_for_workers(router, key):
    def has_both():
        with client_of(router, key) as admin:  # A new connection may reach another process.
            return len(admin.get("/status").json()["workers"]) == 2

    eventually(lambda: all(has_both() for _ in range(8)), 60)


def hand_off(router, model, seed, moved=299):
    """Returns the receipt of a right answer whose KV has moved."""
    prompt = random_prompt(300, seed)
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    url = f"http://{router.host.address}:8000/v1/completions"
    answer = httpx.post(url, json=body, trust_env=False, timeout=120).json()
    assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, 4)
    assert answer["kvfabric"]["transferred_tokens"] >= moved and not answer["kvfabric"]["fallbacks"]
    return answer["kvfabric"]


def host_tiers(cluster):
    with client_of(cluster.routers[0], cluster.key) as admin:
        workers = admin.get("/status").json()["workers"]
    return [worker["tiers"].get("host") for worker in workers]


def wait_until_cached(cluster, seed):
    query = {"tokens": random_prompt(300, seed), "tier": "host"}
    with client_of(cluster.routers[0], cluster.key) as admin:
        eventually(lambda: admin.post("/cache/lookup", json=query).json()["cached_tokens"], 60)


class TestOneRelease:
    def test_two_pods_on_one_node_hand_off_over_tcp_without_a_warning(self, cluster, model):
        receipt = hand_off(cluster.routers[0], model, 0)
        assert (receipt["prefill"], receipt["lane"]) == (cluster.prefiller.name, "tcp-encrypted")
        assert "falling back" not in cluster.decoder.output()
        eventually(lambda: list(cluster.cache.rglob("kv-*")))

    def test_the_workers_of_a_node_share_one_cache_that_outlives_them(self, cluster, model):
        hand_off(cluster.routers[0], model, 4)
        wait_until_cached(cluster, 4)
        ((owner, budget),) = {(tier["owner"], tier["budget"]) for tier in host_tiers(cluster)}
        assert owner and budget == 128 << 20

        assert cluster.delete(cluster.prefiller) == cluster.delete(cluster.decoder) == 0
        cluster.prefiller, cluster.decoder = cluster.start("prefill"), cluster.start("decode")
        cluster.wait_until_ready()
        wait_for_workers(cluster.routers[0], cluster.key)
        assert hand_off(cluster.routers[0], model, 4, moved=0)["hits"] == {"host": 256}
        assert {tier["owner"] for tier in host_tiers(cluster)} == {owner}

    def test_the_workers_attach_to_the_next_pod_of_their_cache(self, cluster):
        owner = host_tiers(cluster)[0]["owner"]
        cluster.service.main_process.kill()
        cluster.service.process.wait()
        cluster.pods.remove(cluster.service)
        cluster.service = cluster.start("cache")
        cluster.wait_until_ready()
        eventually(lambda: all(tier and tier["owner"] != owner for tier in host_tiers(cluster)), 60)

    def test_every_open_port_is_declared_and_a_stranger_reaches_only_the_api(self, cluster, model):
        hand_off(cluster.routers[0], model, 1)
        stranger = cluster.network.host()

        def is_reached(pod, port, source=stranger):
            code = f"import socket; socket.create_connection({(pod.host.address, port)}, 0.3)"
            command = [*source.prefix, sys.executable, "-S", "-c", code]
            return subprocess.run(command, capture_output=True).returncode == 0

        for pod in cluster.pods:
            declared = {port for ports, _ in cluster.allowed(pod) for port in ports}
            ours = pod.open_ports() & declared if IS_VLLM else pod.open_ports()  # vLLM has more.
            assert ours and ours <= declared
            reached = [port for port in sorted(ours)[:3] if is_reached(pod, port)]
            assert reached == ([8000] if pod in cluster.routers else [])
        for port in cluster.service.open_ports():  # Other nodes' workers borrow at these.
            assert is_reached(cluster.service, port, cluster.decoder.host)

    def test_another_pod_sees_and_changes_no_prompt_whatever_it_claims(self, cluster):
        with client_of(cluster.routers[0], cluster.key) as admin:
            with client_of(cluster.routers[0]) as stranger:
                planted = Planted(admin, stranger)
                stranger.headers["host"] = "localhost:8000"
                walk(planted, stranger, ["CLIENTS", "SCRAPERS"])
            admin.post("/cache/unpin", json={"all": True})

    def test_every_metric_and_label_that_the_monitoring_names_exists(self, cluster, model):
        for _ in range(2):  # The second time it is cached.
            hand_off(cluster.routers[0], model, 3, moved=1)
        with client_of(cluster.routers[0]) as prometheus:
            samples = prometheus.get("/metrics").text
        autoscalers = render(CHART / "examples/vllm-rdma.yaml")
        files = [*DEPLOY.glob("prometheus/*"), *DEPLOY.glob("grafana/*")]
        text = "".join(file.read_text() for file in files) + yaml.safe_dump_all(autoscalers)
        uses = set(re.findall(r"\b(kvfabric_\w+)(?:\{(.*?)\})?", text))
        assert len(uses) > 15
        for name, matchers in uses:
            sample = re.search(rf"^{name}[{{ ].*", samples, re.MULTILINE)
            assert sample, name
            for label in set(re.findall(r"(\w+)[=!]", matchers)) - {"namespace"}:
                assert f"{label}=" in sample[0]

    def test_the_workers_follow_a_router_to_its_new_address(self, cluster, model):
        (old,) = cluster.routers
        assert cluster.delete(old) == 0
        new = cluster.start("router")
        cluster.routers = [new]
        cluster.wait_until_ready()
        wait_for_workers(new, cluster.key)
        assert new.host.address != old.host.address
        hand_off(new, model, 2)


def test_pods_that_share_their_nodes_namespaces_use_a_same_host_lane_and_drain(model, tmp_path):
    values = {"nvlink": {"enabled": True}, "cache": {"service": {"enabled": False}}}
    with running(model, tmp_path, 2, **values) as cluster:
        assert [tier["owner"] for tier in host_tiers(cluster)] == ["", ""]
        for seed, router in enumerate(cluster.routers):
            assert hand_off(router, model, seed)["lane"] in ("mapped", "cma")
        assert cluster.delete(cluster.decoder) == 0
        eventually(lambda: not cluster.routers[0].passes("readiness"))
        assert cluster.routers[0].passes("liveness")


def test_promtool_accepts_the_alerts_and_every_query_of_the_dashboard(tmp_path):
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"query_{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries)
    ]
    (tmp_path / "queries").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    done = run(
        "promtool", "check", "rules", DEPLOY / "prometheus/alerts.yaml", tmp_path / "queries"
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_job_that_scrapes_with_a_key(tmp_path):
    """Debian builds promtool without Kubernetes' discovery, so that part is left out."""
    config = yaml.safe_load((DEPLOY / "prometheus/scrape.yaml").read_text())
    (job,) = config["scrape_configs"]
    assert job.pop("kubernetes_sd_configs")[0]["role"] == "pod"
    (path := tmp_path / "scrape.yaml").write_text(yaml.safe_dump(config))
    done = run("promtool", "check", "config", "--syntax-only", path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("fallbacks", "fires"), [("0+1x20", False), ("0+30x20", True)])
def test_the_alert_for_fallbacks_fires_only_for_many(tmp_path, fallbacks, fires):
    series = {
        'kvfabric_fallback_causes_total{cause="slower_lane"}': fallbacks,
        'kvfabric_served_requests_total{tenant=""}': "0+100x20",
    }
    firing = 'count(ALERTS{alertname="KVFabricFallbacks", alertstate="firing"})'
    check = {"expr": firing, "eval_time": "20m", "exp_samples": [{"value": 1}] * fires}
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [check],
    }
    file = tmp_path / "test.yaml"
    file.write_text(
        json.dumps({"rule_files": [str(DEPLOY / "prometheus/alerts.yaml")], "tests": [test]})
    )
    done = run("promtool", "test", "rules", file)
    assert done.returncode == 0, done.stdout + done.stderr
