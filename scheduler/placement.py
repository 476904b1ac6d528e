"""What a placement policy sees and answers, and the least-loaded one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Request:
    prompt_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class Candidate:
    """A worker that could serve. Its load includes placements that it has not yet reported."""

    id: str
    queued_tokens: int
    """Prompt tokens that it still has to compute."""
    decoding: int


@dataclass(frozen=True)
class Placement:
    prefill: str | None
    """None if the decoder is to compute the prompt itself."""
    decode: str


class Policy(Protocol):
    def place(
        self, request: Request, prefillers: Sequence[Candidate], decoders: Sequence[Candidate]
    ) -> Placement:
        """There is at least one decoder, and may be no prefiller."""


class LeastLoaded:
    """Ties go to the first id, so a quiet cluster keeps meeting the same prefix caches."""

    def place(
        self, request: Request, prefillers: Sequence[Candidate], decoders: Sequence[Candidate]
    ) -> Placement:
        prefill = min(prefillers, key=lambda each: (each.queued_tokens, each.id), default=None)
        decode = min(decoders, key=lambda each: (each.decoding, each.queued_tokens, each.id))
        return Placement(prefill.id if prefill else None, decode.id)
