"""Continuing a vLLM stream on another decoder, without any socket."""

import json

import pytest

from kvfabric.router.clients.protocol import ApiRequest
from kvfabric.router.clients.vllm.relay import CompletionStream
from kvfabric.router.errors import EngineFailed

PROMPT = [1, 2, 3]
MESSAGES = [{"role": "user", "content": "Hi"}]


def begin(**fields):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    stream = CompletionStream(ApiRequest(path, {"stream": True, **fields}))
    stream.begin_attempt()
    return stream


def push(stream, chunk):
    return list(stream.push(b"data: " + json.dumps(chunk).encode(), lambda: None))


def completion(name, tokens, finish_reason=None, prompt=None):
    choice = {"text": str(tokens), "token_ids": tokens, "finish_reason": finish_reason}
    choice["prompt_token_ids"] = prompt
    return {"id": name, "object": "text_completion", "created": len(name), "choices": [choice]}


def chat(delta, tokens=None, prompt=None):
    head = {"id": "chat", "object": "chat.completion.chunk", "created": 1}
    return head | {"prompt_token_ids": prompt, "choices": [{"delta": delta, "token_ids": tokens}]}


def usage(name, prompt_tokens, completion_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"id": name, "choices": [], "usage": counts}


def test_the_next_request_continues_from_the_tokens_that_were_sent():
    stream = begin(prompt="text", max_tokens=10, seed=7, cache_salt="s", add_special_tokens=True)
    push(stream, completion("first", [4], prompt=PROMPT))
    push(stream, completion("first", [5, 6]))
    assert stream.can_resume
    assert stream.begin_attempt() == (
        "/v1/completions",
        {
            "prompt": [1, 2, 3, 4, 5, 6],
            "max_tokens": 7,
            "seed": 7,
            "cache_salt": "s",
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        },
    )


def test_before_any_token_the_request_is_sent_again_as_it_was():
    stream = begin(messages=MESSAGES)
    push(stream, chat({"role": "assistant"}, prompt=PROMPT))
    path, body = stream.begin_attempt()
    assert (path, body["messages"]) == ("/v1/chat/completions", MESSAGES)


def test_a_resumed_chat_still_looks_like_the_chat():
    stream = begin(messages=MESSAGES, stream_options={"include_usage": True})
    push(stream, chat({"role": "assistant"}, prompt=PROMPT))
    push(stream, chat({"content": "a"}, [4]))
    assert stream.begin_attempt()[1]["prompt"] == [1, 2, 3, 4]
    assert push(stream, completion("second", [5], prompt=[1, 2, 3, 4])) == [
        {
            "id": "chat",
            "object": "chat.completion.chunk",
            "created": 1,
            "choices": [{"delta": {"content": "[5]"}, "finish_reason": None}],
        }
    ]
    assert push(stream, completion("second", [6], "stop")) == []
    assert push(stream, usage("second", 4, 2)) == []
    stream.check_complete()
    last, totals = stream.final_chunks()
    assert last["choices"] == [{"delta": {"content": "[6]"}, "finish_reason": "stop"}]
    assert (totals["id"], totals["usage"]) == ("chat", {"prompt_tokens": 3, "completion_tokens": 3})


@pytest.mark.parametrize("names", ["abc", "aaa"], ids=["own ids", "the client's request id"])
def test_the_usage_covers_all_attempts(names):
    stream = begin(prompt="text")
    push(stream, completion(names[0], [4], prompt=PROMPT))
    stream.begin_attempt()
    push(stream, completion(names[1], [5], prompt=[1, 2, 3, 4]))
    assert stream.begin_attempt()[1]["prompt"] == [1, 2, 3, 4, 5]
    push(stream, completion(names[2], [6], "stop", prompt=[1, 2, 3, 4, 5]))
    push(stream, usage(names[2], 5, 1))
    (last,) = stream.final_chunks()
    assert (last["id"], last["usage"]) == ("a", {"prompt_tokens": 3, "completion_tokens": 3})


def test_a_last_chunk_that_the_client_never_got_is_made_again():
    stream = begin(prompt="text", max_tokens=2)
    push(stream, completion("first", [4], prompt=PROMPT))
    assert push(stream, completion("first", [5], "length")) == []
    with pytest.raises(EngineFailed, match="ended early"):
        stream.check_complete()
    _, body = stream.begin_attempt()
    assert (body["prompt"], body["max_tokens"]) == ([1, 2, 3, 4], 1)


def test_the_usage_of_a_failed_attempt_does_not_complete_the_next():
    stream = begin(prompt="text")
    push(stream, usage("first", 3, 1))
    stream.begin_attempt()
    push(stream, completion("second", [4], "stop", prompt=PROMPT))
    with pytest.raises(EngineFailed, match="ended early"):
        stream.check_complete()


@pytest.mark.parametrize(
    ("fields", "tokens_left"),
    [
        ({"prompt": "text"}, 15),
        ({"prompt": "text", "max_tokens": None}, None),
        ({"messages": MESSAGES}, None),
        ({"messages": MESSAGES, "max_tokens": 9, "max_completion_tokens": 5}, 4),
    ],
)
def test_the_limit_on_the_answer_stays_what_it_was(fields, tokens_left):
    stream = begin(**fields)
    is_chat = "messages" in fields
    push(stream, chat({}, [4], PROMPT) if is_chat else completion("first", [4], prompt=PROMPT))
    assert stream.begin_attempt()[1]["max_tokens"] == tokens_left


@pytest.mark.parametrize("asked", [False, True])
def test_token_ids_reach_only_a_client_that_asked_for_them(asked):
    stream = begin(prompt="text", return_token_ids=asked)
    (chunk,) = push(stream, completion("first", [4], prompt=PROMPT))
    choice = chunk["choices"][0]
    assert ("token_ids" in choice, "prompt_token_ids" in choice) == (asked, asked)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "text", "n": 2},
        {"prompt": ["a", "b"]},
        {"prompt": "text", "stop": ["x"]},
        {"prompt": "text", "logprobs": 0},
        {"prompt": "text", "presence_penalty": 0.5},
        {"messages": MESSAGES, "tools": [{"type": "function"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
        {"prompt": "text", "prompt_logprobs": 0},
        {"prompt": "text", "vllm_xargs": {"anything": 1}},
        {"prompt": "text", "a_field_of_next_year": False},
    ],
)
def test_a_request_with_state_beyond_its_tokens_cannot_resume(fields):
    assert not begin(**fields).can_resume


def test_the_tokens_that_a_client_allows_stay_the_only_ones():
    stream = begin(prompt="text", allowed_token_ids=[4, 5])
    push(stream, completion("first", [4], prompt=PROMPT))
    assert stream.can_resume
    assert stream.begin_attempt()[1]["allowed_token_ids"] == [4, 5]


def test_reasoning_ends_the_chance_to_resume():
    stream = begin(messages=MESSAGES)
    push(stream, chat({"reasoning": "Hm"}, [4], PROMPT))
    (chunk,) = push(stream, chat({"content": "a"}, [5]))
    assert (stream.can_resume, "token_ids" in chunk["choices"][0]) == (False, False)


@pytest.mark.parametrize(
    ("event", "cause"),
    [(b'data: {"error": "out of memory"}', "out of memory"), (b'data: {"id"', "not JSON")],
)
def test_an_error_in_the_stream_fails_the_attempt(event, cause):
    with pytest.raises(EngineFailed, match=cause):
        begin(prompt="text").push(event, lambda: None)
