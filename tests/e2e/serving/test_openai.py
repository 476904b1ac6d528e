"""The API, through the official client."""

import codecs

import openai
import pytest

HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = {"extra_body": {"ignore_eos": True}, "max_tokens": 40}


def complete(cluster, **more):
    settings = {"prompt": "Once", "temperature": 0, **PLAIN}
    return cluster.openai.completions.create(model=cluster.model, **settings | more)


def chat(cluster, **more):
    settings = {"messages": HELLO, "temperature": 0, **PLAIN}
    return cluster.openai.chat.completions.create(model=cluster.model, **settings | more)


def test_the_model_is_listed(cluster):
    assert [model.id for model in cluster.openai.models.list()] == [cluster.model]
    assert cluster.http.get("/health").status_code == 200


def test_a_streamed_completion_is_the_whole_one_in_pieces(cluster):
    whole, chunks = complete(cluster), list(complete(cluster, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 39 + ["length"]
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (4, 44)
    assert chunks[-1].usage == whole.usage
    assert chunks[-1].kvfabric["transferred_tokens"] == 3


def test_a_streamed_chat_ends_with_usage(cluster):
    whole = chat(cluster)
    *chunks, last = chat(cluster, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == whole.choices[0].message.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert (last.choices, last.usage.completion_tokens) == ([], 40)
    assert last.kvfabric["decode"] == cluster.last_decision()["decode"]


def test_chat_uses_the_template_and_takes_its_own_replies_back(cluster):
    reply = chat(cluster).choices[0].message
    assert reply.content == complete(cluster, prompt="user: Hello\nassistant:").choices[0].text
    parts = {"role": "user", "content": [{"type": "text", "text": "More"}]}
    answer = chat(cluster, messages=[*HELLO, reply.model_dump(), parts], max_completion_tokens=3)
    assert answer.usage.completion_tokens == 3


def test_a_stop_string_ends_the_text_before_it(cluster):
    text = complete(cluster).choices[0].text
    stop = text[10:13]
    choice = complete(cluster, stop=["never seen", stop]).choices[0]
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    streamed = complete(cluster, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == choice.text
    cluster.wait_until_idle()


def test_a_seed_repeats_a_sample(cluster):
    def text(**settings):
        return complete(cluster, temperature=1.5, **settings).choices[0].text

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert text() != text()
    assert text(top_p=1e-6) == complete(cluster).choices[0].text


def test_values_that_change_nothing_are_accepted(cluster):
    answer = complete(cluster, n=1, presence_penalty=0, logprobs=None, stop=None, user="u")
    assert answer.choices[0].text == complete(cluster).choices[0].text


@pytest.mark.parametrize(
    ("settings", "param", "cause"),
    [
        ({"n": 2}, "n", "not supported"),
        ({"logprobs": 0}, "logprobs", "not supported"),
        ({"frequency_penalty": 0.5}, "frequency_penalty", "not supported"),
        ({"extra_body": {"top_k": 5}}, "top_k", "not supported"),
        ({"temperature": -1}, "temperature", ">= 0"),
        ({"max_tokens": 0}, "max_tokens", ">= 1"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": ["a", "b"]}, "prompt", "batch"),
        ({"prompt": [1, 257]}, "prompt", "from 0 to 256"),
        ({"prompt": [-1]}, "prompt", "from 0 to 256"),
        ({"prompt": "x" * 1000}, "prompt", "maximum context length is 1024"),
        ({"prompt": "x" * 5_000_000}, "prompt", "maximum context length is 1024"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_the_cluster_goes_on(cluster, settings, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        complete(cluster, **settings)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert cluster.complete("fine", 1)[1]["bytes"]


def test_tools_and_images_are_refused(cluster):
    with pytest.raises(openai.BadRequestError, match="tools"):
        chat(cluster, tools=[{"type": "function", "function": {"name": "f"}}])
    with pytest.raises(openai.BadRequestError, match="image_url"):
        chat(cluster, messages=[{"role": "user", "content": [{"type": "image_url"}]}])


def test_an_unknown_model_is_not_found(cluster):
    with pytest.raises(openai.NotFoundError, match="'gpt-9' does not exist"):
        cluster.openai.completions.create(model="gpt-9", prompt="x", stream=True)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        pytest.param(b'{"prompt": ', 400, "not valid JSON", id="cut"),
        pytest.param(b'{"prompt": "\xff"}', 400, "not valid JSON", id="not-utf8"),
        pytest.param(b"[" * 100_000, 400, "not valid JSON", id="deep"),
        pytest.param(b'{"a":' * 101 + b"1" + b"}" * 101, 400, "100 levels", id="nested"),
        pytest.param(b"[]", 400, "JSON object", id="array"),
        pytest.param(b"{}", 400, "prompt", id="no-prompt"),
        pytest.param(b" " * (17 << 20), 413, "16 MiB", id="huge"),
    ],
)
def test_a_malformed_body_gets_an_openai_error(cluster, body, status, cause):
    response = cluster.http.post("/v1/completions", content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_a_body_saved_on_windows_works(cluster):
    body = codecs.BOM_UTF8 + b'{\r\n"prompt": "hi"\r\n}\r\n'
    assert cluster.http.post("/v1/completions", content=body).status_code == 200
