"""Which requests go on from their answered tokens, judged by vLLM's own request models."""

import inspect

import msgspec
import pytest
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor

from kvfabric.engines.vllm.patches.continuation import SAFE_PARAMS, _replay, can_continue

# Each of these counts the answer's tokens apart from the prompt's, or reports on the prompt's.
UNSAFE_PARAMS = {
    "n", "presence_penalty", "frequency_penalty", "watermarking", "bad_words",
    "_bad_words_token_ids", "thinking_token_budget", "repetition_detection", "prompt_logprobs",
    "prompt_logprob_token_ids", "prompt_logprob_start", "routed_experts_prompt_start",
    "trace_decode_token_ids",
}  # fmt: skip


def test_every_sampling_parameter_of_vllm_has_been_judged():
    names = {field.name for field in msgspec.structs.fields(SamplingParams)}
    assert names - set(SAFE_PARAMS) == UNSAFE_PARAMS


@pytest.mark.parametrize(
    ("fields", "is_safe"),
    [
        ({}, True),
        ({"stop": ["x"], "include_stop_str_in_output": True, "min_tokens": 3}, True),
        ({"logprobs": 1, "allowed_token_ids": [1], "logit_bias": {"1": 2}}, True),
        ({"response_format": {"type": "json_object"}, "seed": 1, "top_k": 5}, True),
        ({"presence_penalty": 0, "bad_words": [], "watermarking": False}, True),
        ({"presence_penalty": 0.5}, False),
        ({"frequency_penalty": -1}, False),
        ({"bad_words": ["x"]}, False),
        ({"prompt_logprobs": 0}, False),
        ({"thinking_token_budget": 0}, False),
        ({"vllm_xargs": {"for_a_processor": 1}}, False),
        ({"n": 2}, False),
    ],
)
def test_a_request_goes_on_only_if_all_its_parameters_are_safe(fields, is_safe):
    fields = fields | {"kv_transfer_params": {"kvfabric": {"answered": [1]}}}
    messages = [{"role": "user", "content": "Hi"}]
    for request in (
        CompletionRequest(prompt="Hi", **fields),
        ChatCompletionRequest(messages=messages, **fields),
    ):
        assert can_continue(request.to_sampling_params(16, {})) == is_safe


def test_a_penalty_that_the_model_has_by_default_counts_too():
    params = CompletionRequest(prompt="Hi").to_sampling_params(16, {"presence_penalty": 1.5})
    assert not can_continue(params)


def test_each_replayed_token_has_a_logprob_of_its_own():
    """Releases differ in how an output carries them."""
    stats = {"log_stats", "collect_stats"} & inspect.signature(OutputProcessor).parameters.keys()
    processor = OutputProcessor(None, **dict.fromkeys(stats, False))
    params = SamplingParams(logprobs=0, output_kind=RequestOutputKind.DELTA)
    request = EngineCoreRequest("r", [1, 2], None, params, None, 0, None, None, None)
    request.external_req_id = "r"
    processor.add_request(request, None)
    outputs = [each.outputs[0] for each in _replay(processor, request, [7, 8, 9])]
    assert [(list(each.token_ids), *map(list, each.logprobs)) for each in outputs] == [
        ([token], [token]) for token in (7, 8, 9)
    ]
