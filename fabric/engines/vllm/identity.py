"""The keys of vLLM's requests. Its own block hashes leave out the model."""

import hashlib
import json
from typing import Any

import msgspec

from kvfabric.base.huggingface import identity
from kvfabric.control.messages import Prompt
from kvfabric.kv.keys import Key, Scope

_PLACE_AND_VERSION = ("_name_or_path", "transformers_version", "_commit_hash", "dtype")


def scope_of(config: Any) -> Scope:
    model = config.model_config
    name, revision = identity(model.model, model.revision)
    # Overrides, such as RoPE scaling, and quantization change the KV of the same weights.
    settings = {k: v for k, v in model.hf_config.to_dict().items() if k not in _PLACE_AND_VERSION}
    is_random = config.load_config.load_format == "dummy"
    text = json.dumps([settings, model.quantization, is_random], default=str)
    dtype, cache_dtype = str(model.dtype).removeprefix("torch."), config.cache_config.cache_dtype
    return Scope(
        model=name,
        revision=f"{revision}+{hashlib.sha256(text.encode()).hexdigest()[:16]}",
        dtype=dtype if cache_dtype == "auto" else f"{dtype}/{cache_dtype}",
    )


def root_of(request: Any, scope: Scope) -> Key:
    return request_scope(request, scope).root()


def request_scope(request: Any, scope: Scope) -> Scope:
    lora = request.lora_request
    return msgspec.structs.replace(
        prompt_of(request).scope(scope),
        adapter=json.dumps([lora.lora_name, lora.lora_path]) if lora else None,
        media=tuple(
            f"{item.identifier}@{item.mm_position.offset}+{item.mm_position.length}"
            for item in request.mm_features or ()
        ),
    )


def prompt_of(request: Any) -> Prompt:
    """Its salt, tenant and lossiness. Our router folds them into the salt, and names them."""
    try:
        told = msgspec.convert({**our_params(request)["scope"], "tokens": []}, Prompt)
    except (KeyError, TypeError, msgspec.ValidationError):
        return Prompt([], request.cache_salt)
    return told if told.folded_salt() == request.cache_salt else Prompt([], request.cache_salt)


def has_tokens(request: Any) -> bool:
    """A prompt of embeddings has no key, and so is never handed over."""
    return bool(request.prompt_token_ids) and request.prompt_embeds is None


def our_params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    ours = params.get("kvfabric") if isinstance(params, dict) else None
    return ours if isinstance(ours, dict) else {}


def has_flag(request: Any, name: str) -> bool:
    return isinstance(params := request.kv_transfer_params, dict) and bool(params.get(name))


def job_of(request: Any) -> str | None:
    """Its name at our router, if it came from there."""
    return job if isinstance(job := our_params(request).get("job"), str) else None
