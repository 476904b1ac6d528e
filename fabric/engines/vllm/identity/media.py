"""Naming a request's images, audio and video in keys, which outlast vLLM's own names for them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher

from kvfabric.kv.identity import side_files
from kvfabric.kv.identity.weights import private_revision

_BY_CONTENT, _BY_CLIENT = "content:", "uuid:"
"""vLLM begins an identifier with one of these, after the hash of a LoRA adapter if it has one."""
_OPTIONS = (
    "mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "mm_encoder_attn_dtype",
)  # fmt: skip


class Media:
    """Names media by their content and their preprocessing. It belongs to the scheduler thread."""

    def __init__(self, config: Any, loaded_ns: int | None) -> None:
        model = config.model_config
        self._options = options = model.multimodal_config
        self._preprocessing = _preprocessing(model, loaded_ns) if options else ""
        # With both of its caches off, vLLM saves itself the hashing and counts the media instead.
        self._are_counted = not config.cache_config.enable_prefix_caching and not (
            options and options.mm_processor_cache_gb
        )

    def names(self, request: Any) -> tuple[str, ...]:
        """Return a name for each of the request's media, with its place in the prompt."""
        return tuple(
            f"{self._content_of(item)}@{item.mm_position.offset}+{item.mm_position.length}"
            + self._preprocessing
            for item in request.mm_features or ()
        )

    def _content_of(self, item: Any) -> str:
        identifier: str = item.identifier
        is_chosen = self._are_counted or _BY_CLIENT in identifier
        if _BY_CONTENT in identifier and not is_chosen:
            return identifier
        is_in_shared_memory = self._options and self._options.mm_processor_cache_type == "shm"
        if item.data is None or is_in_shared_memory:
            return private_revision() if is_chosen else identifier
        # vLLM's cache hands us the same object for each turn of a chat, so it is hashed once.
        if not hasattr(item.data, "kvfabric_digest"):
            inputs = item.data.get_data()
            item.data.kvfabric_digest = MultiModalHasher.hash_kwargs("blake3", **inputs)
        # vLLM may answer from what it has cached under a client's name, so that stays in the key.
        return str(item.data.kvfabric_digest) + ("" if self._are_counted else identifier)


def _preprocessing(model: Any, loaded_ns: int | None) -> str:
    """Name all that decides what the encoder makes of a medium. vLLM's defaults need no name."""
    options = model.multimodal_config
    scales = [Path(options.mm_encoder_fp8_scale_path)] if options.mm_encoder_fp8_scale_path else []
    settings = {name: getattr(options, name) for name in _OPTIONS} | {
        "video_pruning_method": options.video_pruning_rate and options.video_pruning_method,
        "files": side_files.preprocessors(model.model, loaded_ns),
        "scales": side_files.content(scales, loaded_ns),
    }
    in_use = {name: value for name, value in settings.items() if value}
    text = json.dumps(in_use, default=str, sort_keys=True)
    return f"+{hashlib.sha256(text.encode()).hexdigest()[:16]}" if in_use else ""
