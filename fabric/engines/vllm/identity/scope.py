"""The scopes of an engine and of its requests, which vLLM's own block hashes leave out."""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec
from vllm import envs

from kvfabric.control.routing import SALT_IN_XARGS, Prompt
from kvfabric.engines.vllm.params import as_name, our_params
from kvfabric.engines.vllm.patches.configured import as_configured
from kvfabric.kv.identity import side_files
from kvfabric.kv.identity.weights import identity, unreadable
from kvfabric.kv.keys import Scope

_PLACE_AND_VERSION = ("_name_or_path", "transformers_version", "_commit_hash", "dtype")

# These loaders take the weights from the model's own folder or repository, and from nowhere else.
_PLAIN_LOADERS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "gguf",
    "hf",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "runai_streamer_sharded",
    "safetensors",
    "sharded_state",
)


def scope_of(
    config: Any, named: str | None = None, decided: dict[str, bool] | None = None
) -> Scope:
    """Return all that the engine's configuration adds to the keys of its KV.

    `named` is the setting `weights_revision`. The model's constructor has `decided` the rest.
    """
    model = config.model_config
    name, revision = _weights_of(config, model, named)
    is_random = config.load_config.load_format == "dummy"
    dtype = str(model.dtype).removeprefix("torch.")
    cache_dtype = as_configured(config, model).cache_dtype
    settings = _settings_of(config, model, is_random, *_rare_options(config, decided or {}))
    return Scope(
        model=name,
        revision=f"{revision}+{settings}",
        dtype=dtype if cache_dtype == "auto" else f"{dtype}/{cache_dtype}",
        lookahead=config.num_hash_lookahead_tokens,
    )


def engine_kind(config: Any, named: str | None) -> str:
    """Return the beginning of the stored form's name. Entries hold a drafter's layers too."""
    speculative = config.speculative_config
    drafter = speculative and speculative.draft_model_config
    if drafter is None or drafter is speculative.target_model_config:  # It has no model.
        return "vllm"
    name, revision = _weights_of(config, drafter, named)
    settings = _settings_of(config, drafter)
    return f"vllm with the {speculative.method} drafter {name}@{revision}+{settings}"


def _settings_of(config: Any, model: Any, *more: Any) -> str:
    # Overrides, such as RoPE scaling, and quantization change the KV of the same weights.
    hf_config = as_configured(config, model).hf_config
    settings = {k: v for k, v in hf_config.items() if k not in _PLACE_AND_VERSION}
    text = json.dumps(
        [settings, model.quantization, *more, *_side_files(config, model)], default=str
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _side_files(config: Any, model: Any) -> list[str]:
    """Name what else vLLM reads for the model. With nothing of the kind, keys are left alone."""
    loaded_ns = loaded_at(config)
    names = []
    if model.quantization:
        overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
        file = overrides.get("quantization_config_file")
        names.append(side_files.quantizer(model.model, loaded_ns))
        names.append(side_files.content([Path(file)] if file else [], loaded_ns))
    if model.trust_remote_code:
        for place in dict.fromkeys([model.model, model.hf_config_path or model.model]):
            code = side_files.remote_code(place, model.revision, model.code_revision, loaded_ns)
            names.append(code)
    return list(filter(None, names))


def loaded_at(config: Any) -> int | None:
    """Return when vLLM was configured, before anything was loaded. Its id is that time."""
    return int(config.instance_id) if config.instance_id.isdecimal() else None


def _weights_of(config: Any, model: Any, named: str | None) -> tuple[str, str]:
    loader = config.load_config.load_format
    if model.model_weights:  # `model.model` is then a folder with the configuration alone.
        return unreadable(model.model_weights, "vLLM streams them from there", named)
    if loader not in _PLAIN_LOADERS:
        return unreadable(model.model, f"the loader {loader} may take them from anywhere", named)
    if "pattern" in config.load_config.model_loader_extra_config:
        return unreadable(model.model, "a pattern chooses their files", named)
    if envs.VLLM_USE_MODELSCOPE and not Path(model.model).exists():
        return unreadable(model.model, "they come from ModelScope", named)
    return identity(
        model.model,
        model.revision,
        named=named,
        loaded_ns=loaded_at(config),
        needs_weights=loader != "dummy",
    )


def _rare_options(config: Any, decided: dict[str, bool]) -> list[tuple[str, Any]]:
    """Return the other options that change the KV. One that is not in use leaves keys alone."""
    model, loader = config.model_config, config.load_config.load_format
    skips_safetensors = loader in ("pt", "npcache") and any(Path(model.model).glob("*.safetensors"))
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    short_context = rope.get("original_max_position_embeddings") or 0
    # LongRoPE encodes every position in another way if the context is no longer than that.
    is_long = decided.get("use_long_rope", model.max_model_len > short_context)
    tuning = decided.get("attn_temperature_tuning")
    options = {
        "load_format": skips_safetensors and loader,
        "quantization_config": model.quantization_config,
        "model_class_overrides": model.model_class_overrides,
        "kv_cache_dtype_skip_layers": config.cache_config.kv_cache_dtype_skip_layers,
        "short_rope": rope.get("rope_type") == "longrope" and not is_long,
        "attn_temperature_tuning": tuning is not None and ("on" if tuning else "off"),
        "window_dtype": getattr(config.cache_config, "sliding_window_cache_dtype", None),
    }
    return [(name, value) for name, value in options.items() if value]


def sharing_of(request: Any, *, has_router: bool) -> Prompt:
    """Return the salt, tenant and lossiness. Our router names them, and folds them into one.

    Behind any other router they are a client's own words, and only its salt counts.
    """
    if not has_router:
        return Prompt([], request.cache_salt)
    try:
        told = msgspec.convert({**our_params(request)["scope"], "tokens": []}, Prompt)
    except (KeyError, TypeError, msgspec.ValidationError):
        return Prompt([], request.cache_salt)
    return told if told.folded_salt() == request.cache_salt else Prompt([], request.cache_salt)


def salt_in_xargs(request: Any) -> str | None:
    """Return the salt that our router has sent by a route without `cache_salt`, as for audio."""
    xargs = request.sampling_params and request.sampling_params.extra_args
    return as_name(xargs.get(SALT_IN_XARGS)) if xargs else None


def has_tokens(request: Any) -> bool:
    """Tell whether the prompt is tokens. One of embeddings has no key, and is never shared."""
    return bool(request.prompt_token_ids) and request.prompt_embeds is None
