import json

from tests.support import free_port, kvfabric


def test_doctor_tries_each_lane_and_each_link_and_bundles_no_secret(cluster, tmp_path):
    names = ("KVFABRIC_SECRET", "KVFABRIC_API_KEY", "KVFABRIC_REDIS", "VLLM_API_KEY", "HF_TOKEN")
    env = dict.fromkeys(names, "swordfish-swordfish") | {"UCX_TLS": "tcp"}
    url = cluster.url.replace("//", "//user:swordfish@")
    done = kvfabric("doctor", "--url", url, "--json", "--bundle", tmp_path / "bundle", env=env)
    assert done.returncode == 0, done.stderr
    text = (tmp_path / "bundle").read_text()
    assert "swordfish" not in text and json.loads(done.stdout).items() <= json.loads(text).items()
    assert {"KVFABRIC_SECRET": "(set)", "UCX_TLS": "tcp"}.items() <= json.loads(text)[
        "variables"
    ].items()
    found = json.loads(done.stdout)
    assert found["ucx"]["path"].count("libucp.so")
    lanes = {(each["name"], each["lane"]): each for each in found["lanes"]}
    assert lanes["shm", "mapped"]["works"] and lanes["ucx", "tcp"]["gb_per_s"] > 0
    assert lanes["ucx", "cma"]["reason"] == "UCX_TLS=tcp leaves it out"
    assert {(link["prefill"], link["decode"], link["lane"]) for link in found["links"]} == {
        (f"prefill-{p}", f"decode-{d}", "tcp") for p in (0, 1) for d in (0, 1)
    }
    assert all(link["works"] and link["bytes"] for link in found["links"])


def test_doctor_says_when_no_router_answers():
    done = kvfabric("doctor", "--url", f"127.0.0.1:{free_port()}")
    assert done.returncode == 1
    assert "no router answers" in done.stderr
