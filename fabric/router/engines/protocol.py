"""What the router needs from a kind of engine."""

import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Prompt, SeenPrompt
from kvfabric.router.api.schema import Json
from kvfabric.router.generation import Generation
from kvfabric.router.http.exchange import Exchange, Response
from kvfabric.router.misses.tracker import MissTracker
from kvfabric.router.placement import Assignment

AnswerChunk = Json | bytes
"""A part of an answer: a JSON object, or a server-sent event that is ready to send."""


@dataclass
class ApiRequest:
    """A request to generate text, as it came from a client."""

    path: str
    fields: Json
    headers: dict[str, str] = field(default_factory=dict)
    """The headers that an engine may see."""
    tenant: str | None = None
    arrival_time: float = field(default_factory=time.monotonic)
    client: Exchange | None = None
    """Events that need nothing of the attempt loop are written straight to this."""
    size: int = 0
    """Its body had this many bytes."""

    @property
    def is_streamed(self) -> bool:
        """Whether the client asked for server-sent events."""
        return self.fields.get("stream") is True


class ForwardedRequest(NamedTuple):
    """A request that needs no handoff, such as one for embeddings, as it came from a client."""

    path: str
    body: bytes
    content_type: str
    headers: dict[str, str]
    """The headers that an engine may see."""
    tenant: str | None


class Attempt:
    """Tells an engine's client which workers to use, and takes its reports of their progress."""

    def __init__(self, generation: Generation, assignment: Assignment, misses: MissTracker) -> None:
        self.assignment = assignment
        self._generation = generation
        self._misses = misses

    @property
    def job_id(self) -> str:
        """The name under which the workers know this attempt."""
        return self.assignment.decision.job

    def on_receipt(self, receipt: Receipt) -> None:
        """Report how the decoder got the prompt's KV. A later receipt replaces an earlier one."""
        self._generation.record_receipt(receipt)
        self._misses.on_receipt(self._generation.decoder_receipt, self.assignment.decision)
        self.assignment.revision.scheduler.prefilled(self.assignment.decision)

    def on_seen(self, seen: SeenPrompt) -> None:
        """Report what the decoder has made of the prompt. This comes before its receipt."""
        self._generation.record_seen(seen, self.assignment.decoder.info.block_tokens)

    def on_token(self) -> None:
        """Report that the decoder has made a token. Only the first needs reporting."""
        self._generation.record_token()


class EngineCall(Protocol):
    """One request in an engine's own terms. It keeps the answer so far between attempts."""

    generation: Generation
    can_resume: bool
    """Whether another attempt would go on where the last one stopped, and not start over."""
    held_bytes: int
    """About this much memory is taken until the request ends."""

    def run(self, attempt: Attempt) -> AsyncGenerator[list[AnswerChunk], None]:
        """Run one attempt, and yield, in batches, the chunks that can be sent before the end.

        It reports the decoder's receipt and first token to `attempt`. It raises EngineFailed if
        another decoder is worth trying, and ApiError if not. However it ends, no job is left.
        """

    def final_chunks(self) -> list[Json]:
        """Return the rest of the answer after a successful attempt. The last gets the receipt."""


class EngineClient(Protocol):
    """Translates the OpenAI API for one kind of engine. It neither places nor retries a call."""

    async def prepare(self, request: ApiRequest) -> EngineCall:
        """Check a request, and find out what its prompt is. Raises ApiError."""

    async def tokens_of(
        self, path: str, fields: Json, sharing: Prompt, headers: dict[str, str]
    ) -> list[int]:
        """Return the very tokens of a request to that route, for the controller, or ApiError."""

    async def list_models(self, headers: dict[str, str]) -> list[Json]:
        """Return the entries of `/v1/models`."""

    async def forward(self, request: ForwardedRequest) -> Response:
        """Answer a POST that needs no handoff, such as one for embeddings. Raises ApiError."""
