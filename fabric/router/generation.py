"""One request as the router sees it."""

import logging
import time
from dataclasses import dataclass, field

import msgspec

from kvfabric.control.messages import Prompt, Receipt, Sampling, WorkerInfo

log = logging.getLogger(__name__)


@dataclass
class Generation:
    """What is asked for, and what has come so far."""

    id: str
    prompt: Prompt
    sampling: Sampling
    only: tuple[str, ...] = ()
    """If any, the workers that may serve it."""
    alone: bool = False
    """Whether the decoder must compute the prompt itself."""
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None
    decoder_receipt: Receipt = field(default_factory=Receipt)
    failed: list[str] = field(default_factory=list)
    """The incarnations of the decoders that failed it."""
    fallbacks: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    ttft: float | None = None

    @property
    def retries(self) -> int:
        return len(self.failed)

    @property
    def cached_tokens(self) -> int:
        return sum(self.decoder_receipt.hits.values())

    def note_token(self) -> None:
        self.ttft = self.ttft or time.monotonic() - self.started

    def note_fallback(self, text: str) -> None:
        log.warning("%s: %s", self.id, text)
        self.fallbacks.append(text)

    def note_failure(self, decoder: WorkerInfo, reason: str) -> None:
        self.failed.append(decoder.incarnation)
        self.note_fallback(f"{decoder.id} failed: {reason}")

    def receipt(self) -> Receipt:
        theirs = self.decoder_receipt
        return msgspec.structs.replace(
            theirs,
            transfer_ms=round(theirs.transfer_ms, 3),
            retries=theirs.retries + self.retries,
            fallbacks=self.fallbacks + theirs.fallbacks,
        )
