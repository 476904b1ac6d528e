import json

from tests.support import free_port, kvfabric


def test_doctor_tries_each_lane_and_each_link(cluster):
    done = kvfabric("doctor", "--url", cluster.url, "--json", env={"UCX_TLS": "tcp"})
    assert done.returncode == 0, done.stderr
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
