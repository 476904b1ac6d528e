"""Reading each format of trace, and the units of its times."""

import codecs
import gzip
import json
import random
import tracemalloc

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.kv.keys import shared_length
from kvfabric.sizing.traces import reading
from kvfabric.sizing.traces.reading import read_trace
from tests.sizing.command import run

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
TABLES = {
    "azure 2023": f"{AZURE}2023-11-16 18:00:59.5000000,300,20\n2023-11-16 18:01:02.0000000,100,40",
    "azure 2024": f"{AZURE}2024-05-10 00:00:00.500000+00:00,300,20\n"
    "2024-05-10 00:00:03+00:00,100,40",
    "azure 2025": "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n"
    "2024-10-15T12:00:00.250Z,0,300,20\n2024-10-15T12:00:02.750Z,2,100,40",
    "burstgpt 1": f"{BURSTGPT}5,ChatGPT,300,20,320,API log\n7.5,GPT-4,100,40,140,API log",
    "burstgpt 3": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens\n"
    "19000000.0,abc,4,GPT-4,300,20\n19000002.5,,1,GPT-4,100,40",
}
EPOCH_S = 1_750_000_000
RECORDED = {
    "format": "kvfabric",
    "timestamp": EPOCH_S * 1000,
    "time_unit": "ms",
    "status": 200,
    "input_length": 1,
    "output_length": 1,
    "hash_ids": [],
}
SYSTEM = {"role": "system", "content": "Answer as a pirate would. " * 40}


@pytest.fixture
def write(tmp_path):
    def write(content):
        if isinstance(content, list):
            content = "".join(json.dumps(line) + "\n" for line in content)
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def rows_of(trace):
    return [(each.timestamp, each.input_length, each.output_length) for each in trace.entries]


def mooncake(times):
    lengths = {"input_length": 512, "output_length": 1}
    return [{"timestamp": time, **lengths, "hash_ids": [0]} for time in times]


def chat(question, **more):
    return {"model": "m", "messages": [SYSTEM, {"role": "user", "content": question}], **more}


@pytest.mark.parametrize("name", TABLES)
def test_each_published_table_is_read_however_it_was_saved(write, name):
    text = TABLES[name]
    windows = codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode()
    spreadsheets = [text.replace(",", delimiter) for delimiter in ";\t"]
    floats = text.replace(",300,", ",3.000e+02,").replace(",100,", ",100.0,")
    for content in (text, windows, gzip.compress(windows), *spreadsheets, floats):
        trace = read_trace(write(content))
        assert rows_of(trace) == [(0, 300, 20), (2500, 100, 40)]
        assert (trace.duration_s, trace.rate, trace.knows_reuse) == (2.5, 0.8, False)
        assert [entry.hash_ids for entry in trace.entries] == [[], []]


def test_a_failed_request_of_burstgpt_is_load_of_the_mean_length(write):
    trace = read_trace(write(TABLES["burstgpt 1"] + "\n9,GPT-4,0,0,0,API log"))
    assert rows_of(trace)[-1] == (4000, 200, 30)
    assert trace.notes == ["Refused or failed requests, whose unknown lengths are the mean: 1."]


def test_the_command_says_what_it_read_and_that_reuse_is_unknown(write):
    path = write(TABLES["azure 2023"])
    text = " ".join(run("bench", "trace", path).stdout.split())
    assert "2 requests in 2.5 s (0.8 a second)" in text and "reuse is unknown" in text
    report = json.loads(run("bench", "trace", path, "--json", "--copies=2").stdout)
    assert {row["cached_token_fraction"] for row in report["rows"]} == {None}
    assert (report["trace"]["requests"], report["trace"]["mean_input_tokens"]) == (4, 200)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{AZURE}\n2024-05-10 00:00:00,-3,1", "line 3: ContextTokens is '-3'"),
        (f"{AZURE}2024-05-10 00:00:00,1.000,1", "line 2: ContextTokens is '1.000'"),
        (f"{AZURE}2024-05-10 00:00:00,1.55e1,1", "line 2: ContextTokens is '1.55e1'"),
        (f"{AZURE}2024-05-10 00:00:00,1e999,1", "line 2: ContextTokens is '1e999'"),
        ([RECORDED | {"timestamp": EPOCH_S}], "line 1: .* 1750000000 is a date in s"),
        ([RECORDED | {"format": "other"}], "line 1: .*other.*format"),
        (f"{AZURE}2024-05-10 00:00:00,1,000,1", "line 2: it has 4 fields"),
        (f"{AZURE}05/10/2024 00:00,1,1", "line 2: the time '05/10/2024 00:00'"),
        (f"{AZURE}nan,1,1", "line 2: .* out of range"),
        (f"{AZURE}2024-05-10 00:00:00,1,1\n5,1,1", "both dates and times such as 5"),
        (TABLES["azure 2023"].encode("utf-16"), "not UTF-8 .* Save it as UTF-8"),
        (TABLES["burstgpt 1"].replace("API", "é").encode("latin-1"), "not UTF-8"),
        (f"{json.dumps(RECORDED)}\n\0\0", r"line 2: JSON is malformed.* '\\x00"),
        (f"\ufeff{json.dumps(RECORDED)}\n" * 2, r"line 2: JSON is malformed.* '\\ufeff"),
        (AZURE, "holds no valid request"),
        ("when,in,out\n1,2,3", "line 1: .* nor a known header"),
        (gzip.compress(b"x" * (1 << 20)) * 65, "line 1: it is longer than 64 MiB"),
        ([chat("Hi")], "line 1: it has no time"),
        ([{"created": EPOCH_S, "body": {}}], "line 1: .* neither `messages`"),
        ([{"created": EPOCH_S, "prompt": [1, "a"]}], "line 1: .* neither text nor"),
        ([chat("Hi", created=EPOCH_S, tools=3)], "line 1: .*tools"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_input_is_named(write, content, cause):
    with pytest.raises(UsageError, match=f"trace.*{cause}"):
        read_trace(write(content))


@pytest.mark.parametrize(
    "times", [[0], [7] * 50, [0, 1, 2], range(0, 30_000, 300), [n * 250.5 for n in range(100)]]
)
def test_plausible_milliseconds_need_no_flag(write, times):
    assert read_trace(write(mooncake(times))).duration_s == (times[-1] - times[0]) / 1e3


def test_milliseconds_that_could_be_seconds_are_not_assumed_silently(write):
    sparse = write(mooncake(range(0, 36_000, 360)))
    (note,) = read_trace(sparse).notes
    assert "--time-unit s" in note
    assert read_trace(sparse, time_unit="ms").notes == []
    assert read_trace(write(mooncake(range(0, 3_600_000, 36_000)))).notes == []


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_the_size_of_an_epoch_time_gives_its_unit(write, per_second):
    times = [(EPOCH_S + second) * per_second for second in range(21)]
    assert read_trace(write(mooncake(times))).duration_s == pytest.approx(20)


@pytest.mark.parametrize(
    ("lines", "unit", "duration_s", "message"),
    [
        (mooncake(range(101)), "s", 100, r"in 100 s \(1.01 a second\).*0.1 s \(1,010 a second\)"),
        (mooncake(range(0, 3600, 36)), "s", 3564, "in 59.4 minutes.*in 3.56 s"),
        (mooncake(range(0, 86_400, 20)), "s", 86_380, "--time-unit s or --time-unit ms"),
        (mooncake([0, 0.5, 30.5]), "s", 30.5, "--time-unit s or --time-unit ms"),
        (mooncake(range(0, 101 * 10**6, 10**6)), "us", 100, "--time-unit ms or --time-unit us"),
        ([chat("Hi", timestamp=time) for time in (0, 60_000)], "ms", 60, "ambiguous"),
    ],
)
def test_an_ambiguous_unit_is_refused_until_it_is_given(write, lines, unit, duration_s, message):
    for seconds in (None, 0):
        with pytest.raises(UsageError, match=message):
            read_trace(write(lines), seconds=seconds)
    assert read_trace(write(lines), time_unit=unit).duration_s == pytest.approx(duration_s)


@pytest.mark.parametrize(
    ("shapes", "advice"),
    [
        ([(3000, 100), (1000, 20), (2400, 90)], "No one size of blocks fits"),
        ([(1000, 16), (6400, 100), (3000, 47)], "give --block-tokens 64"),
    ],
)
def test_a_block_size_is_advised_only_if_it_fits_every_line(write, shapes, advice):
    lines = [
        {"timestamp": 0, "input_length": tokens, "output_length": 1, "hash_ids": list(range(ids))}
        for tokens, ids in shapes
    ]
    for given in (None, 30):
        with pytest.raises(UsageError, match=advice):
            read_trace(write(lines), given)


def test_an_id_implies_its_prefix_even_if_the_files_ids_do_not(write):
    lengths = {"timestamp": 0, "input_length": 1024, "output_length": 1}
    trace = read_trace(write([lengths | {"hash_ids": ids} for ids in ([5, 9], [6, 9], [5, 9])]))
    assert [entry.hash_ids for entry in trace.entries] == [[0, 1], [2, 3], [0, 1]]


@pytest.mark.parametrize("order", [list, reversed, lambda rows: random.sample(rows, len(rows))])
def test_the_first_seconds_of_a_long_file_take_little_memory(write, order):
    rows = [f"{second},GPT-4,1000,1000,2000,API log\n" for second in range(50_000)]
    path = write(BURSTGPT + "".join(order(rows)))
    tracemalloc.start()
    trace = read_trace(path, seconds=9)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [entry.timestamp for entry in trace.entries] == list(range(0, 10_000, 1000))
    assert peak < path.stat().st_size


def test_too_many_requests_are_refused_before_the_rest_is_read(write, monkeypatch):
    monkeypatch.setattr(reading, "MAX_REQUESTS", 5000)
    path = write(BURSTGPT + "".join(f"{n},m,1,1,2,API log\n" for n in range(9000)) + "garbage")
    with pytest.raises(UsageError, match=r"line 5002: .* 5,000 requests.*--seconds"):
        read_trace(path)
    with pytest.raises(UsageError, match="5,000 requests"):
        read_trace(write(mooncake([0] * 6)), copies=1000)


@pytest.mark.parametrize(
    "shape",
    [
        lambda body, time, usage: body | {"created": time, "usage": usage},
        lambda body, time, usage: {"timestamp": time * 1000, "body": body, "usage": usage},
        lambda body, time, usage: {"request": body, "response": {"created": time, "usage": usage}},
        lambda body, time, usage: {
            "time": f"2025-06-15T00:00:{time - EPOCH_S:02}+02:00",
            "request": {"url": "/v1/chat/completions", "body": json.dumps(body)},
            "response": {"body": {"usage": usage}},
        },
    ],
)
def test_each_shape_of_openai_log_gives_lengths_and_shared_prefixes(write, shape):
    usage = {"prompt_tokens": 400, "completion_tokens": 30}
    bodies = [chat(letter * len(SYSTEM["content"])) for letter in "ab"]
    trace = read_trace(write([shape(body, EPOCH_S + n, usage) for n, body in enumerate(bodies)]))
    assert rows_of(trace) == [(0, 400, 30), (1000, 400, 30)]
    shared = shared_length(*(entry.hash_ids for entry in trace.entries)) * trace.block_tokens
    (note,) = trace.notes
    assert shared == 192 and "reuse is estimated" in note


def test_models_salts_tools_and_images_keep_prompts_apart(write):
    tools = [{"type": "function", "function": {"name": "search"}}]
    images = [[{"type": "image_url", "image_url": {"url": url}}] for url in ("data:1", "data:2")]
    bodies = [
        chat("Hi"),
        chat("Hi", model="n"),
        chat("Hi", cache_salt="s"),
        chat("Hi", tools=tools),
    ]
    bodies += map(chat, images)
    trace = read_trace(write([body | {"created": EPOCH_S} for body in bodies]))
    assert len({entry.hash_ids[0] for entry in trace.entries}) == len(bodies)


def test_lengths_without_a_usage_are_counted_or_else_called_estimates(write, tiny_model):
    lines = [
        {"created": EPOCH_S, "prompt": ["a" * 400, "a" * 200], "max_tokens": 5},
        {"created": EPOCH_S, "prompt": list(range(70))},
        {"created": EPOCH_S, "url": "/v1/embeddings", "body": {"input": "a"}},
    ]
    estimated = read_trace(write(lines))
    assert rows_of(estimated) == [(0, 100, 5), (0, 50, 5), (0, 70, 256)]
    assert any(note.startswith("Prompts estimated") for note in estimated.notes)
    counted = read_trace(write(lines), tokenizer=tiny_model)  # It has a token for each byte.
    assert [entry.input_length for entry in counted.entries] == [400, 200, 70]
    assert shared_length(*(entry.hash_ids for entry in counted.entries[:2])) == 200 // 16
    assert not any(note.startswith("Prompts estimated") for note in counted.notes)
