"""The requests for which a vLLM decoder takes no KV from another worker."""

from kvfabric.router.api.schema import CHAT_PATH, COMPLETION_PATH, RESPONSES_PATH
from kvfabric.router.engines.protocol import ApiRequest
from kvfabric.router.engines.vllm.resumption import is_batch


def why_prefill_is_unused(request: ApiRequest, media: set[str]) -> str | None:
    """Return why the decoder must compute the prompt itself, or None if it need not."""
    fields = request.fields
    is_completion = request.path == COMPLETION_PATH
    if is_beam_search(request):
        return "a beam search is not handed over"
    if _has_prompt_logprobs(request):
        return "the prompt's logprobs need all of its logits"
    if is_completion and is_batch(fields):
        return "a batch of prompts is not handed over"
    if "prompt_embeds" in media or (is_completion and fields.get("prompt_embeds")):
        return "a prompt of embeddings is not handed over"
    if request.path == RESPONSES_PATH and fields.get("previous_response_id"):
        return "only the decoder has the previous response"
    if request.path == RESPONSES_PATH and fields.get("background") is True:
        return "a background response is not handed over"
    return None


def is_beam_search(request: ApiRequest) -> bool:
    """vLLM's server runs one as many small requests, which lack the `kv_transfer_params`."""
    is_offered = request.path in (COMPLETION_PATH, CHAT_PATH)
    return is_offered and request.fields.get("use_beam_search") is True


def _has_prompt_logprobs(request: ApiRequest) -> bool:
    fields = request.fields
    if request.path not in (COMPLETION_PATH, CHAT_PATH):
        return False
    if fields.get("prompt_logprobs") is not None:
        return True
    if fields.get("echo") is not True:
        return False
    # An echoed prompt gets as many logprobs as the answer. For a chat that is 0 unless it is set.
    if request.path == CHAT_PATH:
        return fields.get("top_logprobs", 0) is not None
    return fields.get("logprobs") is not None
