"""The built-in tiers as plain storage, against real servers."""

import contextlib
import os
import secrets
import signal
import socket
import socketserver
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import botocore.exceptions
import numpy as np
import pytest
import redis

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.folders import folder_named
from kvfabric.cache import TierFull
from kvfabric.cache.backends import disk, s3
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.backends.redis import RedisTier
from kvfabric.cache.backends.s3 import S3Tier
from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.index import Index
from kvfabric.cache.store.opening import open_stores
from kvfabric.cache.store.store import Store
from tests.redis_server import RedisCluster, RedisServer
from tests.s3_server import S3Server
from tests.support import eventually

MIB = 1 << 20
VALUE = np.random.default_rng(0).bytes(3 * MIB + 5)
NAMES = [f"kv-{number}" for number in range(30)]
SERVERS = {"redis": RedisTier, "cluster": RedisTier, "minio": S3Tier}
REDIS_ERRORS = redis.RedisError, redis.exceptions.RedisClusterException


@pytest.fixture(scope="module")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def cluster_server():
    with RedisCluster() as server:
        yield server


@pytest.fixture(scope="module")
def running_minio():
    with S3Server() as server:
        yield server


@pytest.fixture
def minio_server(running_minio, monkeypatch):
    for name, value in running_minio.env.items():
        monkeypatch.setenv(name, value)
    return running_minio


@pytest.fixture
def namespace():
    return f"v1-{secrets.token_hex(8)}"


@pytest.fixture(params=["folder", "buffered folder", "folders", *SERVERS])
def tier(request, tmp_path, namespace):
    if request.param not in SERVERS:
        place = f"{tmp_path}/a,{tmp_path}/b" if request.param == "folders" else str(tmp_path)
        return FolderTier(place, namespace, direct=request.param != "buffered folder")
    server = request.getfixturevalue(f"{request.param}_server")
    return SERVERS[request.param](server.url, namespace)


def read_pieces(tier, name, size, counts):
    with tier.reading(name, size) as read_next:
        return [bytes(read_next(count)) for count in counts]


def all_that_is_shown(error):
    """Return the text of the error and of its causes, as a traceback would print it."""
    return "".join(traceback.format_exception(error, limit=0))


# ---- every tier ----


def test_parts_of_any_kind_are_stored_end_to_end(tier):
    floats = np.arange(6, dtype=np.float32).reshape(2, 3)
    tier.put("kv-a", [b"head", b"", memoryview(VALUE)[7:], floats.data, b""])
    assert tier.get("kv-a", 0, 4 * MIB) == b"head" + VALUE[7:] + floats.tobytes()


def test_a_range_stops_at_the_end_of_the_value(tier):
    tier.put("kv-a", [b"0123456789"])
    assert tier.get("kv-a", 2, 3) == b"234"
    assert tier.get("kv-a", 8, 100) == b"89"
    assert tier.get("kv-a", 0, 0) == b""
    assert not tier.get("kv-a", 10, 4)


def test_a_value_is_replaced_and_deleted(tier):
    tier.put("kv-a", [b"the old value"])
    tier.put("kv-a", [b"new"])
    assert tier.get("kv-a", 0, 100) == b"new"
    tier.delete("kv-a")
    tier.delete("kv-a")
    assert tier.get("kv-a", 0, 100) is None


def test_a_listing_has_every_name_of_its_namespace_and_no_other(tier):
    assert set(tier.names()) == set()
    type(tier)(tier.place, f"{tier.namespace}0").put("kv-other", [b"x"])
    for name in NAMES:
        tier.put(name, [b"x"])
    newcomer = type(tier)(tier.place, tier.namespace)
    assert set(newcomer.names()) == set(NAMES)


def test_holds_answers_for_each_name_in_order(tier):
    for name in NAMES[::3]:
        tier.put(name, [b"x"])
    assert tier.holds(NAMES) == [True, False, False] * 10
    assert tier.holds([]) == []


def test_reading_gives_whole_pieces_up_to_the_size_or_the_end(tier):
    tier.put("kv-a", [VALUE])
    pieces = read_pieces(tier, "kv-a", 4 * MIB, [10, 0, 2 * MIB, 2 * MIB, 1])
    assert pieces == [VALUE[:10], b"", VALUE[10 : 2 * MIB + 10], VALUE[2 * MIB + 10 :], b""]
    assert read_pieces(tier, "kv-a", 15, [10, 10, 10]) == [VALUE[:10], VALUE[10:15], b""]
    assert read_pieces(tier, "kv-missing", 15, [10]) == [b""]


def test_a_read_that_is_abandoned_does_not_spoil_the_next(tier):
    tier.put("kv-a", [VALUE])
    with pytest.raises(KeyError), tier.reading("kv-a", len(VALUE)) as read_next:
        read_next(10)
        raise KeyError
    assert read_pieces(tier, "kv-a", len(VALUE), [len(VALUE)]) == [VALUE]


def test_two_reads_on_one_thread_keep_their_own_bytes(tier):
    tier.put("kv-a", [b"aaaa"])
    tier.put("kv-b", [b"bbbb"])
    with tier.reading("kv-a", 4) as from_a, tier.reading("kv-b", 4) as from_b:
        assert (from_a(4), from_b(4)) == (b"aaaa", b"bbbb")


def test_many_threads_write_and_read_at_once(tier):
    def round_trip(number):
        value = VALUE[number : number + MIB]
        tier.put(f"kv-{number}", [value])
        return b"".join(read_pieces(tier, f"kv-{number}", MIB, [MIB // 8] * 8)) == value

    with ThreadPoolExecutor(tier.parallel_calls) as threads:
        assert all(threads.map(round_trip, range(40)))


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_that_is_down_stops_nobody_and_is_used_once_it_is_back(request, kind, namespace):
    server = request.getfixturevalue(f"{kind}_server")
    connected = SERVERS[kind](server.url, namespace)
    connected.put("kv-a", [b"x"])
    server.kill()
    try:
        started_meanwhile = SERVERS[kind](server.url, namespace)
        for tier in connected, started_meanwhile:
            # To answer "no" would be to report a pin as lost.
            with pytest.raises((*REDIS_ERRORS, botocore.exceptions.ConnectionError)):
                tier.holds(["kv-a"])
    finally:
        server.start()
    for name in NAMES:
        connected.put(name, [b"back"])
    assert started_meanwhile.holds(NAMES) == [True] * len(NAMES)


# ---- a folder ----


@pytest.mark.parametrize(
    ("place", "folder"),
    [
        ("file:///var/kv", "/var/kv"),
        ("FILE://localhost/var/k%20v", "/var/k v"),
        ("file:/var/kv", "/var/kv"),
        ("~/kv", "/home/ann/kv"),
        ("run:1/k%20v", "run:1/k%20v"),
    ],
)
def test_a_folder_is_named_by_a_path_or_a_file_url(place, folder, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    assert folder_named(place) == folder


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ("s3://bucket/hunter2", "s3:// is not one. Use --s3"),
        ("redis://:hunter2@127.0.0.1", "redis:// is not one.*--redis"),
        ("file://hunter2/kv", "file:///FULL/PATH"),
        ("file://", "file:///FULL/PATH"),
    ],
)
def test_another_url_is_refused_as_a_folder(place, advice):
    with pytest.raises(UsageError, match=advice) as refusal:
        folder_named(place)
    assert "hunter2" not in all_that_is_shown(refusal.value)


def test_the_disk_cache_of_a_file_url_is_made_where_it_points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    open_stores(CacheOptions(disk_cache=(tmp_path / "k v").as_uri()))
    assert os.listdir() == ["k v"]


def test_a_scan_deletes_only_the_unfinished_files_that_were_abandoned(tmp_path):
    tier = FolderTier(str(tmp_path), "ns")
    tier.put("kv-a", [b"x"])
    folder = tmp_path / "ns"
    long_ago = time.time() - 2 * disk.ABANDONED_S
    for name in ".unfinished-new", ".unfinished-old":
        (folder / name).touch()
    for name in "kv-a", ".unfinished-old":
        os.utime(folder / name, (long_ago, long_ago))
    assert list(tier.names()) == ["kv-a"]
    assert sorted(os.listdir(folder)) == [".unfinished-new", "kv-a"]


def test_a_file_is_whole_despite_short_writes_and_thousands_of_parts(tmp_path, monkeypatch):
    writev = os.writev

    def write_a_little(file, parts):
        return writev(file, [*parts[:-1], parts[-1][:2]])

    monkeypatch.setattr(os, "writev", write_a_little)
    tier = FolderTier(str(tmp_path), "ns")
    tier.put("kv-a", (VALUE[start : start + 5] for start in range(0, 15_000, 5)))
    assert tier.get("kv-a", 0, MIB) == VALUE[:15_000]


def test_a_thread_reads_every_file_into_the_same_memory(tmp_path):
    tier = FolderTier(str(tmp_path), "ns")
    tier.put("kv-a", [VALUE])
    pieces = []
    for _ in range(2):
        with tier.reading("kv-a", len(VALUE)) as read_next:
            pieces += [read_next(MIB), read_next(MIB)]
    assert all(piece.obj is pieces[0].obj for piece in pieces)


def test_a_pipe_in_place_of_an_entry_fails_and_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "kv-a")
    with pytest.raises(OSError):
        read_pieces(FolderTier(str(tmp_path), ""), "kv-a", 10, [10])


# ---- Redis ----


def test_a_cluster_spreads_entries_over_its_nodes_under_the_usual_keys(cluster_server, namespace):
    tier = RedisTier(cluster_server.url, namespace)
    for name in NAMES:
        tier.put(name, [b"x"])
    held = [node.command("KEYS", f"*{namespace}*") for node in cluster_server.nodes]
    assert sum(map(bool, held)) > 1
    expected = {f"kvfabric:{namespace}:{name}".encode() for name in NAMES}
    assert set().union(*held) == expected


def test_a_cluster_still_serves_the_keys_of_its_living_nodes(cluster_server):
    tier = RedisTier(cluster_server.url, "living")
    for name in NAMES:
        tier.put(name, [b"x"])
    named_node = cluster_server.nodes[0]
    lost = {key.decode().rpartition(":")[2] for key in named_node.command("KEYS", "*:living:*")}
    assert lost
    served = set()
    named_node.kill()
    try:
        for name in NAMES:
            with contextlib.suppress(*REDIS_ERRORS):
                assert tier.get(name, 0, 1) == b"x"
                served.add(name)
    finally:
        cluster_server.start()
    assert served == set(NAMES) - lost


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_the_documented_redis_permissions_are_enough(request, kind, namespace):
    server = request.getfixturevalue(f"{kind}_server")
    rules = "on >secret ~kvfabric:* +set +getrange +exists +unlink +scan +info +strlen"
    if kind == "cluster":
        rules += " +cluster|slots +command"
    for node in getattr(server, "nodes", [server]):
        node.command("ACL", "SETUSER", "kv", *rules.split())
    tier = RedisTier(server.url.replace("//", "//kv:secret@"), namespace)
    for name in NAMES:
        tier.put(name, [b"x"])
    tier.delete(NAMES[0])
    assert set(tier.names()) == set(NAMES[1:])
    assert tier.holds(NAMES[:2]) == [False, True]
    assert tier.get(NAMES[1], 0, 1) == b"x"
    assert tier._memory_at(NAMES[1])["used_memory"] > 0
    beside = set(tier.values_beside(namespace.__eq__))
    assert beside == {(namespace, name, 1) for name in NAMES[1:]}


@contextlib.contextmanager
def relay(ports, pause_s=0.0):
    """Stand for a DNS name, which leads to the last of the ports, or for a slow link."""

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(256 << 10):
                target.sendall(data)
                time.sleep(pause_s * len(data) / (256 << 10))
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", ports[-1])) as server:
                threading.Thread(target=pump, args=[server, self.request], daemon=True).start()
                pump(self.request, server)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield f"redis://127.0.0.1:{listener.server_address[1]}"
        finally:
            listener.shutdown()


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_writes_follow_a_failover_to_the_new_primary(redis_server, namespace, serves_stale_data):
    old = RedisServer("--replica-serve-stale-data", serves_stale_data)
    with old, relay(ports := [old.port]) as url:
        tier = RedisTier(url, namespace)
        tier.put("kv-a", [b"x"])
        old.command("REPLICAOF", "127.0.0.1", redis_server.port)
        ports.append(redis_server.port)
        tier.put("kv-b", [b"x"])
    assert set(RedisTier(redis_server.url, namespace).names()) == {"kv-b"}


def test_writes_follow_a_failover_of_the_clusters_named_node(namespace):
    with RedisCluster() as cluster:
        tier = RedisTier(cluster.url, namespace)
        tier.put("kv-a", [b"x"])
        cluster.fail_over(cluster.nodes[0])

        def writes_all():
            with contextlib.suppress(*REDIS_ERRORS):
                return [tier.put(name, [b"x"]) for name in NAMES]

        eventually(writes_all)
        assert tier.holds(NAMES) == [True] * len(NAMES)


def test_a_send_may_outlast_the_time_limit_if_it_makes_progress(redis_server, namespace):
    with relay([redis_server.port], pause_s=0.01) as url:  # The send takes at least 2.5 s.
        RedisTier(f"{url}?socket_timeout=1.5", namespace).put("kv-a", [bytes(64 * MIB)])
    assert redis_server.command("STRLEN", f"kvfabric:{namespace}:kv-a") == 64 * MIB
    redis_server.command("FLUSHALL")


def test_small_pieces_of_an_entry_come_from_redis_together(redis_server, namespace):
    tier = RedisTier(redis_server.url, namespace)
    tier.put("kv-a", [VALUE])
    redis_server.command("CONFIG", "RESETSTAT")
    assert b"".join(read_pieces(tier, "kv-a", len(VALUE), [4096] * 1024)) == VALUE
    calls = redis_server.command("INFO", "commandstats")["cmdstat_getrange"]["calls"]
    assert calls <= len(VALUE) // (MIB // 4) + 1


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/hunter2@{server}",
        "redis://:hunter2#hunter2@{server}",
        "redis://:hunter2?hunter2@{server}",
        "redis://:[hunter2]@{server}",
        "redis://:{port}/hunter2@{server}",
        "redis://:x@{server}/hunter2@{server}",
        "redis://{server}?password=x&hunter2=x",
        "redis://:hunter2",
        "http://:hunter2@{server}",
    ],
)
def test_a_wrong_redis_url_gets_advice_and_is_not_shown(url, redis_server):
    port = redis_server.port
    with pytest.raises(UsageError, match="Percent-encode") as refusal:
        RedisTier(url.format(server=f"127.0.0.1:{port}", port=port), "ns")
    assert "hunter2" not in all_that_is_shown(refusal.value)


@pytest.mark.parametrize(
    ("password", "written"), [("a/#?@[]%b", quote("a/#?@[]%b", safe="")), ("a@b:c", "a@b:c")]
)
def test_a_redis_password_may_hold_any_character(password, written):
    with RedisServer("--requirepass", password) as server:
        tier = RedisTier(server.url.replace("//", f"//:{written}@"), "ns")
        tier.put("kv-a", [b"x"])
        assert set(tier.names()) == {"kv-a"}


@pytest.mark.parametrize(
    "settings",
    [["--requirepass", "other"], ["--rename-command", "AUTH", "", "--rename-command", "HELLO", ""]],
    ids=["wrong password", "no command to log in"],
)
def test_a_redis_that_refuses_the_login_does_not_reveal_the_password(settings):
    with RedisServer(*settings) as server, pytest.raises(redis.RedisError) as refusal:
        RedisTier(server.url.replace("//", "//:hunter2@"), "ns").get("kv-a", 0, 1)
    assert "hunter2" not in all_that_is_shown(refusal.value)


# ---- S3 ----


def requests_of(tier):
    """Return a list that grows by the method of each request that the tier sends."""
    methods = []
    tier._client.meta.events.register(
        "before-send", lambda request, **_: methods.append(request.method)
    )
    return methods


def point_s3_at(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)


@contextlib.contextmanager
def faulty_s3(monkeypatch, **handlers):
    """Point the client at a server that has these methods, for faults that MinIO cannot show."""
    handler = type("Handler", (BaseHTTPRequestHandler,), handlers)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        point_s3_at(f"http://127.0.0.1:{server.server_port}", monkeypatch)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield
        finally:
            server.shutdown()


def answer(request, status, body=b"", length=None):
    request.send_response(status)
    request.send_header("Content-Length", str(length or len(body)))
    request.end_headers()
    request.wfile.write(body)


def unavailable(request):
    answer(request, 503, b"<Error><Code>SlowDown</Code></Error>")


@pytest.mark.parametrize(("prefix", "folder"), [("", ""), ("/", ""), ("/a/b c/", "a/b c/")])
def test_s3_keeps_a_value_under_prefix_namespace_and_name(minio_server, namespace, prefix, folder):
    S3Tier(f"s3://{minio_server.bucket}{prefix}", namespace).put("kv-a", [b"x", b"y"])
    key = f"{folder}{namespace}/kv-a"
    stored = minio_server.client().get_object(Bucket=minio_server.bucket, Key=key)
    assert stored["Body"].read() == b"xy"


@pytest.mark.parametrize("versioning", ["Enabled", "Suspended"])
def test_what_is_deleted_from_a_versioned_bucket_is_gone(minio_server, namespace, versioning):
    client, bucket = minio_server.client(), namespace
    client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    for key in ["ns/kv-a", "ns/kv-ab", "ns/kv-hidden", "theirs"] * 2:
        client.put_object(Bucket=bucket, Key=key, Body=b"x")
    client.delete_object(Bucket=bucket, Key="ns/kv-hidden")
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": versioning})

    def versions():
        listed = client.list_object_versions(Bucket=bucket)
        return sorted(each["Key"] for each in listed["Versions"] + listed.get("DeleteMarkers", []))

    tier = S3Tier(f"s3://{bucket}", "ns")
    tier.delete("kv-a")
    tier.delete("kv-never-stored")
    assert not {"ns/kv-a", "ns/kv-never-stored"} & set(versions())
    assert set(tier.names()) == {"kv-ab"}
    assert versions() == ["ns/kv-ab", "theirs", "theirs"]


def test_a_clear_fails_if_it_may_only_hide_versions(minio_server, monkeypatch):
    def refuse_versions(request):
        status = 403 if "versions" in request.path else 200
        answer(request, status, b"<Error><Code>AccessDenied</Code></Error>")

    def mark(request):
        request.send_response(204)
        request.send_header("x-amz-delete-marker", "true")
        request.end_headers()

    with faulty_s3(monkeypatch, do_GET=refuse_versions, do_DELETE=mark):
        store = Store("s3", S3Tier(minio_server.url, "ns"), Seal("a secret"), MIB)
        store._index = Index()
        store.tier.delete("kv-a")  # Eviction goes on.
        with pytest.raises(KVFabricError, match=r"only hidden.*s3:DeleteObjectVersion"):
            store.delete(["kv-a"])


def test_a_server_may_name_versions_that_it_does_not_keep(minio_server, monkeypatch):
    """Cloudflare's R2 answers a PUT with a version, and has no versioning."""
    listings = []

    def list_objects(request):
        if "?version" in request.path:
            listings.append(request.path)
            return answer(request, 501, b"<Error><Code>NotImplemented</Code></Error>")
        listed = b"<Contents><Key>ns/kv-a</Key></Contents>"
        answer(request, 200, b"<ListBucketResult>%s</ListBucketResult>" % listed)

    def name_a_version(request):
        request.rfile.read(int(request.headers["Content-Length"]))
        request.send_response(200)
        request.send_header("x-amz-version-id", "7e6a")
        request.end_headers()

    handlers = {"do_PUT": name_a_version, "do_DELETE": lambda request: answer(request, 204)}
    with faulty_s3(monkeypatch, do_GET=list_objects, **handlers):
        tier = S3Tier("s3://bucket", "ns")
        for _ in range(2):
            tier.put("kv-a", [b"x"])
            assert set(tier.names()) == {"kv-a"}
            tier.delete("kv-a")
    assert sum("?versions" in path for path in listings) == 1
    assert tier.why_deleted_values_stay is None


def test_a_bucket_over_its_quota_is_full(minio_server, monkeypatch):
    def refuse(request):
        request.rfile.read(int(request.headers["Content-Length"]))
        answer(request, 403, b"<Error><Code>QuotaExceeded</Code></Error>")

    with faulty_s3(monkeypatch, do_GET=unavailable, do_PUT=refuse), pytest.raises(TierFull):
        S3Tier(minio_server.url, "ns").put("kv-a", [b"x"])


def test_an_entry_costs_one_put_and_one_get_on_one_connection(minio_server, namespace, monkeypatch):
    tier = S3Tier(minio_server.url, namespace)
    requests = requests_of(tier)
    tier.put("kv-a", [VALUE[:MIB], VALUE[MIB:]])
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected again"))
    for _ in range(2):
        assert b"".join(read_pieces(tier, "kv-a", len(VALUE), [MIB // 8] * 25)) == VALUE
    assert requests == ["PUT", "GET", "GET"]


def test_a_scan_of_s3_fetches_each_page_when_it_gets_there(minio_server, namespace):
    tier = S3Tier(minio_server.url, namespace)
    for name in NAMES:
        tier.put(name, [b"x"])
    tier._client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=12)
    )
    requests = requests_of(tier)
    scan = tier.names()
    first = next(scan)
    assert len(requests) == 1
    assert {first, *scan} == set(NAMES)
    assert len(requests) == 3


@pytest.mark.parametrize(
    "url",
    [
        "hunter2/prefix",
        "s3://",
        "s3://key:hunter2@kvfabric/prefix",
        "s3://hunter2/hunter2@kvfabric",
        "s3://kvfabric/prefix?secret=hunter2",
        "http://127.0.0.1/hunter2",
    ],
)
def test_a_wrong_s3_url_is_refused_and_not_shown(url, minio_server):
    with pytest.raises(UsageError, match="s3://BUCKET/PREFIX") as refusal:
        S3Tier(url, "ns")
    assert "hunter2" not in all_that_is_shown(refusal.value)


def test_a_missing_bucket_is_refused_at_start(minio_server):
    with pytest.raises(UsageError, match=r"s3://missing/kv .*no such bucket"):
        S3Tier("s3://missing/kv", "ns")


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("AWS_ACCESS_KEY_ID", "hunter2", "does not know the access key"),
        ("AWS_ACCESS_KEY_ID", "hunter2\n", "line break"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "secret key is wrong"),
        ("AWS_SESSION_TOKEN", "hunter2", "Check the URL, the credentials"),
        ("AWS_PROFILE", "unknown", r"profile \(unknown\) could not be found"),
        ("AWS_ENDPOINT_URL_S3", "http://key:hunter2@{server}", "must not hold credentials"),
        ("AWS_ENDPOINT_URL_S3", "key:hunter2@{server}", "https://HOST:PORT"),
    ],
)
def test_wrong_s3_settings_are_refused_at_start_and_not_shown(
    variable, value, advice, minio_server, monkeypatch
):
    monkeypatch.setenv(variable, value.format(server=f"127.0.0.1:{minio_server.port}"))
    with pytest.raises(UsageError, match=advice) as refusal:
        S3Tier(minio_server.url, "ns")
    assert "hunter2" not in all_that_is_shown(refusal.value)


def test_s3_without_its_client_says_what_to_install(minio_server, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(UsageError, match="pip install boto3"):
        S3Tier(minio_server.url, "ns")


def test_a_frozen_s3_is_logged_at_start_and_times_out(minio_server, monkeypatch, caplog):
    monkeypatch.setattr(s3, "CHECK_TIMEOUT_S", 0.1)
    monkeypatch.setattr(s3, "READ_TIMEOUT_S", 0.1)
    minio_server.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(minio_server.process.pid, os.WUNTRACED)
        tier = S3Tier(minio_server.url, "ns")
        requests = requests_of(tier)
        with pytest.raises(botocore.exceptions.ReadTimeoutError):
            tier.get("kv-a", 0, 1)
    finally:
        minio_server.process.send_signal(signal.SIGCONT)
    assert "is a miss until it answers" in caplog.text
    assert len(requests) == s3.ATTEMPTS


def test_an_overloaded_s3_stops_no_start_and_gets_the_whole_put_again(minio_server, monkeypatch):
    bodies = []

    def fail_once(request):
        bodies.append(request.rfile.read(int(request.headers["Content-Length"])))
        answer(request, 503 if len(bodies) == 1 else 200)

    with faulty_s3(monkeypatch, do_GET=unavailable, do_PUT=fail_once):
        S3Tier(minio_server.url, "ns").put("kv-a", [b"head", memoryview(VALUE)])
    assert bodies == [b"head" + VALUE] * 2


def test_a_download_that_breaks_off_raises_and_is_not_a_short_entry(minio_server, monkeypatch):
    def break_off(request):
        if "Range" in request.headers:
            answer(request, 206, b"half", length=8)
        else:
            unavailable(request)

    with faulty_s3(monkeypatch, do_GET=break_off):
        tier = S3Tier(minio_server.url, "ns")
        with pytest.raises(botocore.exceptions.BotoCoreError, match=r"(?i)incomplete|4 read"):
            read_pieces(tier, "kv-a", 8, [8])
