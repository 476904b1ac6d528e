"""Letting a vLLM server go on with an answer that another one has begun.

Our router sends the client's request again, and names the tokens that were `answered` so far in its
`kv_transfer_params`. The engine gets those as the end of the prompt, so it computes them as a
prefill. The API server gets them as the first outputs. Its detokenizer, its search for stop strings
and its parsers of tool calls and reasoning then reach the state that they had on the other server.

vLLM offers no hook for this, so two of its methods are wrapped here. A request that cannot be
continued exactly is generated from its start. Either way, the router checks what is repeated.

vLLM's names are imported where they are used, since this module is loaded before they are checked.
"""

import asyncio
import copy
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from kvfabric.engines.vllm.patches.patch import Needs, Patch
from kvfabric.engines.vllm.patches.versions import has_release

# The fields of SamplingParams that may have any value. The next token does not depend on where the
# prompt ends, or we make up for it. Every other field, known or not, must be left at its default.
SAFE_PARAMS = (
    "temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "logit_bias",
    "allowed_token_ids", "structured_outputs", "max_tokens", "min_tokens", "ignore_eos", "stop",
    "stop_token_ids", "include_stop_str_in_output", "output_text_buffer_length", "logprobs",
    "logprob_token_ids", "flat_logprobs", "detokenize", "skip_special_tokens",
    "spaces_between_special_tokens", "output_kind", "stream_interval", "skip_clone",
    "skip_reading_prefix_cache", "extra_args", "_eos_token_id", "_all_stop_token_ids",
    "_stop_token_ids_set", "_detokenize_logprobs", "_watermarking_skipped",
)  # fmt: skip
_GRAMMAR_BACKLOG = "grammar_backlog"
"""In our parameters, this counts the prompt's last tokens that the grammar has yet to accept."""


_LLM = "vllm.v1.engine.async_llm:AsyncLLM"
_OUTPUTS = "vllm.v1.engine.output_processor"
_PACKED_LOGPROBS = 0, 36
"""From this release on, a step's logprobs come beside its outputs, and not in them."""

_NEEDS = (
    Needs(
        _LLM,
        "output_processor engine_core vllm_config model_config",
        ["async _add_request(request, prompt, parent_req, index, queue)"],
        exact=True,
    ),
    Needs(_LLM, calls=["check_admission(n=, request_id)"]),
    Needs(
        "vllm.v1.engine.core_client:EngineCoreClient", calls=["async add_request_async(request)"]
    ),
    Needs(
        "vllm.v1.engine:EngineCoreRequest",
        "request_id prompt_token_ids prompt_embeds sampling_params resumable block_hashes",
    ),
    Needs("vllm.v1.engine", calls=["EngineCoreOutput(request_id, new_token_ids)"]),
    Needs(
        "vllm.v1.outputs", calls=["LogprobsLists(logprob_token_ids, logprobs, sampled_token_ranks)"]
    ),
    Needs("vllm.v1.outputs:LogprobsLists", "cu_num_generated_tokens"),
    Needs("vllm.sampling_params:RequestOutputKind", "DELTA"),
    Needs("vllm.sampling_params:SamplingParams", "max_tokens min_tokens num_logprobs output_kind"),
    Needs(
        f"{_OUTPUTS}:OutputProcessor",
        "request_states",
        [
            "add_request(request, prompt, parent_req, request_index, queue)",
            "process_outputs(engine_core_outputs)",
        ],
    ),
    Needs(
        f"{_OUTPUTS}:OutputProcessor",
        calls=[
            """process_outputs(engine_core_outputs, engine_core_timestamp=, iteration_stats=,
            weight_version=, packed_logprobs=)"""
        ],
        since=_PACKED_LOGPROBS,
    ),
    Needs(f"{_OUTPUTS}:OutputProcessorOutput", "request_outputs"),
    Needs(f"{_OUTPUTS}:RequestState", "queue is_prefilling"),
    Needs(f"{_OUTPUTS}:RequestOutputCollector", calls=["async get()", "get_nowait()"], exact=True),
    Needs(
        "vllm.v1.structured_output:StructuredOutputManager",
        calls=[
            """grammar_bitmask(requests, structured_output_request_ids,
            scheduled_spec_decode_tokens)""",
            "accept_tokens(request, new_token_ids)",
            "_get_reasoner(request)",
        ],
    ),
    Needs("vllm.v1.request:Request", "structured_output_request"),
    Needs("vllm.v1.structured_output.request:StructuredOutputRequest", "reasoning_ended"),
    Needs("vllm.reasoning:ReasoningParser", calls=["is_reasoning_end(input_ids)"]),
)


def _allow_continuing() -> None:
    """Wrap vLLM's methods. They stay as they were for a request that names no answered tokens."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.structured_output import StructuredOutputManager

    add_request = AsyncLLM._add_request
    grammar_bitmask = StructuredOutputManager.grammar_bitmask
    AsyncLLM._add_request = _continuing(add_request)
    StructuredOutputManager.grammar_bitmask = _catching_up(grammar_bitmask)


PATCH = Patch(
    "continuation",
    _NEEDS,
    loss="a stream whose decoder has failed is generated again from its start",
    is_guard=False,
    apply=_allow_continuing,
)


def can_continue(params: Any) -> bool:
    """Tell whether a request samples the same way once its first tokens are part of its prompt."""
    if params.extra_args and params.extra_args.keys() != {"kv_transfer_params"}:
        return False  # They are for a logits processor, which may count the answer's tokens.
    for field in msgspec.structs.fields(params):
        value = getattr(params, field.name)
        is_in_use = value != field.default and value is not False and value != []
        if is_in_use and field.name not in SAFE_PARAMS:
            return False
    return True


def is_continued(ours: dict[str, Any]) -> bool:
    """Tell from our parameters of a new request whether its prompt ends with an answer."""
    return _GRAMMAR_BACKLOG in ours


def _continuing(original: Callable[..., Any]) -> Callable[..., Any]:
    from vllm.sampling_params import RequestOutputKind

    @functools.wraps(original)
    async def add_request(
        llm: Any, request: Any, prompt: Any, parent_req: Any, index: int, queue: Any
    ) -> None:
        answered = _answered_tokens(request, llm)
        if not answered:
            await original(llm, request, prompt, parent_req, index, queue)
            return
        llm.check_admission(request_id=request.request_id)
        llm.output_processor.add_request(request, prompt, parent_req, index, queue)
        if request.sampling_params.output_kind is RequestOutputKind.DELTA:  # A prefill's is not.
            outputs = _replay(llm.output_processor, request, answered)
            _serve_first(queue, outputs)
            if outputs and outputs[-1].finished:
                return
        await llm.engine_core.add_request_async(_rest_of(request, answered))

    return add_request


def _answered_tokens(request: Any, llm: Any) -> list[int]:
    """Return the tokens that the request goes on from. There are none if it must start over."""
    try:
        params = request.sampling_params
        named = params.extra_args["kv_transfer_params"]["kvfabric"]["answered"]
        answered = msgspec.convert(named, list[int])
    except (AttributeError, KeyError, TypeError, msgspec.ValidationError):
        return []
    is_of_tokens = request.prompt_embeds is None and not request.resumable
    if not answered or not is_of_tokens or llm.vllm_config.kv_transfer_config is None:
        return []
    if not llm.vllm_config.scheduler_config.enable_chunked_prefill:
        return []  # The prefill may attend both ways, and so must not see the answer.
    model_config = llm.model_config
    are_tokens = min(answered) >= 0 and max(answered) < model_config.get_vocab_size()
    has_room = len(request.prompt_token_ids) + len(answered) < model_config.max_model_len
    return answered if are_tokens and has_room and can_continue(params) else []


def _rest_of(request: Any, answered: list[int]) -> Any:
    """Return the engine's request for the tokens that come after the answered ones."""
    params = copy.copy(request.sampling_params)
    params.max_tokens = max(params.max_tokens - len(answered), 1)  # A prefill asks for 1.
    params.min_tokens = max(params.min_tokens - len(answered), 0)
    transfer = params.extra_args["kv_transfer_params"]
    ours = transfer["kvfabric"] | {_GRAMMAR_BACKLOG: len(answered)}
    del ours["answered"]
    params.extra_args = {"kv_transfer_params": transfer | {"kvfabric": ours}}
    tokens = [*request.prompt_token_ids, *answered]
    return msgspec.structs.replace(
        request, prompt_token_ids=tokens, sampling_params=params, block_hashes=None
    )


def _replay(processor: Any, request: Any, answered: list[int]) -> list[Any]:
    """Pass the tokens through vLLM's output processor one by one, and return its outputs."""
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.outputs import LogprobsLists

    steps = [EngineCoreOutput(request.request_id, [token]) for token in answered]
    beside = {}
    if request.sampling_params.num_logprobs is not None:
        # The client has the real ones, and the router drops these.
        count = len(answered)
        logprobs = LogprobsLists(
            np.array(answered)[:, None],
            np.zeros((count, 1)),
            np.ones(count, int),
            cu_num_generated_tokens=list(range(count)),
        )
        if has_release(_PACKED_LOGPROBS):
            beside["packed_logprobs"] = logprobs
        else:
            for at, step in enumerate(steps):
                step.new_logprobs = logprobs.slice_request(at, 1)

    state = processor.request_states[request.request_id]
    queue, state.queue = state.queue, None  # It would merge the outputs into one.
    outputs = processor.process_outputs(steps, **beside).request_outputs
    state.queue = queue
    state.is_prefilling = True  # vLLM counts the prompt's tokens with the engine's first output.
    return list(outputs)


def _serve_first(queue: Any, outputs: list[Any]) -> None:
    """Make the request's queue give these outputs, each on its own, before the engine's."""
    backlog = deque(outputs)

    async def get() -> Any:
        await asyncio.sleep(0)  # A long answer must not hold up the server's other streams.
        if len(backlog) == 1:
            del queue.get, queue.get_nowait  # From here on, the class's own methods serve it.
        return backlog.popleft()

    if backlog:
        queue.get = get
        queue.get_nowait = lambda: None


def _catching_up(original: Callable[..., Any]) -> Callable[..., Any]:
    from kvfabric.engines.vllm.params import our_params

    @functools.wraps(original)
    def grammar_bitmask(
        manager: Any,
        requests: dict[str, Any],
        structured_output_request_ids: list[str],
        *more: Any,
        **named: Any,
    ) -> Any:
        """Before a request's first mask, its grammar accepts the tokens that were answered."""
        for request_id in structured_output_request_ids:
            request = requests[request_id]
            count = our_params(request).pop(_GRAMMAR_BACKLOG, None)
            if isinstance(count, int):
                _accept_backlog(manager, request, count)
        return original(manager, requests, structured_output_request_ids, *more, **named)

    return grammar_bitmask


def _accept_backlog(manager: Any, request: Any, count: int) -> None:
    tokens = list(request.prompt_token_ids)
    structured, reasoner = request.structured_output_request, manager._get_reasoner(request)
    # vLLM would look for the end of the reasoning in the prompt, which now has the answer too.
    if reasoner is not None and structured.reasoning_ended is None:
        structured.reasoning_ended = reasoner.is_reasoning_end(tokens[:-count])
    manager.accept_tokens(request, tokens[-count:])
