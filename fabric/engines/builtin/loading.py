"""Loading a model, and refusing one that the engine would get wrong."""

import logging
import os
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from kvfabric.base.errors import UsageError
from kvfabric.base.huggingface import loading
from kvfabric.kv.identity.weights import cached_commit

log = logging.getLogger(__name__)


def refuse(model: str, reason: str) -> UsageError:
    return UsageError(f"the built-in engine cannot serve {model}: {reason}")


def pick_device(name: str, slot: int) -> torch.device:
    """Workers of one machine have a slot each, which deals them the GPUs in turn."""
    gpus = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if name == "auto" and not (find_spec("cuda") and find_spec("cuda.bindings")):
        log.warning("running on the CPU: a pool on the GPU needs `pip install cuda-bindings`")
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cuda") or not (index.isdecimal() or not index):
        raise UsageError(f"unknown --device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= gpus:
        raise UsageError(f"cannot use --device {name}: torch sees {gpus} GPUs")
    return torch.device("cuda", int(index) if index else slot % gpus)


def commit_to_load(name: str) -> str | None:
    """Return a hub model's present commit, which cannot move while it loads. A folder has none."""
    if os.path.exists(name):
        return None
    with loading(name, "configuration"):
        transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return cached_commit(name, None)


def load_model(name: str, commit: str | None, dtype: str, device: torch.device) -> Any:
    transformers.logging.disable_progress_bar()
    with loading(name, "configuration"):
        config = transformers.AutoConfig.from_pretrained(
            name, revision=commit, trust_remote_code=False
        )
    if getattr(config, "is_encoder_decoder", False):
        raise refuse(name, "it is an encoder-decoder model")
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (
        is_masked and not getattr(config, "is_decoder", False)
    ):
        raise refuse(name, f"{config.model_type} is not a causal language model")
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise refuse(name, f"it has layers that are not full attention: {', '.join(others)}")
    if device.type == "cpu":
        dtype = "float32" if dtype == "auto" else dtype
        # Or attention would copy each KV head once for each query head that shares it.
        os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
    with loading(name, "weights"):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            revision=commit,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise refuse(name, f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    return model.to(device).eval()


def context_length(name: str, model: Any, limit: int | None) -> int:
    config = model.config.get_text_config()
    fields = ("max_position_embeddings", "max_seq_len")
    native = next((n for field in fields if (n := getattr(config, field, None))), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length every position is encoded anew, so no earlier KV could be reused.
        native = rope.get("original_max_position_embeddings", native)
    if limit and native and limit > native:
        raise UsageError(f"--max-model-len is {limit}, but {name} takes at most {native} tokens")
    context = int(limit or native or 2048)
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if window and window < context and (not kinds or "sliding_attention" in kinds):
        raise refuse(
            name,
            f"it has sliding-window attention. With --max-model-len {window} the window never "
            "slides, and it can be served.",
        )
    return context
