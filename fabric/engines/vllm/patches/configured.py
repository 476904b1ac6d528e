"""Remembering a model's settings as they were configured, before vLLM builds the model.

Many constructors rewrite their config. The scheduler sees that only if it shares its process with
the model, as on one GPU. Keys name the earlier settings, which every executor agrees on.
"""

import functools
from typing import Any, NamedTuple

from kvfabric.engines.vllm.patches.patch import Needs, Patch


class Configured(NamedTuple):
    """Those of a model's settings that its constructor may rewrite."""

    hf_config: dict[str, Any]
    cache_dtype: str


def as_configured(config: Any, model: Any) -> Configured:
    """Return what was remembered of the model or its drafter, or else their present settings."""
    return getattr(model, "_kvfabric_configured", None) or _as_it_is(config, model)


def _as_it_is(config: Any, model: Any) -> Configured:
    return Configured(model.hf_config.to_dict(), config.cache_config.cache_dtype)


def _apply() -> None:
    from vllm.config import VllmConfig, get_current_vllm_config_or_none

    # This is among the last steps of making a config, and follows the loading of the connector.
    original = VllmConfig._verify_kv_transfer_compat

    @functools.wraps(original)
    def remember(config: Any) -> None:
        original(config)
        # While there is a current config a model is being built, and makes variants of its own.
        if config.kv_transfer_config is None or get_current_vllm_config_or_none() is not None:
            return
        drafter = config.speculative_config and config.speculative_config.draft_model_config
        for model in filter(None, (config.model_config, drafter)):
            model._kvfabric_configured = _as_it_is(config, model)  # It travels with the config.

    VllmConfig._verify_kv_transfer_compat = remember


PATCH = Patch(
    "configured settings",
    [
        Needs("vllm.config:VllmConfig", calls=["_verify_kv_transfer_compat()"], exact=True),
        Needs("vllm.config", calls=["get_current_vllm_config_or_none()"]),
    ],
    loss="for some models, an engine on one GPU shares no KV with an engine on several",
    is_guard=False,
    apply=_apply,
)
