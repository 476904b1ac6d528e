"""Running one request on built-in workers."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack

import msgspec

from kvfabric.control.routing import Decode, Failed, Output, Prefill, Sampling
from kvfabric.router.api.schema import Json
from kvfabric.router.engines.builtin.formatter import Formatter
from kvfabric.router.engines.protocol import AnswerChunk, Attempt
from kvfabric.router.errors import EngineFailed
from kvfabric.router.generation import Generation
from kvfabric.router.text.stream import TextStream
from kvfabric.router.workers.members import JobEvent, JobHandle


class BuiltinCall:
    """The `EngineCall` of the built-in engine. The decoder sends a message for each token."""

    can_resume = True
    """The next decoder is always given the tokens so far."""
    held_bytes = 0

    def __init__(
        self,
        generation: Generation,
        sampling: Sampling,
        text: TextStream,
        formatter: Formatter,
    ) -> None:
        self.generation = generation
        self._sampling = sampling
        self._text = text
        self._formatter = formatter
        self._tokens: list[int] = []
        self._texts: list[str] = []
        """The text that each of the tokens added."""
        self._finish_reason: str | None = None

    async def run(self, attempt: Attempt) -> AsyncGenerator[list[AnswerChunk], None]:
        """Collect the decoder's tokens. For a stream, make a chunk for each but the last."""
        with ExitStack() as cleanup:
            events = self._start_jobs(attempt, cleanup).events
            chunks: list[AnswerChunk] = []
            while True:
                event = await events.get()
                is_next = isinstance(event, Output) and event.index == len(self._tokens)
                if isinstance(event, Output) and is_next:
                    chunks += self._take(event, attempt)
                is_over = not is_next or self._finish_reason is not None
                if chunks and (is_over or events.empty()):
                    yield chunks
                    chunks = []
                if not is_next:
                    raise _failure(event)
                if is_over:
                    return

    def _take(self, output: Output, attempt: Attempt) -> list[Json]:
        """Add a token to the answer, and return the chunk to stream for it, if there is one."""
        if output.receipt is not None:
            attempt.on_receipt(output.receipt)
        attempt.on_token()
        text = self._text.push(output.token, last=output.finish is not None)
        self._tokens.append(output.token)
        self._texts.append(text)
        self._finish_reason = "stop" if self._text.stopped else output.finish
        if self._finish_reason is not None or not self._formatter.is_streamed:
            return []
        return [self._formatter.chunk(text, [output.token])]

    def final_chunks(self) -> list[Json]:
        """Return the chunk of the last token, or the whole answer, with the usage."""
        return self._formatter.final_chunks(self._texts, self._tokens, self._finish_reason)

    def _start_jobs(self, attempt: Attempt, cleanup: ExitStack) -> JobHandle:
        """Give each assigned worker its job until `cleanup` closes. Returns the decoder's."""
        assignment = attempt.assignment
        job_id = attempt.job_id
        prompt, retention = self.generation.prompt, self.generation.retention

        prefix_ticket = None
        if assignment.peer is not None:
            # The last token is always computed, for its logits.
            prefix = msgspec.structs.replace(prompt, tokens=prompt.tokens[:-1])
            prefix_ticket = assignment.lend(job_id, prefix, cleanup)

        # The worker that computes the prompt is the one that fetches the peer's prefix.
        if assignment.prefiller is None:
            decode = Decode(job_id, None, prompt, self._sampling, self._tokens, prefix_ticket)
        else:
            ticket = assignment.prefiller.info.ticket(job_id)
            prefill = Prefill(job_id, ticket, prompt, prefix_ticket, retention)
            # Nobody watches this job. If it fails, the decoder finds out and recomputes.
            cleanup.enter_context(assignment.prefiller.assign(prefill))
            decode = Decode(job_id, ticket, prompt, self._sampling, self._tokens)
        decode = msgspec.structs.replace(decode, retention=retention)
        return cleanup.enter_context(assignment.decoder.assign(decode))


def _failure(event: JobEvent) -> EngineFailed:
    """Return what to raise for an event that is not the answer's next token."""
    return EngineFailed(
        event.reason if isinstance(event, Failed) else "a token was lost on the way"
    )
