"""Having vLLM's own CPU tier say what a request's KV hints mean."""

from kvfabric.engines.vllm.patches.patch import Needs, Patch

SINCE = 0, 36
"""Earlier releases read them in another way, or not at all. Theirs are ignored."""
_HINTS = "vllm.v1.kv_offload.cpu.hints"

PATCH = Patch(
    "KV hints",
    [
        Needs(_HINTS, calls=["parse_cpu_actions(envelope, session_id)"], since=SINCE),
        Needs(
            f"{_HINTS}:CPUActions", "releases invalidations retains invalidate_request", since=SINCE
        ),
        Needs("vllm.v1.kv_hints:KvHintsEnvelope", "message_id", since=SINCE),
        Needs("vllm.v1.request:Request", "kv_hints session_id", since=SINCE),
    ],
    loss="the tiers ignore vLLM's hints to retain and to release",
    is_guard=False,
)
