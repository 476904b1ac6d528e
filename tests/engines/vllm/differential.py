"""Varied requests on each of vLLM's routes, and what must be the same in two servers' answers."""

import json
import random
from typing import NamedTuple

import pytest

WORDS = [
    "the",
    "light",
    "keeper",
    "wrote",
    "naïve",
    "灯台",
    "notes",
    "of",
    "ships",
    '{"a": 1}',
    "\n",
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ARGUMENTS = {"city": "Oslo"}
FLAGS = {True: [True, True, "true", 1, "yes"], False: [False, "false", 0]}
HANDED_OVER = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
BLOCK_TOKENS = 128
SKIPPED_PREFILLS = ("beam search", "logprobs", "batch")

# These differ between any two servers, or say what was cached.
VOLATILE = {
    "id", "item_id", "created", "created_at", "completed_at", "system_fingerprint", "kvfabric",
    "permission", "prompt_tokens_details", "input_tokens_details", "sequence_number",
}  # fmt: skip


class Case(NamedTuple):
    path: str
    body: dict | None


class Requests:
    """Makes requests from a seed. Their prompts often share a prefix, and some are wrong."""

    def __init__(self, model, seed):
        self.model = model
        self.random = random.Random(seed)
        self.prefix = self.words(40)

    def generating(self, count):
        makers = [self.completion, self.chat, self.response, self.message]
        cases = [makers[index % 4]() for index in range(count)]
        others = [self.tokenize(), self.detokenize(), self.count_tokens(), Case("/v1/models", None)]
        # A plain vLLM would hang up on such a response.
        others += [self.refused_in_stream(make()) for make in makers if make != self.response]
        return [*map(self.perhaps_spoiled, cases), *others, *self.pooling(len(POOLING))]

    def pooling(self, count):
        cases = []
        for index in range(count):
            path, make = POOLING[index % len(POOLING)]
            body = {"model": self.model} | make(self)
            body |= self.some(truncate_prompt_tokens=[20, "30", -1], cache_salt=["a", "b"])
            cases.append(self.perhaps_spoiled(Case(path, body)))
        return cases

    # ---- pieces ----

    def words(self, most):
        return " ".join(self.random.choices(WORDS, k=self.random.randint(most // 2, most)))

    def text(self):
        return self.random.choice(["", self.prefix]) + self.words(self.random.choice([2, 10, 30]))

    def flag(self, truth):
        return self.random.choice(FLAGS[truth])

    def some(self, chance=0.15, **options):
        chosen = [name for name in options if self.random.random() < chance]
        return {name: self.random.choice(options[name]) for name in chosen}

    def parts(self, kind):
        if self.random.random() < 0.6:
            return self.text()
        return [{"type": kind, "text": self.words(8)} for _ in range(self.random.randint(1, 2))]

    def common(self, length_field):
        body = {"model": self.model, "temperature": 0}
        body[length_field] = self.random.choice([1, 3, 6, "5", 4.0])
        body["stream"] = self.flag(self.random.random() < 0.4)
        return body | self.some(cache_salt=["a", "b"], top_k=[5], a_field_of_tomorrow=[1])

    def openai_options(self, length_field):
        body = self.common(length_field) | {"return_token_ids": self.flag(True)}
        if self.random.random() < 0.3:
            body |= {"temperature": 0.9, "seed": self.random.randrange(99)}
            body |= self.some(0.5, n=[2, "3"])
        if body["stream"] in FLAGS[True]:
            body |= self.some(0.6, stream_options=[{"include_usage": self.flag(True)}])
        else:
            body |= self.some(0.1, use_beam_search=[self.flag(True)], prompt_logprobs=[0, 1])
        return body | self.some(
            stop=["e", ["a", "t"]],
            ignore_eos=[self.flag(True)],
            repetition_penalty=[1.3],
            presence_penalty=[0.5],
            logit_bias=[{"65": 3}, {"66": -1e300}],
            allowed_token_ids=[list(range(60, 90))],
            truncate_prompt_tokens=[20, "150", -1],
            truncation_side=["left", "right"],
            echo=[self.flag(True), self.flag(False)],
        )

    def perhaps_spoiled(self, case):
        if self.random.random() > 0.12:
            return case
        fault = self.random.choice(
            [
                {"model": "another"},
                {"temperature": -1},
                {"stream": "perhaps"},
                {"cache_salt": 5},
                {"cache_salt": ""},
                {"truncate_prompt_tokens": 9999},
                {"max_tokens": 99999, "max_output_tokens": 99999, "max_completion_tokens": 99999},
                {"prompt": "x" * 3000, "input": "x" * 3000, "messages": [user("x" * 3000)]},
                {"prompt": None, "input": None, "messages": None},
                {"prompt": [999], "input": [999], "messages": [999]},
            ]
        )
        return Case(case.path, case.body | fault)

    def refused_in_stream(self, case):
        """vLLM compiles a grammar only once it has begun to answer."""
        fault = {"stream": True, "structured_outputs": {"regex": "("}}
        wrong = {"type": "json_schema", "name": "wrong", "schema": {"type": "no such type"}}
        if case.path == "/v1/messages":
            fault["output_config"] = {"format": wrong}
        return Case(case.path, case.body | fault)

    # ---- the routes ----

    def completion(self):
        tokens = self.random.choices(range(256), k=self.random.choice([1, 128, 129, 300]))
        prompts = [self.text(), self.text(), tokens, [self.text()], [self.text(), self.text()]]
        body = self.openai_options("max_tokens") | {"prompt": self.random.choice(prompts)}
        return Case("/v1/completions", body | self.some(logprobs=[0, 2], messages=[[user("x")]]))

    def chat(self):
        call = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
        calls = [{"id": "c1", "type": "function", "function": call}]
        turns = self.conversation(
            [{"role": "system", "content": self.parts("text")}],
            [{"role": "developer", "content": self.words(6)}],
            [user(self.parts("text")), {"role": "assistant", "content": self.words(6)}],
            [
                {"role": "assistant", "content": None, "tool_calls": calls, "reasoning": "hm"},
                {"role": "tool", "tool_call_id": "c1", "content": self.parts("text")},
            ],
        )
        body = self.openai_options(self.random.choice(["max_tokens", "max_completion_tokens"]))
        body["messages"] = [*turns, user(self.parts("text"))]
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
        body |= {"tool_choice": "none"} | self.some(0.3, tools=[tools], logprobs=[True])
        body |= self.some(add_generation_prompt=[self.flag(False)], reasoning_effort=["low"])
        return Case("/v1/chat/completions", body | self.some(prompt=["ignored"], input=["too"]))

    def response(self):
        thought = [{"type": "reasoning_text", "text": "hm"}]
        call = {"type": "function_call", "call_id": "c1", "name": "weather"}
        turns = self.conversation(
            [{"role": "developer", "content": self.parts("input_text")}],
            [user(self.text()), {"role": "assistant", "content": self.parts("output_text")}],
            [
                {"type": "reasoning", "content": thought},
                call | {"arguments": json.dumps(ARGUMENTS)},
                {"type": "function_call_output", "call_id": "c1", "output": self.words(4)},
            ],
        )
        body = self.common("max_output_tokens") | {"tool_choice": "none"}
        body["input"] = self.random.choice([self.text(), [*turns, user(self.parts("input_text"))]])
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
        body |= self.some(0.3, instructions=[self.text()], tools=[tools], truncation=["auto"])
        return Case("/v1/responses", body | self.some(reasoning=[{"effort": "low"}]))

    def message(self):
        call = {"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS}
        result = {"type": "tool_result", "tool_use_id": "c1", "content": self.parts("text")}
        turns = self.conversation(
            [user(self.parts("text")), {"role": "assistant", "content": self.parts("text")}],
            [{"role": "system", "content": self.parts("text")}],
            [
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, call]},
                user([result]),
            ],
        )
        body = self.common("max_tokens") | {"messages": [*turns, user(self.parts("text"))]}
        billed = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header", "Hi")]
        body |= self.some(0.5, system=[self.parts("text"), billed])
        if self.random.random() < 0.3:
            body["tools"] = [{"name": "weather", "input_schema": {"properties": {}}}]
            body["tool_choice"] = {"type": "none"}
        body |= self.some(stop_sequences=[["e"]], output_config=[{"effort": "low"}])
        return Case("/v1/messages", body)

    def conversation(self, *groups):
        return [turn for group in groups if self.random.random() < 0.4 for turn in group]

    def tokenize(self):
        return Case("/tokenize", {"messages": [user(self.text())]})

    def detokenize(self):
        return Case("/detokenize", {"tokens": self.random.choices(range(256), k=9)})

    def count_tokens(self):
        return Case("/v1/messages/count_tokens", self.message().body)


def user(content):
    return {"role": "user", "content": content}


def _pair(requests):
    return {"queries": requests.text(), "documents": [requests.text(), requests.text()]}


def _ranking(requests):
    return {"query": requests.text(), "documents": [requests.text(), requests.words(3)]}


POOLING = [
    ("/v1/embeddings", lambda requests: {"input": [requests.text(), requests.text()]}),
    ("/v1/embeddings", lambda requests: {"messages": [user(requests.text())]}),
    ("/classify", lambda requests: {"input": requests.text()}),
    *((path, _pair) for path in ("/score", "/v1/score")),
    *((path, _ranking) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
]


class Outcome(NamedTuple):
    """What a client got. `content` is the answer, or what a stream adds up to."""

    status: int
    content: object
    receipt: dict | None = None


def ask(server, case):
    if case.body is None:
        response = server.http.get(case.path)
    else:
        headers = {"content-type": "application/json"}
        response = server.http.post(case.path, content=json.dumps(case.body), headers=headers)
    if response.status_code != 200:
        return Outcome(response.status_code, None)
    if "event-stream" not in response.headers["content-type"]:
        return Outcome(200, _stable(response.json()), response.json().get("kvfabric"))
    lines = response.content.split(b"\n")
    chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return Outcome(200, _stable(_sum_of(chunks, case)), chunks[-1].get("kvfabric"))


def _sum_of(chunks, case):
    """Add a stream up, since vLLM puts as many tokens in a chunk as it has at that moment."""
    total = {"errors": sum("error" in chunk for chunk in chunks)}
    for chunk in chunks:
        for choice in chunk.get("choices", ()):
            whole = total.setdefault(f"choice {choice['index']}", {"text": "", "tokens": []})
            whole["text"] += choice.get("text") or choice.get("delta", {}).get("content") or ""
            whole["tokens"] += choice.get("token_ids") or []
            whole["finish_reason"] = choice.get("finish_reason")
        if chunk.get("type") == "content_block_delta":
            total["text"] = total.get("text", "") + chunk["delta"].get("text", "")
        elif chunk.get("type") in ("message_start", "message_delta") or "response" in chunk:
            total[chunk["type"]] = chunk
        elif chunk.get("usage") and case.body.get("stream_options"):  # the router always adds it
            total["usage"] = chunk["usage"]
    return total


def _stable(value):
    if isinstance(value, list):
        return [_stable(item) for item in value]
    if not isinstance(value, dict):
        return value
    stable = {name: _stable(item) for name, item in value.items() if name not in VOLATILE}
    if "input_tokens" in stable:  # the Messages API counts cached tokens apart
        for name in ("cache_read_input_tokens", "cache_creation_input_tokens"):
            stable["input_tokens"] += stable.pop(name, None) or 0
    return stable


def _approximately(value):
    if isinstance(value, list):
        return [_approximately(item) for item in value]
    if isinstance(value, dict):
        return {name: _approximately(item) for name, item in value.items()}
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def check(cluster, case, expected):
    """Assert that the router answers as a plain vLLM did, and has placed and moved the prompt."""
    print(case)  # pytest shows it if the check fails
    outcome = ask(cluster, case)
    assert (outcome.status, outcome.content) == (expected.status, _approximately(expected.content))
    receipt = outcome.receipt
    if receipt is None:
        assert outcome.status != 200 or case.path not in HANDED_OVER or outcome.content["errors"]
        return
    decision = cluster.last_decision()
    print(receipt, decision)
    if receipt["fallbacks"]:
        (fallback,) = receipt["fallbacks"]
        assert any(cause in fallback for cause in SKIPPED_PREFILLS) and decision["prefill"] is None
        return
    if decision["prompt_tokens"] == 1:  # A decoder computes the last token in any case.
        assert decision["prefill"] is None
        return
    # The decoder had the rest of the prompt already, in whole blocks.
    assert receipt["recomputed_tokens"] <= 1
    assert (decision["prompt_tokens"] - receipt["transferred_tokens"]) % BLOCK_TOKENS == 0
