"""The router's record of one request, which is the same for every engine."""

import enum
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from kvfabric.control.records import FallbackCause, Receipt
from kvfabric.control.routing import Prompt, Retention, SeenPrompt, WorkerInfo
from kvfabric.kv.keys import Scope
from kvfabric.router.sessions.prefixes import Prefixes
from kvfabric.router.sessions.turns import Fingerprint
from kvfabric.scheduler.scheduler import Hints

log = logging.getLogger(__name__)


class KnownBy(enum.StrEnum):
    """How the router came by the tokens that it places a request by. The metrics count these."""

    TOKENIZER = "tokenizer"
    """The request gave them, or the router's own tokenizer did."""
    RENDERER = "renderer"
    REPEAT = "repeat"
    """An earlier request was the same."""
    EARLIER_TURN = "earlier_turn"
    """They are those of an earlier request, which this one goes on from."""
    NOTHING = "nothing"


_PARTIAL = (KnownBy.EARLIER_TURN, KnownBy.NOTHING)


@dataclass
class Generation:
    """What placement needs to know of a request, and what has happened over all its attempts."""

    id: str
    prompt: Prompt
    """In front of vLLM it has no tokens, and only says who may share them."""
    max_tokens: int
    """A decoder must have room for this many tokens after the prompt."""
    arrival_time: float
    """When the router received the request, by `time.monotonic`."""
    allowed_workers: frozenset[str] | None = None
    """If set, the request must be handed over between these workers, however busy they are."""
    can_hand_off: bool = True
    """If false, the decoder computes the prompt itself."""
    required_decoder: str | None = None
    """If set, only this worker can answer."""
    retention: Retention | None = None
    choices: int = 1
    """The answer has this many, which are generated side by side."""
    client_id: str | None = None
    """The `x-request-id` that the client sent, if any."""

    prefixes: Prefixes = field(init=False)
    """The tokens that it is expected to have or to begin with, until a decoder has seen it."""
    prompt_tokens: int = field(init=False)
    """This is an estimate unless the prompt `is_exact`."""
    known_by: KnownBy = KnownBy.TOKENIZER
    is_exact: bool = field(init=False)
    """True if `prefixes` are those of the whole prompt."""
    fingerprint: Fingerprint | None = None
    earlier_id: str | None = None
    """The request that this one was recognised to go on from."""
    wrong_tokens: int | None = None
    """How many tokens the router has expected wrongly, once a decoder has told it the prompt."""

    decoder_receipt: Receipt = field(default_factory=Receipt)
    earlier_hits: dict[str, int] | None = None
    """What was cached for the first attempt that got its KV, if that attempt has failed."""
    failed_decoders: list[str] = field(default_factory=list)
    """The incarnation of the decoder of each attempt that failed."""
    fallbacks: list[str] = field(default_factory=list)
    fallback_causes: list[FallbackCause] = field(default_factory=list)
    scope: Scope | None = None
    """Names the weights of its latest attempt."""
    block_hints: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The prompt's hints for each block size, once placement has been tried."""
    hints: Hints | None = None
    """Those of the prompt as its decoder has it, once that has sent a receipt."""
    prefill_rate: float = 0.0
    """The usual rate of the workers with those weights, in tokens a second."""
    placement_time: float | None = None
    """When its latest attempt was placed, by `time.monotonic`."""
    has_begun: bool = False
    """Whether the client has a part of the answer."""
    input_tokens: int = 0
    """The usage's `prompt_tokens`, which for a batch counts all of its prompts."""
    output_tokens: int = 0
    """This is known once the answer's usage has come."""
    miss: str | None = None
    """Why the rest of the prompt was not served from a cache."""
    miss_tokens: int = 0
    """`miss` explains this many tokens. Any that follow them are new."""
    was_served: bool = False
    """Whether a decoder has made a token for it."""
    ttft: float | None = None
    """The seconds from its arrival until its first token was made, if that is known."""

    def __post_init__(self) -> None:
        self.expect(Prefixes(self.prompt), self.known_by)

    def expect(self, prefixes: Prefixes, known_by: KnownBy) -> None:
        """Note what the prompt is thought to be, or to begin with."""
        self.prefixes, self.known_by = prefixes, known_by
        self.prompt_tokens = len(prefixes.tokens)
        self.is_exact = known_by not in _PARTIAL

    def record_seen(self, seen: SeenPrompt, block_tokens: int) -> None:
        """Take on the prompt as a decoder has it, and count how far off the router was."""
        expected = self.prefixes
        length = shared = len(expected.tokens)
        if seen.rest or seen.pages != len(expected.tokens.pages) or seen.media != expected.media:
            tokens = expected.tokens.with_rest(seen.pages, seen.rest)
            shared = expected.tokens.shared_with(tokens)
            self.prefixes = expected.followed_by(tokens, shared, seen.media)
        self.prompt_tokens = len(self.prefixes.tokens)
        if self.is_exact:
            wrong = max(length, self.prompt_tokens) - shared
        else:  # Only whole blocks were expected to be found again.
            wrong = (length // block_tokens - shared // block_tokens) * block_tokens
        self.wrong_tokens = (self.wrong_tokens or 0) + wrong
        self.is_exact = True

    @property
    def retries(self) -> int:
        """The number of attempts that have failed."""
        return len(self.failed_decoders)

    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that no worker had to compute."""
        return sum(self.decoder_receipt.hits.values())

    def mean_gap(self, end_time: float) -> float | None:
        """Return the mean seconds between the tokens of a whole answer, if it has several."""
        steps = self.output_tokens / self.choices
        if self.ttft is None or steps <= 1:
            return None
        return (end_time - self.arrival_time - self.ttft) / (steps - 1)

    def record_placement(self, scope: Scope, prefill_rate: float) -> None:
        """Note that an attempt begins now, on workers with those weights."""
        self.scope = scope
        self.prefill_rate = prefill_rate
        self.placement_time = time.monotonic()

    def record_receipt(self, receipt: Receipt) -> None:
        """Keep a decoder's receipt. What an earlier attempt has computed is no cache hit."""
        if self.earlier_hits is not None:
            receipt = msgspec.structs.replace(receipt, hits=self.earlier_hits)
        self.decoder_receipt = receipt

    def record_token(self) -> None:
        """Note that a token was made just now. Only the first one sets the TTFT."""
        if self.ttft is None:
            self.ttft = time.monotonic() - self.arrival_time
            self.was_served = True

    def record_fallback(self, cause: FallbackCause, text: str) -> None:
        """Log that a slower path was taken, and put it on the receipt."""
        log.warning("%s: %s", self.id, text)
        self.fallbacks.append(text)
        self.fallback_causes.append(cause)

    def record_failure(self, decoder: WorkerInfo, reason: str) -> None:
        """Note that an attempt failed, so that the next one avoids its decoder."""
        self.failed_decoders.append(decoder.incarnation)
        if self.decoder_receipt.decode is not None:
            self.earlier_hits = self.decoder_receipt.hits
        self.decoder_receipt = Receipt()
        self.miss, self.miss_tokens = None, 0
        self.record_fallback(FallbackCause.DECODER_FAILED, f"{decoder.id} failed: {reason}")

    def receipt(self) -> Receipt:
        """Return the decoder's receipt, with the router's own retries, fallbacks and miss."""
        theirs = self.decoder_receipt
        receipt = msgspec.structs.replace(
            theirs, transfer_ms=round(theirs.transfer_ms, 3), miss=self.miss
        )
        if self.fallbacks or theirs.fallbacks:  # Each of the router's retries is one too.
            receipt.retries += self.retries
            receipt.fallbacks = self.fallbacks + theirs.fallbacks
            receipt.fallback_causes = self.fallback_causes + theirs.padded_causes()
        return receipt
