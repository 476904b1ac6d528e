"""Running one request on built-in workers."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack

import msgspec

from kvfabric.control.messages import Decode, Failed, Output, Prefill, Sampling
from kvfabric.router.attempt import Attempt
from kvfabric.router.clients.builtin.formatter import Formatter
from kvfabric.router.errors import EngineFailed
from kvfabric.router.generation import Generation
from kvfabric.router.membership import Cluster, JobHandle
from kvfabric.router.schema import Json
from kvfabric.router.text import TextStream


class BuiltinCall:
    """The `EngineCall` of the built-in engine. The decoder sends a message for each token."""

    can_resume = True
    """The next decoder is always given the tokens so far."""

    def __init__(
        self,
        cluster: Cluster,
        generation: Generation,
        sampling: Sampling,
        text: TextStream,
        formatter: Formatter,
    ) -> None:
        self.generation = generation
        self._cluster = cluster
        self._sampling = sampling
        self._text = text
        self._formatter = formatter
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        """The text that each of the tokens added."""
        self._finish_reason: str | None = None

    async def run(self, attempt: Attempt) -> AsyncGenerator[Json, None]:
        """Collect the decoder's tokens. For a stream, yield a chunk for each but the last."""
        with ExitStack() as cleanup:
            decode_job = self._start_jobs(attempt, cleanup)
            while True:
                event = await decode_job.events.get()
                if isinstance(event, Failed):
                    raise EngineFailed(event.reason)
                if not isinstance(event, Output) or event.index != len(self._tokens):
                    raise EngineFailed("a token was lost on the way")
                if event.receipt is not None:
                    attempt.on_receipt(event.receipt)
                attempt.on_token()

                piece = self._text.push(event.token, last=event.finish is not None)
                self._tokens.append(event.token)
                self._pieces.append(piece)
                self._finish_reason = "stop" if self._text.stopped else event.finish
                if self._finish_reason is not None:
                    return
                if self._formatter.is_streamed:
                    yield self._formatter.chunk(piece, [event.token])

    def final_chunks(self) -> list[Json]:
        """Return the chunk of the last token, or the whole answer, with the usage."""
        return self._formatter.final_chunks(self._pieces, self._tokens, self._finish_reason)

    def _start_jobs(self, attempt: Attempt, cleanup: ExitStack) -> JobHandle:
        """Give each assigned worker its job until `cleanup` closes. Returns the decoder's."""
        assignment = attempt.assignment
        job_id = attempt.job_id
        prompt = self.generation.prompt

        prefix_ticket = None
        if assignment.peer is not None:
            # The last token is always computed, for its logits.
            prefix = msgspec.structs.replace(prompt, tokens=prompt.tokens[:-1])
            prefix_ticket = self._cluster.lend(assignment.peer, f"{job_id}/prefix", prefix, cleanup)

        # The worker that computes the prompt is the one that fetches the peer's prefix.
        if assignment.prefiller is None:
            decode = Decode(job_id, None, prompt, self._sampling, self._tokens, prefix_ticket)
        else:
            ticket = assignment.prefiller.info.ticket(job_id)
            prefill = Prefill(job_id, ticket, prompt, prefix_ticket)
            # Nobody watches this job. If it fails, the decoder finds out and recomputes.
            cleanup.enter_context(self._cluster.assign(assignment.prefiller, prefill))
            decode = Decode(job_id, ticket, prompt, self._sampling, self._tokens)
        return cleanup.enter_context(self._cluster.assign(assignment.decoder, decode))
