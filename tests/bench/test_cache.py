"""`kvfabric bench cache` on a tiny model's shape. That shows that it runs, and nothing of speed."""

import json
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from kvfabric.bench.cache import limits
from kvfabric.bench.cache.pool import BenchPool, Shape
from scripts.experiments import hardware_figures
from tests.bench.test_transfer_on_gpu import run
from tests.redis_server import RedisServer
from tests.s3_server import S3Server
from tests.support import kvfabric
from tests.transports.gpu import emulated


def test_every_tier_gets_verified_rows_and_is_left_as_it_was(tiny_model, tmp_path):
    (tmp_path / "mine").write_text("kept")
    with RedisServer() as redis, S3Server() as s3:
        places = "--disk-cache", tmp_path, "--redis", redis.url, "--s3", s3.url
        flags = "--model", tiny_model, "--tokens=1000", "--runs=1", "--json"
        done = kvfabric("bench", "cache", *flags, *places, env=s3.env)
        assert done.returncode == 0, done.stderr
        assert s3.client().list_objects_v2(Bucket=s3.bucket)["KeyCount"] == 0
    rows = json.loads(done.stdout)["rows"]
    both = {(tier, way) for tier in ("host", "disk", "redis", "s3") for way in ("load", "save")}
    assert {(row["tier"], row["direction"]) for row in rows} == {*both, ("disk-cold", "load")}
    assert all(row["verified"] and row["gb_per_s"] and row["limit_gb_per_s"] for row in rows)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_several_folders_are_measured_as_one_tier_and_left_empty(tiny_model, tmp_path):
    flags = "--model", tiny_model, "--tokens=768", "--runs=1", "--tier=disk", "--json"
    done = kvfabric("bench", "cache", *flags, "--disk-cache", f"{tmp_path}/a,{tmp_path}/b")
    assert [row["verified"] for row in json.loads(done.stdout)["rows"]] == [True] * 3
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b"]


@pytest.mark.parametrize(("cipher_s", "limit_s"), [(1, 3), (5, 5)])
def test_the_disks_limit_is_the_slower_of_the_best_reads_and_the_cipher(
    tmp_path, monkeypatch, cipher_s, limit_s
):
    content = SimpleNamespace(layer_bytes=[4096])
    form = SimpleNamespace(chunk_bytes=4096, content=lambda: content)
    limit = limits.DrivesOrCipher(form, 8192, [tmp_path])
    limit.save()
    seconds = chain([9, 3, 4, 7], repeat(cipher_s))
    monkeypatch.setattr(limits, "_on_threads", lambda *_: next(seconds))
    assert limit.load() == limit_s


def test_on_the_stand_in_for_a_gpu_the_host_tier_is_judged_by_a_pinned_copy(tiny_model):
    emulated.install()
    flags = "--model", tiny_model, "--tokens=512", "--runs=1", "--device=cuda", "--json"
    report = json.loads(run(["bench", "cache", *flags]))
    assert all(row["verified"] for row in report["rows"])
    lines = list(hardware_figures.describe_cache(report))
    assert len(lines) == 2 and all("at least 85%" in line for line in lines)


def test_an_earlier_prompt_or_one_wrong_byte_fails_verification():
    pool = BenchPool(Shape(layers=2, row_bytes=64, tokens=256), "cpu")
    saved = []
    for _ in range(2):
        pool.fill()
        saved.append(pool.layers[:, pool.table])
    pool.wipe()
    pool.layers[:, pool.table] = saved[0]
    assert not pool.holds_prompt()
    pool.layers[:, pool.table] = saved[1]
    assert pool.holds_prompt()
    pool.memory[-1] ^= 1
    assert not pool.holds_prompt()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--tier=s3", "host, disk"), ("--tokens=999999999", "fewer --tokens"), ("--s3=x", "s3://")],
)
def test_wrong_use_names_its_cause(flag, cause):
    done = kvfabric("bench", "cache", flag)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
