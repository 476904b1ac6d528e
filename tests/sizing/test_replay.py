import codecs
import gzip
import json
import random

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.sizing.traces.reading import read_trace
from tests.sizing.command import run


def conversations():
    rng, requests = random.Random(0), []
    for user in range(60):
        blocks, at = [0], rng.uniform(0, 60_000)
        for turn in range(4):
            blocks = [*blocks, *(1 + user * 100 + turn * 10 + n for n in range(3))]
            lengths = {"input_length": len(blocks) * 512, "output_length": 20}
            requests.append(
                {"timestamp": round(at + turn * 9000, 3), **lengths, "hash_ids": blocks}
            )
    return sorted(requests, key=lambda request: request["timestamp"])


REQUESTS = conversations()
TEXT = "".join(json.dumps(request) + "\n" for request in REQUESTS)


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(TEXT)
    return path


def replay(trace, *arguments):
    done = run("bench", "trace", trace, "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_one_unbounded_cache_hits_every_block_but_its_first_use(trace):
    references = [block for request in REQUESTS for block in request["hash_ids"]]
    (row,) = replay(trace, "--policy=cost", "--prefill=1", "--cache-tokens=0")["rows"]
    assert row["block_hits"] == len(references) - len(set(references))
    assert row["cached_token_fraction"] == row["block_hits"] / len(references)


def test_a_lone_request_takes_its_prefill_and_one_decode_step(tmp_path):
    (path := tmp_path / "one.jsonl").write_text(json.dumps(REQUESTS[0]))
    (row,) = replay(path, "--policy=cost", "--prefill-rate=1024", "--token-bytes=10")["rows"]
    assert (row["ttft_mean_s"], row["bytes_moved"]) == (pytest.approx(2.02, abs=0.005), 20_480)


def test_cost_reuses_more_and_answers_sooner_than_the_others(trace, tmp_path):
    *others, cost = replay(trace, "--prefill=3", "--plot", tmp_path / "plot.png")["rows"]
    for other in others:
        assert cost["cached_token_fraction"] > other["cached_token_fraction"]
        assert cost["ttft_mean_s"] < other["ttft_mean_s"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_target_turns_requests_away_where_prefillers_are_too_few(trace):
    flags = "--policy=cost", "--prefill=1,4", "--decode=2", "--ttft-target=1"
    few, enough = replay(trace, *flags)["rows"]
    assert few["rejected"] > enough["rejected"] and enough["ttft_p90_s"] <= 1


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n\r\n").encode(), id="windows"),
        pytest.param(gzip.compress(TEXT.encode()), id="gzip"),
        pytest.param(TEXT.replace("{", '{"user": [1], ').encode(), id="extra keys"),
        pytest.param("\n".join(reversed(TEXT.splitlines())).encode(), id="unsorted"),
    ],
)
def test_ordinary_variations_read_the_same(trace, tmp_path, content):
    (path := tmp_path / "variation").write_bytes(content)
    assert read_trace(path) == read_trace(trace)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "line 3: JSON is malformed"),
        ('{"timestamp": 1}', "line 3: .* `input_length`"),
        (json.dumps(REQUESTS[0] | {"input_length": -1}), "line 3: .*input_length"),
        (json.dumps(REQUESTS[0] | {"input_length": 64}), "line 3: .* --block-tokens"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (path := tmp_path / "bad").write_text(f"{json.dumps(REQUESTS[0])}\n\n{line}\n")
    with pytest.raises(UsageError, match=cause):
        read_trace(path)


def test_four_routers_reuse_nearly_as_much_as_one(trace):
    one, four = (
        replay(trace, "--policy=cost", f"--routers={count}")["rows"][0]["cached_token_fraction"]
        for count in (1, 4)
    )
    assert 0 < 0.95 * one <= four
