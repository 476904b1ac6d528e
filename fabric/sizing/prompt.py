"""What `kvfabric plan` works out without a trace: a prompt's KV, its transfer, and savings."""

from typing import Any

from kvfabric.sizing.models.geometry import Geometry
from kvfabric.sizing.models.states import Kind

LINKS_GBIT = {
    "10 Gbit/s Ethernet": 10,
    "25 Gbit/s Ethernet": 25,
    "100 Gbit/s RDMA": 100,
    "PCIe 4.0 x16": 252,
    "400 Gbit/s RDMA": 400,
    "NVLink 4": 3600,
}


def size_prompts(
    geometry: Geometry, tokens: int, batch: int, prefill_rate: float | None
) -> dict[str, Any]:
    """Return the report's fields on the KV of a batch, and on the time to compute or to move it."""
    size = geometry.bytes_for(tokens) * batch
    return {
        "bytes_per_token": round(geometry.bytes_per_early_token),
        "bytes_total": size,
        "layers": _describe_layers(geometry, tokens),
        "prefill_s": tokens * batch / prefill_rate if prefill_rate else None,
        "links": [
            {"name": name, "transfer_s": size * 8e-9 / gbit} for name, gbit in LINKS_GBIT.items()
        ],
    }


def gpu_hours_saved(tokens: int, hits_per_hour: float, prefill_rate: float) -> float:
    """Return the GPU-hours a day that prefill would take for the prompts that hit."""
    return hits_per_hour * tokens / prefill_rate / 3600 * 24


def _describe_layers(geometry: Geometry, tokens: int) -> list[dict[str, Any]]:
    """List each distinct state, with the bytes that its layers together keep for one prompt."""
    return [
        {
            "kind": state.kind.value,
            "count": layers,
            "window": getattr(state, "window", None),
            "tokens_per_row": getattr(state, "tokens_per_row", None),
            "bytes": layers * state.bytes_for(tokens, geometry.value_bytes),
        }
        for state, layers in geometry.states.items()
    ]


def notes_on(geometry: Geometry) -> list[str]:
    """Say what the sizes assume, wherever a deployment is likely to differ."""
    notes = []
    if geometry.assumed:
        missing = ", ".join(geometry.assumed)
        notes.append(f"config.json lacks {missing}, so the defaults of its family are used.")
    if geometry.bytes_per_token != geometry.bytes_per_early_token:
        notes.append(
            f"Once the windows are full, a token adds {geometry.bytes_per_token:,.0f} bytes."
        )
    if geometry.dtype == "float32":
        notes.append("This is float32 KV. vLLM uses 16 bits by default: see --dtype bfloat16.")
    is_compressed = any(state.kind is Kind.COMPRESSED for state in geometry.states)
    if is_compressed and geometry.value_bytes > 1:
        notes.append("Most of vLLM's backends keep this model's KV only in fp8: see --dtype fp8.")
    return notes
