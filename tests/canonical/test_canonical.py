import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfabric import canonicalize


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (chat('See {"b": 1, "a": {"d": 2, "c": 3}}.'), chat('See {"a":{"c":3,"d":2},"b":1}.')),
        (
            chat("x", tools=[tool("f", a=1, b=2), tool("g")]),
            chat("x", tools=[tool("g"), tool("f", b=2, a=1)]),
        ),
        (chat("<doc>b</doc>\n<doc>a</doc> Why?"), chat("<doc>a</doc>\n<doc>b</doc> Why?")),
        (
            chat("x", documents=[{"text": "b"}, {"text": "a"}]),
            chat("x", documents=[{"text": "a"}, {"text": "b"}]),
        ),
        (chat("one  \r\n\r\n\r\ntwo \n"), chat("one\n\ntwo")),
    ],
)
def test_requests_that_mean_the_same_read_the_same(one, other):
    before = copy.deepcopy(one)
    assert repr(canonicalize(one)) == repr(canonicalize(other))
    assert repr(one) == repr(before)


@pytest.mark.parametrize(
    "request_body",
    [
        chat('def f():\n    return {"a": 1.10, "b": 1e400, "c": "é", "d": [2, 1]}'),
        chat('{"not": json'),
        chat('{"a": 1, "a": 2}'),
        {"prompt": "The end stays: "},
        {"prompt": [3, 2, 1]},
        {"messages": [{"role": "assistant", "content": '{"b": 1, "a": 2} '}, None]},
    ],
)
def test_meaning_is_left_alone(request_body):
    assert canonicalize(request_body) == request_body


@given(st.lists(st.sampled_from(['{"b":', '"a":', "1", ",", "}", " ", "\n", "<doc>", "</doc>"])))
def test_only_order_and_whitespace_change(pieces):
    text = "".join(pieces)
    result = canonicalize({"prompt": text})["prompt"]
    assert sorted("".join(result.split())) == sorted("".join(text.split()))
