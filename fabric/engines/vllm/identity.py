"""Reading vLLM's requests: their scopes, which its own block hashes leave out, and parameters."""

import hashlib
import json
from typing import Any

import msgspec

from kvfabric.base.huggingface import identity
from kvfabric.control.messages import Prompt
from kvfabric.kv.keys import Scope

_PLACE_AND_VERSION = ("_name_or_path", "transformers_version", "_commit_hash", "dtype")


def scope_of(config: Any) -> Scope:
    """Return all that the engine's configuration adds to the keys of its KV."""
    model = config.model_config
    name, revision = identity(model.model, model.revision)
    # Overrides, such as RoPE scaling, and quantization change the KV of the same weights.
    settings = {k: v for k, v in model.hf_config.to_dict().items() if k not in _PLACE_AND_VERSION}
    is_random = config.load_config.load_format == "dummy"
    text = json.dumps([settings, model.quantization, is_random], default=str)
    dtype = str(model.dtype).removeprefix("torch.")
    cache_dtype = config.cache_config.cache_dtype
    return Scope(
        model=name,
        revision=f"{revision}+{hashlib.sha256(text.encode()).hexdigest()[:16]}",
        dtype=dtype if cache_dtype == "auto" else f"{dtype}/{cache_dtype}",
    )


def request_scope(request: Any, scope: Scope) -> Scope:
    """Return the engine's scope, narrowed to a request's salt, tenant, adapter and media."""
    lora = request.lora_request
    return msgspec.structs.replace(
        _sharing_of(request).scope(scope),
        adapter=json.dumps([lora.lora_name, lora.lora_path]) if lora else None,
        media=tuple(
            f"{item.identifier}@{item.mm_position.offset}+{item.mm_position.length}"
            for item in request.mm_features or ()
        ),
    )


def _sharing_of(request: Any) -> Prompt:
    """Return the salt, tenant and lossiness. Our router names them, and folds them into one."""
    try:
        told = msgspec.convert({**our_params(request)["scope"], "tokens": []}, Prompt)
    except (KeyError, TypeError, msgspec.ValidationError):
        return Prompt([], request.cache_salt)
    return told if told.folded_salt() == request.cache_salt else Prompt([], request.cache_salt)


def has_tokens(request: Any) -> bool:
    """Tell whether the prompt is tokens. One of embeddings has no key, and is never shared."""
    return bool(request.prompt_token_ids) and request.prompt_embeds is None


def our_params(request: Any) -> dict[str, Any]:
    """Return our part of the request's `kv_transfer_params`."""
    params = request.kv_transfer_params
    ours = params.get("kvfabric") if isinstance(params, dict) else None
    return ours if isinstance(ours, dict) else {}


def has_flag(request: Any, name: str) -> bool:
    """Tell whether `kv_transfer_params` has that flag of vLLM's, such as `do_remote_decode`."""
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(name))


def job_id(request: Any) -> str | None:
    """Return the name of the request's job, if it came from our router."""
    return _name(our_params(request).get("job"))


def own_prefill_id(request: Any) -> str | None:
    """Return the name that we gave the request, if this worker has posted it itself."""
    return _name(our_params(request).get("hold"))


def _name(value: object) -> str | None:
    return value if isinstance(value, str) and value else None
