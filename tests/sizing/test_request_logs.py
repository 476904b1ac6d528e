"""Reading logs of Messages and Responses requests. Without a tokenizer, 4 bytes are a token."""

import base64
import json
import random
from itertools import pairwise

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.kv.keys import shared_length
from kvfabric.router.text.tokenizer import Tokenizer
from kvfabric.sizing.traces.reading import read_trace
from tests.sizing.command import run

EPOCH_S = 1_750_000_000
TEXT = "word" * 1000
"""It has 1,000 tokens. The turn of a role adds 4."""
MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
BASE64 = base64.b64encode(random.Random(0).randbytes(30_000)).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}


@pytest.fixture
def read(tmp_path):
    def read(*lines, **flags):
        path = tmp_path / "log.jsonl"
        timed = ({"timestamp": EPOCH_S + n} | line for n, line in enumerate(lines))
        path.write_text("".join(json.dumps(line) + "\n" for line in timed))
        return read_trace(path, **flags)

    return read


def inputs(trace):
    return [entry.input_length for entry in trace.entries]


def outputs(trace):
    return [entry.output_length for entry in trace.entries]


def new_tokens(trace):
    """Return what an unbounded cache would miss of each prompt."""
    seen, missed = set(), []
    for entry in trace.entries:
        hits = len(seen.intersection(entry.hash_ids)) * trace.block_tokens
        missed.append(entry.input_length - hits)
        seen.update(entry.hash_ids)
    return missed


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def message(*blocks):
    return {"messages": [said("user", *blocks)]}


def items(*each):
    return {"input": list(each)}


def turn(number, words=TEXT, usage=None, **more):
    """Return the line of a response that continues the one of the number before it."""
    previous = {"previous_response_id": f"resp_{number - 1}"} if number else {}
    return {
        "id": f"line_{number}",
        "timestamp": EPOCH_S + number,
        "request": {"instructions": TEXT, "input": words, **previous, **more},
        "response": {"id": f"resp_{number}", "usage": {"output_tokens": 100, **(usage or {})}},
    }


PLACES = {
    "system": lambda x: {"system": x, **message()},
    "system blocks": lambda x: {"system": [text("a"), text(x)], **message()},
    "tool": lambda x: {"tools": [{"name": "f", "input_schema": {"title": x}}], **message()},
    "tool_use": lambda x: message({"type": "tool_use", "name": "f", "input": {"id": x}}),
    "tool_result": lambda x: message({"type": "tool_result", "content": x}),
    "result blocks": lambda x: message({"type": "tool_result", "content": [text(x)]}),
    "thinking": lambda x: message({"type": "thinking", "thinking": x, "signature": x}),
    "document": lambda x: message({"type": "document", "source": {"type": "text", "data": x}}),
    "a future block": lambda x: message({"type": "new", "findings": [{"body": x}]}),
    "instructions": lambda x: {"instructions": x, "input": "a"},
    "input": lambda x: {"input": x},
    "input_text": lambda x: items(said("developer", {"type": "input_text", "text": x})),
    "function_call": lambda x: items({"type": "function_call", "name": "f", "arguments": x}),
    "with nulls": lambda x: items({"type": "function_call", "role": None, "arguments": x}),
    "sources": lambda x: items({"action": {"sources": [{"type": "url", "url": x}]}}),
    "function output": lambda x: items({"type": "function_call_output", "output": x}),
    "custom call": lambda x: items({"type": "custom_tool_call", "name": "f", "input": x}),
    "custom output": lambda x: items({"type": "custom_tool_call_output", "output": [text(x)]}),
    "summary": lambda x: items({"type": "reasoning", "summary": [text(x)], "encrypted_content": x}),
    "reasoning": lambda x: items({"type": "reasoning", "summary": [text(x)], "content": [text(x)]}),
    "custom": lambda x: {"tools": [{"type": "custom", "format": {"definition": x}}], "input": "a"},
    "namespace": lambda x: {"tools": [{"type": "namespace", "tools": [{"name": x}]}], "input": "a"},
    "tool_calls": lambda x: {
        "messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": x}}]}]
    },
    "a chat's reasoning": lambda x: {
        "messages": [{"role": "assistant", "reasoning": x, "reasoning_content": x}]
    },
}


@pytest.mark.parametrize("place", PLACES)
def test_all_that_is_prompt_counts_once_and_keeps_prompts_apart(read, place):
    trace = read(*map(PLACES[place], (TEXT, TEXT * 2, TEXT.upper())))
    short, long, _ = inputs(trace)
    assert long - short == 1000 and short < 1030
    assert new_tokens(trace)[2] >= 990


def test_what_is_not_prompt_breaks_no_prefix(read):
    tool = {"name": "f", "description": TEXT}
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1, "b": 2}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": TEXT}
    first = {
        "tools": [tool | MARKER],
        "system": [text("x-anthropic-billing-header: cch=1a;"), text(TEXT, **MARKER)],
        "messages": [
            said("user", text(TEXT, **MARKER), IMAGE | MARKER),
            said("assistant", text("ok"), {"type": "redacted_thinking", "data": TEXT}, call),
            said("user", result | MARKER),
        ],
    }
    second = {
        "metadata": {"user_id": "u"},
        "tools": [dict(reversed(tool.items()))],
        "system": f"x-anthropic-billing-header: cch=2b2b;\n{TEXT}",
        "messages": [
            {"role": "user", "content": TEXT},
            said("user", IMAGE),
            said("assistant", text("ok", citations=None), call | {"input": {"b": 2, "a": 1}}),
            said("user", result | {"content": [text(TEXT)], "is_error": False}),
        ],
    }
    one, other = read(first, second).entries
    assert (one.input_length, one.hash_ids) == (other.input_length, other.hash_ids)


def test_the_three_apis_share_one_file_and_one_prefix(read, tmp_path):
    question = {"role": "user", "content": "word"}
    trace = read(
        {"input": "word", "instructions": TEXT},
        {"url": "https://host/v1/messages?beta=true", "body": {"system": TEXT, **message("word")}},
        {"request": {"messages": [{"role": "system", "content": TEXT}, question]}},
        {"url": "/v1/messages/count_tokens", "body": message(TEXT)},
        {"url": "/v1/responses/resp_1/cancel"},
        {"input": [TEXT], "encoding_format": "float"},
    )
    assert inputs(trace) == [1009] * 3 and new_tokens(trace) == [1009, 1, 1]
    assert "Requests to other routes, which are left out: 3." in trace.notes
    printed = run("bench", "trace", tmp_path / "log.jsonl").stdout
    assert "in OpenAI and Anthropic's format" in " ".join(printed.split())


@pytest.mark.parametrize(
    "body",
    [
        message(IMAGE),
        message({"type": "tool_result", "content": [IMAGE]}),
        message(IMAGE | {"type": "document"}),
        message({"type": "document", "source": {"type": "url", "url": "https://host/a.pdf"}}),
        message({"type": "image_url", "image_url": {"url": DATA_URL}}),
        message({"type": "input_audio", "input_audio": {"data": BASE64}}),
        message({"type": "file", "file": {"file_data": DATA_URL}}),
        items(said("user", {"type": "input_image", "image_url": DATA_URL})),
        items(said("user", {"type": "input_file", "file_data": DATA_URL})),
        items({"type": "computer_call_output", "output": {"image_url": DATA_URL}}),
        items({"type": "image_generation_call", "result": BASE64}),
        message(IMAGE | {"source": {"type": "base64", "data": BASE64 * 130}}),
    ],
    ids=range(12),
)
def test_media_are_not_counted_as_text(read, body):
    trace = read(body)
    assert inputs(trace) == [1004] and any("media are estimated" in note for note in trace.notes)


SPLIT = {"input_tokens": 5, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 95}
WHOLE = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900}, "output_tokens": 44}
EVENTS = [
    {"type": "message_start", "message": {"usage": SPLIT | {"output_tokens": 1}}},
    {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 44}},
]


@pytest.mark.parametrize(
    "response",
    [
        {"usage": SPLIT | {"output_tokens": 44}},
        {"usage": {"input_tokens": 1000, "cache_read_input_tokens": None, "output_tokens": 44}},
        {"usage": SPLIT | {"prompt_tokens": 1000, "completion_tokens": 44}},
        {"body": json.dumps({"usage": WHOLE})},
        EVENTS,
        {"body": "".join(f"event: e\r\ndata: {json.dumps(each)}\r\n\r\n" for each in EVENTS)},
        f"data: {json.dumps({'response': {'usage': WHOLE}})}\n\ndata: [DONE]\n\n",
    ],
    ids=range(7),
)
def test_each_form_of_usage_gives_the_whole_prompt(read, response):
    trace = read({"request": message("Hi"), "response": response})
    assert (inputs(trace), outputs(trace)) == ([1000], [44])


def test_an_answer_without_a_usage_is_counted_wherever_the_log_shows_it(read):
    asked = [said("user", "Hi")]
    later = [*asked, said("assistant", "word" * 30), said("user", TEXT)]
    trace = read(
        {"messages": asked, "max_tokens": 32_000},
        {"messages": later, "max_tokens": 32_000},
        {"request": message("a"), "response": {"content": [text("word" * 40)]}},
        {"request": {"input": "b"}, "response": {"output": [said("assistant", "word" * 50)]}},
        {"request": message("c"), "response": {"choices": [{"message": said("x", "word" * 80)}]}},
        {"input": "d", "max_output_tokens": 7},
    )
    assert outputs(trace) == [30, 50, 40, 50, 80, 7]


@pytest.mark.parametrize("order", [list, reversed])
def test_a_response_continues_the_one_that_it_names(read, order):
    branch = turn(1, "else" * 500) | {"timestamp": EPOCH_S + 3, "response": {}}
    lines = turn(0), turn(1), turn(2), branch, turn(3, instructions=None) | {"timestamp": 2e9}
    trace = read(*order(lines), block_tokens=1)
    assert inputs(trace) == [2008, 3112, 4216, 2612, 4316]
    assert new_tokens(trace) == [2008, 1104, 1104, 500, 4316]
    assert not any("previous_response_id" in note for note in trace.notes)


def test_a_chain_whose_start_is_not_in_the_log_says_so(read):
    short = read(turn(5), turn(6))
    assert inputs(short) == [2008, 3112]
    assert any("not in the log, and are TOO SHORT" in n and n.endswith("2.") for n in short.notes)

    usages = [turn(n, usage={"input_tokens": length}) for n, length in ((5, 50_000), (6, 51_000))]
    known = read(turn(0), *usages, block_tokens=1)
    assert new_tokens(known) == [2008, 50_000 - 1004, 1000]
    assert any(note.endswith("earlier turns count as new: 1.") for note in known.notes)

    circle = read(turn(1, previous_response_id="resp_2"), turn(2))
    assert any("TOO SHORT" in note for note in circle.notes)


@pytest.mark.parametrize(
    "body",
    [
        items({"type": "item_reference", "id": "rs_1"}),
        {"conversation": "conv_1", "input": "a"},
        {"prompt": {"id": "pmpt_1"}},
    ],
)
def test_what_only_the_server_has_is_not_missed_silently(read, body):
    assert any("stored" in note and "TOO SHORT" in note for note in read(body).notes)


def session(turns, seed=0):
    """Yield an agent's requests, each with a usage. Its texts have 2 to 6 bytes a token."""
    rng = random.Random(seed)
    messages, length = [], 0
    for number in range(turns):
        tokens = rng.randrange(500, 2500) if number else 140_000
        words = rng.randbytes(tokens * rng.randint(1, 3)).hex()
        messages = [*messages, said("user", {"type": "tool_result", "content": words})]
        length += tokens
        yield {"messages": messages, "usage": {"input_tokens": length, "output_tokens": 1}}
        messages = [*messages, said("assistant", "ok")]


def test_a_turn_of_a_long_session_misses_only_what_it_adds(read):
    lines = list(session(12))
    exact = read(*lines, block_tokens=1)
    lengths = inputs(exact)
    assert new_tokens(exact)[1:] == [b - a for a, b in pairwise(lengths)]
    coarse = read(*lines)
    assert coarse.block_tokens == 1024
    assert sum(new_tokens(coarse)[1:]) == pytest.approx(lengths[-1] - lengths[0], rel=0.1)


def test_no_text_is_tokenized_twice(read, tiny_model, monkeypatch):
    tokenized = []
    encode = Tokenizer.encode_packed

    def spy(self, words, *more):
        tokenized.append(words)
        return encode(self, words, *more)

    monkeypatch.setattr(Tokenizer, "encode_packed", spy)
    said_so_far = [said("user", letter * 1000) for letter in "abc"]
    lines = [{"system": "s" * 2000, "messages": said_so_far[:count]} for count in (1, 2, 3)]
    trace = read(*lines, tokenizer=tiny_model)  # It has a token for each byte.
    assert inputs(trace) == [3008, 4008, 5008] and sum(map(len, tokenized)) == 5000
    assert shared_length(*(entry.hash_ids for entry in trace.entries[1:])) == 4008 // 16


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"input": 3}, r"\$.input"),
        ({"input": ["a"]}, r"\$.input\[0\]"),
        ({"system": 3, **message()}, r"\$.system"),
        ({"input": "a", "previous_response_id": 3}, "previous_response_id"),
        ({"input": "a", "usage": {"input_tokens": -1}}, "usage is not valid.*input_tokens"),
        ({"request": {"instructions": "a"}}, "neither `messages`, an `input`"),
    ],
)
def test_a_bad_request_is_named(read, line, cause):
    with pytest.raises(UsageError, match=f"line 2: .*{cause}"):
        read({"input": "a"}, line)


def test_a_truncated_prompt_has_the_length_that_is_kept_and_shares_nothing(read):
    trace = read(*({"prompt": TEXT, "truncate_prompt_tokens": kept} for kept in (-1, 5000, 160)))
    assert inputs(trace) == [1000, 1000, 160] and new_tokens(trace) == [1000, 8, 160]
