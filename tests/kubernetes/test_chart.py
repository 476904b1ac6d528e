"""A real API server judges the chart. It runs no pods."""

import contextlib
import json
import re
import subprocess

import pytest
import yaml

from kvfabric.base.lifecycle import DRAIN_S
from kvfabric.base.sizes import MIB, parse_size
from kvfabric.cache.service.server import BUFFER_BYTES
from kvfabric.launch.commands import GUARD
from tests.e2e.processes import Command
from tests.kubernetes.chart import CHART, EXAMPLES, render, run, template_of
from tests.support import eventually

SERVER = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
ACCESS = {
    "apiVersion": "v1",
    "kind": "Config",
    "clusters": [{"name": "test", "cluster": SERVER}],
    "users": [{"name": "test", "user": {"token": "token"}}],
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "current-context": "test",
}


@pytest.fixture(scope="module")
def access(tmp_path_factory):
    """This is the flag with which kubectl and helm reach the server."""
    folder = tmp_path_factory.mktemp("api")
    (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")
    (folder / "access").write_text(json.dumps(ACCESS))
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "cert-dir": folder / "certificates",
        "bind-address": "127.0.0.1",
        "advertise-address": "192.0.2.1",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-account-issuer": "test",
        "token-auth-file": folder / "tokens.csv",
        "service-cluster-ip-range": "10.96.0.0/24",
        "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
        "allow-privileged": "true",
    }
    access = f"--kubeconfig={folder / 'access'}"
    with contextlib.ExitStack() as running:
        for program, arguments in (
            ("etcd", [f"--data-dir={folder / 'etcd'}"]),
            ("kube-apiserver", [f"--{name}={value}" for name, value in flags.items()]),
        ):
            server = running.enter_context(Command(*arguments, program=[program]))
            server.is_quiet = True
            running.callback(server.process.kill)
        eventually(lambda: run("kubectl", access, "get", "--raw=/readyz").returncode == 0, 120)
        yield access


def validate(access, objects):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    return run("kubectl", access, "apply", *flags, text=yaml.safe_dump_all(objects))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_is_accepted_under_strict_validation(access, example):
    objects = render(example)
    # A Deployment's pods meet some checks only when they are made.
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            **each["spec"]["template"],
            "metadata": each["metadata"],
        }
        for each in objects
        if each["kind"] in ("Deployment", "DaemonSet")
    ]
    done = validate(access, objects + pods)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("(server dry run)") == len(objects) + 4


def test_the_server_would_refuse_a_misspelled_field(access):
    done = validate(access, render(model="m", decode={"pod": {"nodeSelecter": {"a": "b"}}}))
    assert "nodeSelecter" in done.stderr and done.returncode


def test_nothing_but_the_user_deletes_the_key_or_the_claim(access):
    def stored():
        objects = "secret/b-kvfabric", "pvc/b-kvfabric-cache"
        done = run("kubectl", access, "get", *objects, "-o=jsonpath={..uid}{..data}")
        return done.returncode == 0 and done.stdout

    def helm(*arguments):
        done = run("helm", access, *arguments)
        assert done.returncode == 0, done.stderr
        assert "deletionTimestamp" not in run("kubectl", access, "get", "pvc", "-o=json").stdout
        return stored()

    install = "upgrade", "--install", "b", CHART, "--set=model=m"
    first = helm(*install, "--set=cache.volume.enabled=true,cache.volume.size=7Gi")
    for kind in ("secret/b-kvfabric", "pvc/b-kvfabric-cache"):  # as the last release made them
        assert not run("kubectl", access, "annotate", kind, "helm.sh/resource-policy-").returncode
    assert first and helm(*install, "--set=secret.existing=mine") == first
    assert helm("uninstall", "b") == first
    assert helm(*install, "--set=cache.volume.enabled=true,cache.volume.size=7Gi") == first


def test_an_upgrade_keeps_the_secret(access):
    secrets = []
    for model in ("first", "second"):
        done = run("helm", access, "upgrade", "--install", "a", CHART, f"--set=model={model}")
        assert done.returncode == 0, done.stderr
        secrets.append(
            run("kubectl", access, "get", "secret/a-kvfabric", "-o=jsonpath={.data}").stdout
        )
    assert secrets[0] == secrets[1] and len(secrets[0]) > 48


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("engine=vllm", "Name the model"),
        ("model=m,engine=sglang", "engine"),
        ("model=m,prefill.replica=2", "replica"),
        ("model=m,image.tag=20261229", "tag"),
        ("model=m,cache.host=4294967296", "host"),
        ("model=m,workers.firstDataPort=9500", "firstDataPort"),
        ("model=m,cache.host=lots", "cache.host is"),
        ("model=m,cache.service.workersPerNode=0", "workersPerNode"),
        ("model=m,prefill.securityContext.runAsUser=1000", "prefill runs as user 1000"),
        ("model=m,decode.args={--host-cache=8GiB}", "decode.args sets --host-cache"),
        ("model=m,decode.args={--redis,redis://cache}", "decode.args sets --redis"),
        ("model=m,prefill.args[0].kv_connector_extra_config.s3=x", "prefill.args sets s3"),
    ],
)
def test_wrong_values_are_refused_by_name(settings, cause):
    done = run("helm", "template", "a", CHART, f"--set={settings}")
    assert done.returncode and cause in done.stderr


def container_of(objects, component):
    return template_of(objects, component)["spec"]["containers"][0]


def test_the_users_text_and_numbers_reach_the_command_as_they_are():
    arguments = ["--limit", 1_000_000, 0.5, "a: b", '{"x": "#y"}', "two\nlines"]
    given = container_of(render(model="a: #b", decode={"args": arguments}), "decode")["args"]
    assert (given[0], given[-6:]) == ("a: #b", list(map(str, arguments)))


def test_a_worker_asks_for_its_gpus_and_rdma_beside_the_users_own_resources():
    worker = container_of(render(CHART / "examples/vllm-rdma.yaml"), "prefill")
    assert worker["resources"] == {
        "requests": {"memory": "128Gi"},
        "limits": {"nvidia.com/gpu": 4, "rdma/hca_shared_devices_a": 1},
    }


def test_a_containers_security_context_is_the_users_with_what_rdma_needs(access):
    theirs = {"runAsUser": 1000, "capabilities": {"drop": ["ALL"], "add": ["SYS_NICE"]}}
    given = {name: {"securityContext": theirs} for name in ("router", "decode")}
    given["prefill"] = {"pod": {"securityContext": {"runAsUser": 1000}}}
    objects = render(model="m", rdma={"enabled": True}, **given)
    assert not validate(access, objects).returncode
    assert container_of(objects, "router")["securityContext"] == theirs
    for component in ("decode", "cache"):
        assert container_of(objects, component)["securityContext"] == theirs | {
            "capabilities": {"drop": ["ALL"], "add": ["SYS_NICE", "IPC_LOCK"]}
        }
    (first,) = template_of(objects, "cache")["spec"]["initContainers"]
    assert first["command"][:3] == ["chown", "-hR", "1000"]
    assert list(container_of(objects, "prefill")["securityContext"]) == ["capabilities"]


def test_vllm_answers_only_the_routers():
    assert f"--middleware={GUARD}" in container_of(render(model="m"), "decode")["args"]


def test_vllm_is_given_the_time_to_drain():
    assert f"--shutdown-timeout={DRAIN_S:g}" in container_of(render(model="m"), "decode")["args"]


def test_without_prefillers_the_decoders_do_both_jobs():
    assert "kv_both" in str(container_of(render(model="m", prefill={"replicas": 0}), "decode"))


@pytest.mark.parametrize(
    ("budget", "owner"), [("", "cache"), ("1TiB", "cache"), ("1TiB", "decode")]
)
def test_only_a_budget_that_the_user_sets_reaches_the_disk_tier_as_a_size(budget, owner):
    volume, service = {"enabled": True, "budget": budget}, {"enabled": owner == "cache"}
    objects = render(model="m", cache={"volume": volume, "service": service})
    assert ("claimName" in str(template_of(objects, "decode"))) == (owner == "decode")
    assert "claimName" in str(template_of(objects, owner))
    variables = {each["name"]: each.get("value") for each in container_of(objects, owner)["env"]}
    assert variables.get("KVFABRIC_DISK_CACHE_SIZE") == (budget or None)
    assert variables["KVFABRIC_DISK_CACHE_DEFAULT_SIZE"] == "450GiB"


def test_a_variable_of_the_users_replaces_ours():
    theirs = {"name": "KVFABRIC_HOST_CACHE", "value": "2GiB"}
    variables = container_of(render(model="m", env=[theirs]), "decode")["env"]
    assert [each for each in variables if each["name"] == theirs["name"]] == [theirs]


# ---- each node's cache ----


@pytest.mark.parametrize(
    ("host", "shared"), [("1.5 GiB", 0), ("3GB", 1), ("512Mi", 2), ("4096 bytes", 0), (0, 1)]
)
def test_the_cache_requests_the_memory_that_it_fills(host, shared):
    redis = {"name": "KVFABRIC_REDIS", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}
    cache = {"host": host, "service": {"workersPerNode": 3}, "volume": {"enabled": shared == 2}}
    service = container_of(render(model="m", cache=cache, env=[redis] * bool(shared)), "cache")
    slab = 3 * parse_size(str(host), 0) + BUFFER_BYTES * (1 + 2 * shared)
    beyond = parse_size(service["resources"]["requests"]["memory"]) - slab
    assert service["args"] == ["--workers=3"] and 512 * MIB <= beyond < 513 * MIB


def test_the_cache_lends_over_the_workers_rdma_network_and_takes_no_gpu():
    objects = render(CHART / "examples/vllm-rdma.yaml")
    assert container_of(objects, "cache")["resources"]["limits"] == {"rdma/hca_shared_devices_a": 1}
    cache, decode = (template_of(objects, name)["metadata"] for name in ("cache", "decode"))
    assert cache["annotations"] == decode["annotations"]


@pytest.mark.parametrize(
    "values",
    [
        {"cache": {"service": {"enabled": False}}},
        {"cache": {"host": 0}},
        {"env": [{"name": "KVFABRIC_CACHE_SERVICE", "value": "off"}]},
    ],
)
def test_a_release_without_the_service_needs_nothing_of_its_nodes(values):
    text = str(render(model="m", **values))
    assert "DaemonSet" not in text and "hostPath" not in text


def test_a_rollout_of_the_workers_leaves_the_cache_as_it_is():
    cache = {"service": {"imageTag": "1"}}
    pool = {"replicas": 5, "args": ["--max-num-seqs=8"], "resources": {"limits": {"cpu": 8}}}
    before = render(model="m", cache=cache)
    after = render(model="other", cache=cache, image={"tag": "2"}, prefill=pool, decode=pool)
    assert template_of(before, "cache") == template_of(after, "cache")
    assert container_of(after, "decode")["image"] == "kvfabric:2"


def test_two_releases_share_no_folder_of_a_node():
    def folders(release, namespace):
        done = run("helm", "template", release, CHART, "--set=model=m", f"--namespace={namespace}")
        return set(re.findall(r"hostPath: {path: (\S+),", done.stdout))

    each = [folders("a", "one"), folders("b", "one"), folders("a", "two")]
    assert len(set().union(*each)) == sum(map(len, each)) == 6


def test_a_real_scheduler_puts_a_cache_on_each_node_that_has_workers_and_on_no_other(access):
    def node(name, pool, *taints):
        room = {"cpu": "8", "memory": "64Gi", "pods": "20", "nvidia.com/gpu": "1"}
        return {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "pool": pool}},
            "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]},
            "status": {"capacity": room, "allocatable": room},
        }

    def kubectl(*arguments, objects=()):
        done = run("kubectl", access, "-n=placed", *arguments, text=yaml.safe_dump_all(objects))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def nodes_of(components):
        selector = f"--selector=app.kubernetes.io/component in ({components})"
        pods = json.loads(kubectl("get", "pods", selector, "-o=json"))["items"]
        return sorted(pod["spec"].get("nodeName", "") for pod in pods)

    term = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["decode"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    objects = render(
        model="m",
        prefill={"pod": {"nodeSelector": {"pool": "prefill"}, "tolerations": [{"key": "p"}]}},
        decode={"pod": {"affinity": {"nodeAffinity": required}, "tolerations": [{"key": "d"}]}},
    )
    # The taints also keep other tests' releases off these GPUs.
    nodes = [node("a", "prefill", "p"), node("b", "decode", "d"), node("c", "decode", "d")]
    nodes.append(node("other", "web"))
    kubectl("create", "namespace", "placed")
    kubectl("create", "--filename=-", objects=[*nodes, *objects])
    with contextlib.ExitStack() as running:
        for program, *arguments in (
            ["kube-scheduler"],
            ["kube-controller-manager", "--controllers=daemonset,deployment,replicaset"],
        ):
            arguments += [access, "--secure-port=0", "--leader-elect=false"]
            running.enter_context(Command(*arguments, program=[program])).is_quiet = True
        eventually(lambda: nodes_of("cache") in (["", "a", "b"], ["", "a", "c"]), 60)
        assert nodes_of("cache")[1:] == nodes_of("prefill, decode")
        kubectl("scale", "deployment/kvfabric-decode", "--replicas=2")
        eventually(lambda: nodes_of("cache") == ["a", "b", "c"], 60)
