"""Making an answer's usage say what was cached, in the terms of each API.

A decoder counts the tokens that were handed over to it as cached, although a prefiller has just
computed them. The receipt knows better.
"""

from typing import NamedTuple

from kvfabric.router.api.schema import Json

_HOUR_S = 3600


class CacheUse(NamedTuple):
    """Says how much of a prompt was read from a cache, and in which units the rest enters one."""

    cached_tokens: int
    block_tokens: int
    retained_s: float = 0
    """The request has asked for its KV to be kept this long."""

    def read(self, prompt_tokens: int) -> int:
        """Count the prompt's tokens that no worker computed."""
        return min(self.cached_tokens, prompt_tokens)

    def written(self, prompt_tokens: int) -> int:
        """Count the computed tokens that are cached from now on. Only whole blocks are."""
        in_whole_blocks = prompt_tokens - prompt_tokens % self.block_tokens
        return max(in_whole_blocks - self.cached_tokens, 0)


def usage_of(chunk: Json) -> Json | None:
    """Return the usage of an answer, of a chunk, or of the response or message in an event."""
    holder = chunk.get("response") or chunk.get("message") or chunk
    usage = holder.get("usage")
    return usage if isinstance(usage, dict) else None


def output_tokens_of(usage: Json) -> int | None:
    """Return the length of the answer. The Responses and Messages APIs use the second name."""
    count = usage.get("completion_tokens", usage.get("output_tokens"))
    return count if isinstance(count, int) else None


def correct_usage(usage: Json, use: CacheUse) -> None:
    """Replace the engine's counts of cached tokens."""
    if "prompt_tokens" in usage:
        _correct_completion(usage, use)
    elif "input_tokens_details" in usage:
        _correct_response(usage, use)
    elif "input_tokens" in usage:
        _correct_message(usage, use)


def _correct_completion(usage: Json, use: CacheUse) -> None:
    details = usage.get("prompt_tokens_details") or {}
    details["cached_tokens"] = use.read(usage["prompt_tokens"])
    if details.get("created_cache_tokens") is not None:
        details["created_cache_tokens"] = use.written(usage["prompt_tokens"])
    usage["prompt_tokens_details"] = details


def _correct_response(usage: Json, use: CacheUse) -> None:
    """A response that runs vLLM's own tools has several turns. Only the first is handed over."""
    details = usage["input_tokens_details"]
    prompt_tokens, *later_prompts = details.get("input_tokens_per_turn") or [usage["input_tokens"]]
    cached_per_turn = details.get("cached_tokens_per_turn") or [0]
    engines_count = cached_per_turn[0]
    cached_per_turn[0] = use.read(prompt_tokens)
    details["cached_tokens"] = sum(cached_per_turn)
    if "cache_write_tokens" in details:
        written = use.written(prompt_tokens)
        if later_prompts:
            engines_use = use._replace(cached_tokens=engines_count)
            written += max(details["cache_write_tokens"] - engines_use.written(prompt_tokens), 0)
        details["cache_write_tokens"] = written


def _correct_message(usage: Json, use: CacheUse) -> None:
    """The Messages API splits the prompt in three: read, written, and neither."""
    written = usage.get("cache_creation_input_tokens")
    read = usage.get("cache_read_input_tokens")
    prompt_tokens = usage["input_tokens"] + (read or 0) + (written or 0)
    usage["cache_read_input_tokens"] = use.read(prompt_tokens)
    usage["input_tokens"] = prompt_tokens - use.read(prompt_tokens)
    if written is None and not use.retained_s:
        return
    written = usage["cache_creation_input_tokens"] = use.written(prompt_tokens)
    usage["input_tokens"] -= written
    if use.retained_s:
        for_an_hour = written if use.retained_s >= _HOUR_S else 0
        usage["cache_creation"] = {
            "ephemeral_5m_input_tokens": written - for_an_hour,
            "ephemeral_1h_input_tokens": for_an_hour,
        }
