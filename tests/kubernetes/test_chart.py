"""A real API server judges the chart. It runs no pods."""

import contextlib
import json
import subprocess

import pytest
import yaml

from kvfabric.base.lifecycle import DRAIN_S
from kvfabric.launch.commands import GUARD
from tests.e2e.processes import Command
from tests.kubernetes.chart import CHART, EXAMPLES, named, render, run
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
        "disable-admission-plugins": "ServiceAccount",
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
        if each["kind"] == "Deployment"
    ]
    done = validate(access, objects + pods)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("(server dry run)") == len(objects) + 3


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
    ],
)
def test_wrong_values_are_refused_by_name(settings, cause):
    done = run("helm", "template", "a", CHART, f"--set={settings}")
    assert done.returncode and cause in done.stderr


def container_of(objects, component):
    deployment = named(objects, "Deployment", f"kvfabric-{component}")
    return deployment["spec"]["template"]["spec"]["containers"][0]


def test_the_users_text_and_numbers_reach_the_command_as_they_are():
    arguments = ["--limit", 1_000_000, 0.5, "a: b", '{"x": "#y"}', "two\nlines"]
    given = container_of(render(model="a: #b", decode={"args": arguments}), "decode")["args"]
    assert (given[0], given[-6:]) == ("a: #b", list(map(str, arguments)))


def test_a_worker_asks_for_its_gpus_and_rdma_beside_the_users_own_resources():
    worker = container_of(render(CHART / "examples/vllm-rdma.yaml"), "prefill")
    assert worker["resources"] == {
        "requests": {"memory": "192Gi"},
        "limits": {"nvidia.com/gpu": 4, "rdma/hca_shared_devices_a": 1},
    }


def test_a_containers_security_context_is_the_users_with_what_rdma_needs(access):
    theirs = {"runAsUser": 1000, "capabilities": {"drop": ["ALL"], "add": ["SYS_NICE"]}}
    given = {name: {"securityContext": theirs} for name in ("router", "decode")}
    objects = render(model="m", rdma={"enabled": True}, **given)
    assert not validate(access, objects).returncode
    assert container_of(objects, "router")["securityContext"] == theirs
    assert container_of(objects, "decode")["securityContext"] == theirs | {
        "capabilities": {"drop": ["ALL"], "add": ["SYS_NICE", "IPC_LOCK"]}
    }
    assert list(container_of(objects, "prefill")["securityContext"]) == ["capabilities"]


def test_vllm_answers_only_the_routers():
    assert f"--middleware={GUARD}" in container_of(render(model="m"), "decode")["args"]


def test_vllm_is_given_the_time_to_drain():
    assert f"--shutdown-timeout={DRAIN_S:g}" in container_of(render(model="m"), "decode")["args"]


def test_without_prefillers_the_decoders_do_both_jobs():
    assert "kv_both" in str(container_of(render(model="m", prefill={"replicas": 0}), "decode"))


@pytest.mark.parametrize("budget", ["", "1TiB"])
def test_only_a_budget_that_the_user_sets_reaches_the_workers_as_a_size(budget):
    objects = render(model="m", cache={"volume": {"enabled": True, "budget": budget}})
    variables = {each["name"]: each.get("value") for each in container_of(objects, "decode")["env"]}
    assert variables.get("KVFABRIC_DISK_CACHE_SIZE") == (budget or None)
    assert variables["KVFABRIC_DISK_CACHE_DEFAULT_SIZE"] == "450GiB"


def test_a_variable_of_the_users_replaces_ours():
    theirs = {"name": "KVFABRIC_HOST_CACHE", "value": "2GiB"}
    variables = container_of(render(model="m", env=[theirs]), "decode")["env"]
    assert [each for each in variables if each["name"] == theirs["name"]] == [theirs]
