"""Recording the router's traffic as a trace, which holds neither text nor tokens."""

import time
from collections.abc import Sequence

import msgspec
import numpy as np
import xxhash
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvfabric.base.secret import cluster_secret, derive_key, run_secret
from kvfabric.router.generation import Generation
from kvfabric.router.telemetry.line_writer import LineWriter
from kvfabric.router.telemetry.trace_format import RecordedRequest, stride_for

_ID_MASK = (1 << 53) - 1
"""Tools that read every JSON number as a double keep this many bits."""


class Recorder:
    """Writes a line for each request that has ended. It belongs to the event loop."""

    def __init__(self, path: str) -> None:
        key = derive_key(cluster_secret() or run_secret(), "trace")
        self._cipher = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
        self.writer = LineWriter(path)

    def record(self, status: int, generation: Generation | None) -> None:
        """Record a request. It has no generation if it has ended before its prompt was read."""
        now = time.monotonic()
        age = now - generation.arrival_time if generation else 0.0
        request = RecordedRequest(
            timestamp=round((time.time() - age) * 1e3),
            time_unit="ms",
            status=status,
            input_length=0,
            output_length=0,
            hash_ids=[],
        )
        if generation is not None:
            self._add_prompt(request, generation)
            _add_answer(request, generation, now)
        self.writer.add(msgspec.json.encode(request) + b"\n")

    def _add_prompt(self, request: RecordedRequest, generation: Generation) -> None:
        request.input_length = generation.input_tokens or generation.prompt_tokens
        if not generation.block_hints:
            return
        block_tokens = min(generation.block_hints)
        hints = generation.block_hints[block_tokens]
        stride = stride_for(len(hints))
        request.block_tokens = block_tokens * stride
        adapter = generation.prompt.adapter
        request.hash_ids = self._keyed(hints[stride - 1 :: stride], adapter.name if adapter else "")

    def _keyed(self, hints: Sequence[int], adapter: str) -> list[int]:
        """Turn hints, which anyone can compute from a guessed prompt, into ids that need the key.

        AES serves as a keyed hash of 16 bytes, because one call does all of a prompt's blocks.
        """
        pairs = np.empty((len(hints), 2), "<i8")
        pairs[:, 0] = hints
        pairs[:, 1] = xxhash.xxh3_64_intdigest(adapter.encode()) & _ID_MASK
        encrypted = np.frombuffer(self._cipher.update(pairs.tobytes()), "<i8")
        ids: list[int] = (encrypted[::2] & _ID_MASK).tolist()
        return ids


def _add_answer(request: RecordedRequest, generation: Generation, now: float) -> None:
    if generation.was_served:
        request.cached_tokens = generation.cached_tokens
    request.ttft_ms = _milliseconds(generation.ttft)
    if request.status == 200:
        request.output_length = generation.output_tokens
        request.gap_ms = _milliseconds(generation.mean_gap(now))


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e3, 3)
