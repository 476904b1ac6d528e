"""Continuing a vLLM stream on another decoder, without any socket."""

import json

import msgspec
import pytest

from kvfabric.router.engines.protocol import ApiRequest
from kvfabric.router.engines.vllm.relay import CompletionStream
from kvfabric.router.errors import AnswerDiverged, EngineFailed

PROMPT = [1, 2, 3]
MESSAGES = [{"role": "user", "content": "Hi"}]
USAGE = {"id": "first", "choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}


def begin(**fields):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    stream = CompletionStream(ApiRequest(path, {"stream": True, **fields}))
    stream.begin_attempt()
    return stream


def push(stream, chunk):
    return list(stream.push(b"data: " + json.dumps(chunk).encode(), lambda: None))


def completion(text, tokens, finish_reason=None, name="first", **more):
    choice = {"text": text, "token_ids": tokens, "finish_reason": finish_reason, **more}
    return {"id": name, "created": len(name), "choices": [choice]}


def chat(tokens=None, finish_reason=None, **delta):
    choice = {"delta": delta, "token_ids": tokens, "finish_reason": finish_reason}
    return {"id": "chat", "choices": [choice]}


def call(index, arguments, call_id=None):
    opening = {"id": call_id, "type": "function"} if call_id else {}
    function = {"name": "weather"} if call_id else {}
    return {"index": index, **opening, "function": function | {"arguments": arguments}}


def choices(chunks):
    return [chunk["choices"][0] for chunk in chunks]


def test_the_next_request_is_the_clients_own_with_every_field():
    fields = {"prompt": "text", "logprobs": 0, "allowed_token_ids": [4], "of_next_year": False}
    stream = begin(**fields)
    push(stream, completion("a", [4]))
    push(stream, completion("bc", [5, 6]))
    ours = {"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
    assert stream.begin_attempt() == ("/v1/completions", fields | ours)
    assert stream.answered_tokens == [4, 5, 6]


def test_what_the_client_has_is_dropped_however_it_is_chunked():
    stream = begin(prompt="text", return_token_ids=True)
    push(stream, completion("a", [4], prompt_token_ids=PROMPT))
    push(stream, completion("", [5]))  # Its text may be the start of a stop string.
    stream.begin_attempt()
    assert push(stream, completion("", [4], name="second", prompt_token_ids=PROMPT)) == []
    assert push(stream, completion("abc", [5, 6], name="second")) == [completion("bc", [6])]

    stream.begin_attempt()
    assert stream.answered_tokens == [4, 5, 6]
    assert push(stream, completion("abc", [4, 5, 6], name="third")) == []
    assert push(stream, completion("d", [7], "stop", name="third")) == []
    push(stream, USAGE | {"id": "third"})
    stream.check_complete()
    assert stream.final_chunks() == [completion("d", [7], "stop") | {"usage": USAGE["usage"]}]


@pytest.mark.parametrize("columns", [["content"], ["tokens", "token_logprobs", "text_offset"]])
def test_each_token_gets_its_logprobs_once(columns):
    stream = begin(prompt="text")
    push(stream, completion("a", [4], logprobs={name: [1] for name in columns}))
    stream.begin_attempt()
    ready = push(stream, completion("ab", [4, 5], logprobs={name: [0, 2] for name in columns}))
    assert choices(ready)[0]["logprobs"] == {name: [2] for name in columns}


def test_a_tool_call_keeps_its_id_and_goes_on_within_its_arguments():
    stream = begin(messages=MESSAGES)
    for call_id in ("known", "made up again"):
        stream.begin_attempt()
        ready = push(stream, chat(role="assistant", content=""))
        ready += push(stream, chat([4], reasoning="Hm"))
        ready += push(stream, chat([5], tool_calls=[call(0, '{"a', call_id)]))
        assert len(ready) == (3 if call_id == "known" else 0)
    ready = push(stream, chat([6], tool_calls=[call(0, '":1}'), call(1, "{", "new")]))
    assert choices(ready)[0]["delta"] == {"tool_calls": [call(0, '":1}'), call(1, "{", "new")]}


@pytest.mark.parametrize(
    "other",
    [
        chat([9], reasoning="Hm"),
        chat([4], reasoning="Ha"),
        chat([4], reasoning="H", content="and on"),
        chat([4], "stop", reasoning="H"),
        chat([], "stop", reasoning="Hm"),
    ],
    ids=["token", "text", "another part", "less text", "fewer tokens"],
)
def test_an_answer_that_begins_differently_is_never_spliced_on(other):
    stream = begin(messages=MESSAGES)
    push(stream, chat([4], reasoning="Hm"))
    stream.begin_attempt()
    with pytest.raises(AnswerDiverged):
        push(stream, other)


def test_several_choices_are_each_repeated_and_each_finish_once():
    stream = begin(prompt="text", n=2)
    push(stream, completion("a", [4], "stop", index=0))
    assert len(push(stream, completion("x", [7], index=1))) == 2
    stream.begin_attempt()
    assert stream.answered_tokens == []
    assert push(stream, completion("xy", [7, 8], "stop", index=1)) == []
    assert push(stream, completion("a", [4], "stop", index=0)) == []
    push(stream, USAGE)
    assert choices(stream.final_chunks()) == [{"text": "y", "finish_reason": "stop", "index": 1}]


def test_embeddings_beside_a_text_are_two_prompts():
    stream = begin(prompt="text", prompt_embeds="AAAA")
    push(stream, completion("a", [4], index=0))
    assert stream.answered_tokens == []


def test_a_last_chunk_that_the_client_never_got_is_made_again():
    stream = begin(prompt="text", max_tokens=2)
    push(stream, completion("a", [4]))
    assert push(stream, completion("b", [5], "length")) == []
    with pytest.raises(EngineFailed, match="ended early"):
        stream.check_complete()
    stream.begin_attempt()
    assert stream.answered_tokens == [4]


def test_the_usage_of_a_failed_attempt_does_not_complete_the_next():
    stream = begin(prompt="text")
    push(stream, USAGE)
    stream.begin_attempt()
    push(stream, completion("a", [4], "stop"))
    with pytest.raises(EngineFailed, match="ended early"):
        stream.check_complete()


@pytest.mark.parametrize("asked", [False, True])
def test_token_ids_and_their_empty_chunks_reach_only_a_client_that_asked(asked):
    stream = begin(messages=MESSAGES, return_token_ids=asked)
    (chunk,) = push(stream, chat([4], content="a") | {"prompt_token_ids": PROMPT})
    assert ("token_ids" in chunk["choices"][0], "prompt_token_ids" in chunk) == (asked, asked)
    assert len(push(stream, chat([5]))) == asked
    stream.begin_attempt()
    assert stream.answered_tokens == [4, 5]


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_chunk_that_is_passed_on_unparsed_is_the_same_chunk(asked, is_chat):
    """vLLM writes no spaces, and only such events take the quick way. Some texts imitate fields."""
    texts = ["a", ',"token_ids":[1]', '"finish_reason":null', '":{}', "\\", "]\n\n", "é"] * 50
    chunks = [
        chat([token], content=text) if is_chat else completion(text, [token])
        for token, text in enumerate(texts)
    ]
    chunks += [chat([7]), chat([8], "stop", content='"finish_reason":null')] if is_chat else []
    fields = {"messages": MESSAGES} if is_chat else {"prompt": "text"}
    quick, parsing = (begin(**fields, return_token_ids=asked) for _ in range(2))
    unparsed = 0
    for chunk in chunks:
        sent = quick.push(b"data: " + msgspec.json.encode(chunk), lambda: None)
        unparsed += sum(isinstance(each, bytes) for each in sent)
        sent = [json.loads(each[6:]) if isinstance(each, bytes) else each for each in sent]
        assert sent == push(parsing, chunk)
    assert unparsed > len(texts) / 2
    assert quick.begin_attempt() == parsing.begin_attempt()
    assert quick.answered_tokens == parsing.answered_tokens


def test_an_echo_is_not_asked_for_the_ids_that_would_replace_its_text():
    assert "return_token_ids" not in begin(prompt="text", echo=True).begin_attempt()[1]


@pytest.mark.parametrize(
    ("event", "cause"),
    [(b'data: {"error": "out of memory"}', "out of memory"), (b'data: {"id"', "not JSON")],
)
def test_an_error_in_the_stream_fails_the_attempt(event, cause):
    with pytest.raises(EngineFailed, match=cause):
        begin(prompt="text").push(event, lambda: None)
