"""`--record-trace`: what a router writes, and what becomes of lines that it cannot write."""

import asyncio
import fcntl
import json
import random
import time

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.control.records import Receipt
from kvfabric.control.routing import Adapter, Output, Prompt
from kvfabric.kv.keys import Scope, block_hints, pack_tokens, shared_length
from kvfabric.router.generation import Generation
from kvfabric.router.options import RouterOptions
from kvfabric.router.telemetry import line_writer
from kvfabric.router.telemetry.line_writer import LineWriter
from kvfabric.router.telemetry.recording import Recorder
from kvfabric.sizing.traces.reading import read_trace
from tests.router.engines.answers import metric
from tests.router.engines.test_vllm import accept, post, vllm  # noqa: F401
from tests.router.workers import SECRET
from tests.support import until

PROMPT = list(range(100))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


@pytest.fixture
def recorder(path, monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    recorder = Recorder(str(path))
    yield recorder
    recorder.writer.close()


def lines_of(recorder, path):
    recorder.writer.close()
    return [json.loads(line) for line in path.read_text().splitlines()]


async def complete(router, worker, **fields):
    response = post(router, **{"prompt": PROMPT, "max_tokens": 3} | fields)
    job = await worker.next_job()
    receipt = Receipt(decode=worker.info.id, hits={"pool": 32})
    for index, finish in enumerate([None, None, "length"]):
        worker.send(Output(job.job, index, 65, finish, receipt))
    return await response


def placed(tokens, adapter=None):
    hints = block_hints(Scope(model="m", revision="r", dtype="d").root(), pack_tokens(tokens), 16)
    return Generation(
        "id", Prompt(tokens, adapter=adapter), 1, time.monotonic(), block_hints={16: hints}
    )


async def test_a_line_has_lengths_hashes_and_what_was_observed(router_with, join, recorder, path):
    router = await router_with(recorder=recorder)
    (worker,) = await join("both-0")
    before = time.time()
    await complete(router, worker)
    await complete(router, worker, prompt=PROMPT[:50] + [7] * 50)
    await complete(router, worker, cache_salt="another")
    first, branch, salted = lines_of(recorder, path)
    assert shared_length(first["hash_ids"], branch["hash_ids"]) == 3
    assert not set(first["hash_ids"]) & set(salted["hash_ids"])
    assert len(first.pop("hash_ids")) == 6
    assert before - 1 <= first.pop("timestamp") / 1e3 <= time.time() + 1
    assert first.pop("ttft_ms") > 0 and first.pop("gap_ms") >= 0
    assert first == {
        "format": "kvfabric",
        "time_unit": "ms",
        "status": 200,
        "input_length": 100,
        "output_length": 3,
        "cached_tokens": 32,
        "block_tokens": 16,
    }


async def test_vllms_usage_gives_the_lengths(router_with, join, vllm, recorder, path):  # noqa: F811
    router = await router_with(recorder=recorder, engine="vllm")
    (worker,) = await join("both-0", url=vllm.url)
    response = post(router, prompt=PROMPT)
    _, exchange = await accept(worker, vllm)
    await exchange.answer({"choices": [], "usage": {"prompt_tokens": 676, "completion_tokens": 9}})
    assert (await response).status_code == 200
    (line,) = lines_of(recorder, path)
    assert (line["input_length"], line["output_length"], line["cached_tokens"]) == (676, 9, 3)
    assert len(line["hash_ids"]) == 6


async def test_a_refused_request_is_load_but_an_invalid_one_is_not(
    router_with, join, recorder, path
):
    router = await router_with(recorder=recorder, max_requests=1)
    (worker,) = await join("both-0")
    await post(router, max_tokens=-1)
    admitted = post(router, prompt=PROMPT, max_tokens=1)
    job = await worker.next_job()
    await post(router)
    worker.send(Output(job.job, 0, 65, "length", Receipt(decode="both-0")))
    await admitted
    assert [line["status"] for line in lines_of(recorder, path)] == [400, 429, 200]
    one, other = read_trace(path).entries
    assert (one.input_length, other.input_length) == (100, 100)
    assert not set(one.hash_ids) & set(other.hash_ids)


def test_ids_agree_only_under_one_secret_and_for_the_same_adapter(path, monkeypatch):
    tuned = Adapter("tuned", "")
    for secret, adapter in [(SECRET, None), (SECRET, None), (SECRET, tuned), (SECRET * 2, None)]:
        monkeypatch.setenv("KVFABRIC_SECRET", secret)
        recorder = Recorder(str(path))
        recorder.record(200, placed(PROMPT, adapter))
        lines = lines_of(recorder, path)
    first, same, *others = (line["hash_ids"] for line in lines)
    assert first == same
    for other in [*others, placed(PROMPT).block_hints[16]]:
        assert not set(first) & set(other)


@pytest.mark.parametrize("longest", [600, 20_000, 131_072])
def test_lines_are_short_and_still_give_the_reuse_within_a_point(recorder, path, longest):
    rng = random.Random(0)
    documents = [rng.choices(range(50_000), k=longest) for _ in range(3)]
    seen, reused, total = set(), 0, 0
    for question in range(40):
        tokens = rng.choice(documents)[: rng.randrange(longest)] + [question] * 30
        generation = placed(tokens)
        recorder.record(200, generation)
        reused += 16 * len(seen.intersection(generation.block_hints[16]))
        seen.update(generation.block_hints[16])
        total += len(tokens)
    recorder.writer.close()
    trace = read_trace(path)
    ids = [block for entry in trace.entries for block in entry.hash_ids]
    replayed = (len(ids) - len(set(ids))) * trace.block_tokens
    assert replayed / total == pytest.approx(reused / total, abs=0.01)
    assert max(map(len, path.read_bytes().splitlines())) < 5000


@pytest.mark.parametrize("kept_bytes", [1, 9, 21, 60, -2])
def test_a_line_cut_short_costs_only_itself(recorder, path, kept_bytes):
    recorder.record(200, placed(PROMPT))
    recorder.writer.close()
    path.write_bytes(path.read_bytes()[:kept_bytes])
    restarted = Recorder(str(path))
    restarted.record(200, placed(PROMPT))
    restarted.writer.close()
    with path.open("ab") as file:
        file.write(path.read_bytes().splitlines()[0])
    trace = read_trace(path)
    assert [entry.input_length for entry in trace.entries] == [100]
    assert trace.notes == ["Lines that were cut short, which are left out: 2."]


def test_a_file_that_ends_within_a_line_can_be_joined_to_another(recorder, path):
    recorder.record(200, placed(PROMPT))
    recorder.writer.close()
    path.write_text(path.read_text()[:80] + path.read_text())
    assert [entry.input_length for entry in read_trace(path).entries] == [100]


async def test_a_full_disk_drops_lines_but_not_requests(router_with, join, caplog):
    recorder = Recorder("/dev/full")
    router = await router_with(recorder=recorder)
    (worker,) = await join("both-0")
    for _ in range(2):
        assert (await complete(router, worker)).status_code == 200
    await asyncio.to_thread(recorder.writer.close)
    assert await metric(router, "trace_dropped_lines_total") == 2
    assert caplog.text.count("No space left") == 1


async def test_a_file_that_hangs_drops_what_is_past_the_queue(path, monkeypatch):
    monkeypatch.setattr(line_writer, "MAX_WAITING_LINES", 10)
    writer = LineWriter(str(path))
    with path.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        for _ in range(100):
            writer.add(b"line\n")
        assert writer.dropped >= 80
    await until(lambda: len(path.read_text().splitlines()) == 100 - writer.dropped)
    writer.close()


@pytest.mark.parametrize(
    ("name", "cause"), [("no/folder", "No such file"), ("", "Is a directory"), ("a.gz", "plain")]
)
def test_a_file_that_cannot_be_written_is_refused_at_the_start(tmp_path, name, cause):
    with pytest.raises(UsageError, match=cause):
        RouterOptions(record_trace=str(tmp_path / name))


def test_a_recording_is_for_its_owner_alone(tmp_path):
    RouterOptions(record_trace=str(tmp_path / "new"))
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o600
