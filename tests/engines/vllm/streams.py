"""Breaking a real vLLM's stream at a chosen chunk, and comparing what a client then has."""

import json
from collections import defaultdict

import pytest

from kvfabric.router.engines.protocol import ApiRequest
from kvfabric.router.engines.vllm.relay import CompletionStream


def path_of(fields):
    return "/v1/chat/completions" if "messages" in fields else "/v1/completions"


def events_of(response):
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def stream(http, fields):
    """Return the chunks of a stream, with its usage."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    return events_of(http.post(path_of(fields), json=options | fields))


def broken_stream(http, fields, cuts):
    """Relay a stream as the router does, but drop each attempt once it has given so many chunks."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    relay = CompletionStream(ApiRequest(path_of(fields), options | fields))
    chunks = []
    for cut in [*cuts, None]:
        path, body = relay.begin_attempt()
        body["kv_transfer_params"] = {"kvfabric": {"answered": relay.answered_tokens}}
        response = http.post(path, json=body)
        assert response.status_code == 200, response.text
        for event in response.content.split(b"\n\n"):
            if cut is not None and len(chunks) >= cut:
                break
            chunks += map(_parsed, relay.push(event, lambda: None))
    relay.check_complete()
    return chunks + relay.final_chunks()


def _parsed(chunk):
    """The relay passes an ordinary event on as it came."""
    return json.loads(chunk.removeprefix(b"data: ")) if isinstance(chunk, bytes) else chunk


def assembled(chunks):
    """Return all that a client makes of a stream. It does not depend on how that was chunked."""
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    whole = defaultdict(list)
    for chunk in chunks:
        for choice in chunk["choices"]:
            for name, value in _parts(choice):
                whole[choice["index"], name] += value
    usage = chunks[-1]["usage"]
    usage = {name: value for name, value in usage.items() if name != "prompt_tokens_details"}
    return {"usage": usage} | {name: value for name, value in whole.items() if value}


def assert_same_answer(chunks, expected_chunks):
    """KV that a prefill has computed differs from a decode step's in its last digits."""
    answer, expected = assembled(chunks), assembled(expected_chunks)
    assert answer.keys() == expected.keys(), (list(answer), list(expected))
    for name, value in expected.items():
        near = pytest.approx(value, abs=1e-2) if name[1] == "numbers" else value
        assert answer[name] == near, f"{name}:\n{answer[name]}\nis not\n{value}"


def _parts(choice):
    delta = choice.get("delta", {})
    for name in ("text", "token_ids", "prompt_token_ids"):
        yield name, choice.get(name) or []
    for name in ("finish_reason", "stop_reason"):
        yield name, [choice[name]] if choice.get(name) else []
    for name in ("role", "content", "reasoning"):
        yield name, delta.get(name) or ""
    for call in delta.get("tool_calls") or []:
        yield f"ids of call {call['index']}", [True] if call.get("id") else []
        for name, text in call.get("function", {}).items():
            yield f"{name} of call {call['index']}", text or ""
    logprobs = choice.get("logprobs") or {}
    yield "offsets", logprobs.get("text_offset", [])
    yield "tokens", logprobs.get("tokens", [])
    yield "numbers", [number or 0 for number in logprobs.get("token_logprobs", [])]
    yield "alternatives", [sorted(top or ()) for top in logprobs.get("top_logprobs", [])]
    for entry in logprobs.get("content", []):
        yield "tokens", [(entry["token"], entry["bytes"])]
        yield "numbers", [each["logprob"] for each in (entry, *entry["top_logprobs"])]
