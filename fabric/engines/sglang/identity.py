"""The scope of an SGLang server's KV at its start. SGLang's own hashes cover only requests."""

import hashlib
import json
import re
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil
from sglang.srt.runtime_context import get_context, get_exec, get_lora, get_model, get_spec

from kvfabric.kv.identity import side_files
from kvfabric.kv.identity.files import digest_of, weight_files
from kvfabric.kv.identity.weights import identity, is_private, private_revision, unreadable
from kvfabric.kv.keys import Scope

_NAME_AND_DTYPE = re.compile(r"(.*?)(?:-dtype_(\w+))?", re.DOTALL)
# These loaders take the weights from the model's own folder or repository, and from nowhere else.
_PLAIN_LOADERS = (
    "auto", "bitsandbytes", "fastsafetensors", "gguf", "layered", "mistral", "npcache", "pt",
    "runai_streamer", "safetensors", "sharded_state",
)  # fmt: skip
# These arguments change the KV of the same weights. With LongRoPE, the context's length does.
_MODEL_SETTINGS = (
    "context_length", "decrypted_config_file", "decrypted_draft_config_file", "dtype",
    "indexer_kv_cache_dtype", "inkling2_loop_num_passes", "inkling2_loop_share_cache",
    "json_model_override_args", "kv_cache_dtype", "load_format", "model_config_parser",
    "model_impl", "model_loader_extra_config", "modelopt_checkpoint_restore_path", "modelopt_quant",
    "qsa_indexer_dtype", "quantization", "rl_quant_profile", "training_free_loop",
)  # fmt: skip
_EXECUTION_SETTINGS = (
    "dllm.dllm_algorithm",
    "features.enable_decoder_swa_bounded_replay", "features.enable_encoder_swa_bounded_replay",
    "kernel.enable_deepseek_v4_fp4_indexer", "kernel.enable_dsa_fp4_indexer",
    "kernel.enable_fp4_indexer",
    "mamba.enable_int8_mamba_checkpoint", "mamba.mamba_ssm_dtype",
    "moe.kt_max_deferred_experts_per_token", "moe.kt_method", "moe.kt_num_gpu_experts",
)  # fmt: skip
_commits: dict[tuple[str, str | None], str] = {}


def scope_of(config: Any, pool: Any, dtype: str, named: str | None, tenant: str | None) -> Scope:
    """Return the scope for pages of that dtype. `named` is the setting `weights_revision`."""
    # SGLang's `model_name` is the name under which it serves, with the pages' format added.
    match = _NAME_AND_DTYPE.fullmatch(config.model_name or "")
    assert match is not None
    served_name, cache_dtype = match.groups()
    if get_context().is_config_namespace_published("model"):
        name, revision = _identity_in_server(named)
    else:
        name, revision = identity(
            served_name.removesuffix(f"-{pool.storage_format_tag}"), named=named
        )
    if cache_dtype not in (None, dtype):  # All kinds of FP8 lie in the pool as bytes.
        dtype = f"{dtype}/{cache_dtype}"
    return Scope(model=name, revision=revision, dtype=dtype, tenant=tenant)


def _identity_in_server(named: str | None) -> tuple[str, str]:
    model, spec = get_model(), get_spec()
    loader = getattr(model.load_format, "value", model.load_format)
    if loader not in _PLAIN_LOADERS:
        return unreadable(model.model_path, f"the loader {loader} takes them from elsewhere", named)
    started_ns = int(psutil.Process().create_time() * 1e9)
    name, revision = _as_loaded(model.model_path, model.revision, named, started_ns)
    # A page holds a drafter's layers too. An adapter from the command line is known by its path.
    others = [_content_of(adapter.lora_path, named) for adapter in get_lora().lora_paths or ()]
    if spec.speculative_draft_model_path:
        drafter = spec.speculative_draft_model_path, spec.speculative_draft_model_revision
        others.append(_as_loaded(*drafter, named, started_ns)[1])
    if model.quantization_param_path:
        others.append(_content_of(model.quantization_param_path, named))
    if experts := get_exec().moe.kt_weight_path:  # KTransformers has weights of its own.
        others.append(identity(experts, named=named, loaded_ns=started_ns)[1])
    for path in filter(None, [model.model_path, spec.speculative_draft_model_path]):
        code = model.trust_remote_code and side_files.remote_code(
            path, model.revision, None, started_ns
        )
        others += filter(None, [side_files.quantizer(path, started_ns), code])
    if any(map(is_private, [revision, *others])):
        return name, private_revision(revision)
    settings = attrgetter(*_MODEL_SETTINGS)(model) + attrgetter(*_EXECUTION_SETTINGS)(get_exec())
    text = json.dumps([settings, spec.speculative_algorithm, others], default=str)
    return name, f"{revision}+{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def on_download(
    folder: str,
    model_name_or_path: str,
    cache_dir: object = None,
    allow_patterns: object = None,
    revision: str | None = None,
    *_: Any,
    **__: Any,
) -> None:
    """Note the snapshot from which SGLang first takes a hub model's weights. A branch may move."""
    _commits.setdefault((model_name_or_path, revision), Path(folder).name)


def _as_loaded(path: str, revision: str | None, named: str | None, since: int) -> tuple[str, str]:
    return identity(path, _commits.get((path, revision), revision), named=named, loaded_ns=since)


def _content_of(path: str, named: str | None) -> str:
    place = Path(path)
    if not place.exists():
        return unreadable(path, "it is no folder on this host", named)[1]
    return digest_of(weight_files(place) | set(place.glob("adapter_config.json")))
