"""Requests on each route that reports a usage, and the check of that usage against vLLM's own."""

import secrets

import httpx

from tests.engines.vllm.streams import events_of

TEXT = "Tell me about lighthouses. " * 11  # Two whole blocks and a part.
MESSAGES = [{"role": "user", "content": TEXT}]
LENGTH = {"max_tokens": 4, "temperature": 0}
COMPLETION = {"prompt": TEXT, "ignore_eos": True, **LENGTH}
CHAT = {"messages": MESSAGES, "ignore_eos": True, **LENGTH}
RESPONSE = {"input": TEXT, "max_output_tokens": 4, "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CONTINUOUS = STREAM | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
CHOICES = {"n": 3, "temperature": 1}
REQUESTS = {
    "completion": ("/v1/completions", COMPLETION),
    "completion stream": ("/v1/completions", COMPLETION | STREAM),
    "completion continuous": ("/v1/completions", COMPLETION | CONTINUOUS),
    "chat": ("/v1/chat/completions", CHAT),
    "chat continuous": ("/v1/chat/completions", CHAT | CONTINUOUS),
    "responses": ("/v1/responses", RESPONSE),
    "responses stream": ("/v1/responses", RESPONSE | {"stream": True}),
    "messages": ("/v1/messages", {"messages": MESSAGES, **LENGTH}),
    "messages stream": ("/v1/messages", {"messages": MESSAGES, **LENGTH, "stream": True}),
    "choices": ("/v1/completions", COMPLETION | CHOICES),
    "choices stream": ("/v1/chat/completions", CHAT | CHOICES | CONTINUOUS),
}


def ask(url, path, body):
    """Return every usage of an answer, in order, and its receipt."""
    response = httpx.post(url + path, json=body, timeout=120, trust_env=False)
    assert response.status_code == 200, response.text
    chunks = events_of(response) if body.get("stream") else [response.json()]
    holders = [chunk.get("response") or chunk.get("message") or chunk for chunk in chunks]
    return [each["usage"] for each in holders if each.get("usage")], chunks[-1].get("kvfabric")


def cached_in(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def assert_usage_is_true(cluster, case, *, is_handed_over):
    """The prompt is new, and then repeated. The decoder, asked directly, acts as a plain vLLM.

    It must run with --enable-prompt-tokens-details.
    """
    path, body = REQUESTS[case]
    decoder = cluster.workers()["decode-0"]["url"]
    ours, plain = ({"model": cluster.model, "cache_salt": secrets.token_hex()} for _ in range(2))
    alone = ["recomputed, because no prefill worker can take the prompt"]
    for cached in (0, 256):
        usages, receipt = ask(cluster.url, path, body | ours)
        assert {cached_in(usage) for usage in usages} == {cached}
        assert sum(receipt["hits"].values()) == cached
        assert receipt["fallbacks"] == ([] if is_handed_over else alone)
        assert (receipt["bytes"] > 0) == is_handed_over
        assert usages[-1] == ask(decoder, path, body | plain)[0][-1]
        cluster.wait_until_idle()
