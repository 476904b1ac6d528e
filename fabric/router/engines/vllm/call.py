"""Running one request on vLLM workers."""

import contextlib
from collections.abc import AsyncGenerator
from contextlib import ExitStack

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Expect, Fetch
from kvfabric.router.api.schema import RESPONSES_PATH, Json
from kvfabric.router.engines.protocol import AnswerChunk, ApiRequest, Attempt
from kvfabric.router.engines.vllm.fields import one_token_body
from kvfabric.router.engines.vllm.monitor import DecoderMonitor
from kvfabric.router.engines.vllm.reading import PromptReader, Shape
from kvfabric.router.engines.vllm.relay import relay_for
from kvfabric.router.engines.vllm.stored_responses import with_response_id
from kvfabric.router.engines.vllm.unused_prefill import is_beam_search
from kvfabric.router.engines.vllm.upstream import check_status
from kvfabric.router.errors import EngineFailed
from kvfabric.router.generation import Generation
from kvfabric.router.http.client import HttpClient, HttpError, StreamingResponse
from kvfabric.router.workers.members import JobHandle, Member

_PREFILL_ANSWER_S = 0.25
"""A prefiller's answer may come just after the decoder's. Waiting for it saves a connection."""


class VllmCall:
    """The `EngineCall` of vLLM.

    The prefiller and the decoder get the HTTP request at the same time, so the KV streams during
    prefill. Each also gets an `Expect` job over ZeroMQ, through which it reports and is cancelled.
    """

    held_bytes = 0

    def __init__(
        self,
        http: HttpClient,
        reader: PromptReader,
        request: ApiRequest,
        generation: Generation,
        shape: Shape,
    ) -> None:
        self.generation = generation
        self._http = http
        self._reader = reader
        self._request = request
        self._shape = shape
        self._headers = request.headers
        self._is_beam_search = is_beam_search(request)
        self._relay = relay_for(request)
        self.can_resume = self._relay.can_resume

    async def run(self, attempt: Attempt) -> AsyncGenerator[list[AnswerChunk], None]:
        """Send the request to the assignment's workers, and relay the decoder's answer."""
        relay = self._relay
        path, body = relay.begin_attempt()
        if attempt.assignment.peer is not None and not self.generation.is_exact:
            # A peer's prefix is taken only if each of its tokens is the prompt's.
            block_tokens = attempt.assignment.decoder.info.block_tokens
            await self._reader.make_exact(self._request, self.generation, self._shape, block_tokens)
        if path == RESPONSES_PATH:
            body = with_response_id(body, self.generation, attempt.assignment.decoder)
        with ExitStack() as cleanup:
            decode_job, transfer_params = self._start_jobs(attempt, path, body, cleanup)
            stand_in, is_single = self._stand_in_receipt(attempt), self._shape.is_single
            monitor = DecoderMonitor(decode_job, attempt, stand_in, is_single=is_single)
            with_params = body | {"kv_transfer_params": transfer_params}
            decoding = self._post(attempt, attempt.assignment.decoder, path, with_params)
            response = cleanup.enter_context(monitor.watch(decoding))
            relay.attach(response)
            try:
                if await response.wait_for_status() >= 400:
                    check_status(await response.read_all(), attempt.assignment.decoder.info.url)
                while chunks := await relay.next_chunks(response, attempt.on_token):
                    if not monitor.has_receipt:  # Even the first chunk may have a usage.
                        await monitor.wait_for_receipt()
                    yield chunks
            except (HttpError, EngineFailed) as error:
                if relay.may_hide_refusal:  # Unstreamed, vLLM says what is wrong.
                    await self._check_unstreamed(attempt, monitor, path, body)
                raise monitor.failure(error) from None
            relay.check_complete()
            if not monitor.has_receipt:
                await monitor.wait_for_receipt()

    def _post(self, attempt: Attempt, worker: Member, path: str, body: Json) -> StreamingResponse:
        """vLLM logs the request under the job's id, unless the client gave an id of its own."""
        headers = {"x-request-id": attempt.job_id, **self._headers, **worker.info.headers}
        return self._http.send("POST", f"{worker.info.url}{path}", json=body, headers=headers)

    async def _check_unstreamed(
        self, attempt: Attempt, monitor: DecoderMonitor, path: str, body: Json
    ) -> None:
        response = self._post(attempt, attempt.assignment.decoder, path, one_token_body(path, body))
        with monitor.watch(response), contextlib.suppress(HttpError):
            check_status(await response.read_all(), attempt.assignment.decoder.info.url)

    def final_chunks(self) -> list[Json]:
        """Return what the relay held back for the receipt."""
        return self._relay.final_chunks()

    def _stand_in_receipt(self, attempt: Attempt) -> Receipt | None:
        """Return the receipt of a beam search, whose steps the decoder cannot tell as this job."""
        if not self._is_beam_search:
            return None
        prompt_tokens = self.generation.prompt_tokens
        return Receipt(decode=attempt.assignment.decoder.info.id, recomputed_tokens=prompt_tokens)

    def _start_jobs(
        self, attempt: Attempt, path: str, body: Json, cleanup: ExitStack
    ) -> tuple[JobHandle, Json]:
        """Start everything but the decoder's HTTP request, until `cleanup` closes.

        Returns the decoder's job, and the `kv_transfer_params` for its request.
        """
        assignment = attempt.assignment
        generation = self.generation
        identity: Json = {"job": attempt.job_id, "scope": generation.prompt.folded_fields()}
        if generation.retention is not None:
            identity["retention"] = generation.retention
        if self._relay.answered_tokens:
            identity["answered"] = self._relay.answered_tokens
        # The worker that computes the prompt is the one that fetches the peer's prefix.
        for_computing = identity | self._lend_prefix(attempt, cleanup)
        cached_tokens = assignment.decision.estimate.cached_tokens
        tokens_to_compute = max(generation.prompt_tokens - cached_tokens, 0)
        pages = [page.digest for page in generation.prefixes.tokens.pages]

        if assignment.prefiller is None:
            expect = Expect(attempt.job_id, tokens_to_compute, is_prefiller=False, expected=pages)
            transfer_params: Json = {"kvfabric": for_computing}
        else:
            expect_prefill = Expect(attempt.job_id, tokens_to_compute, is_prefiller=True)
            prefill_job = cleanup.enter_context(assignment.prefiller.assign(expect_prefill))
            prefill_params = {"do_remote_decode": True, "kvfabric": for_computing}
            prefill_body = one_token_body(path, body) | {"kv_transfer_params": prefill_params}
            prefill = self._post(attempt, assignment.prefiller, path, prefill_body)
            cleanup.enter_context(_PrefillFollower(prefill, prefill_job, generation))

            ticket = assignment.prefiller.info.ticket(attempt.job_id)
            expect = Expect(attempt.job_id, 0, is_prefiller=False, expected=pages)
            transfer_params = {"do_remote_prefill": True, "kvfabric": identity | {"ticket": ticket}}
        return cleanup.enter_context(assignment.decoder.assign(expect)), transfer_params

    def _lend_prefix(self, attempt: Attempt, cleanup: ExitStack) -> Json:
        """Have the assignment's peer offer its prefix. Returns the parameters for fetching it."""
        assignment = attempt.assignment
        if assignment.peer is None or assignment.decision.peer is None:
            return {}
        if not self.generation.is_exact:
            return {}
        length = assignment.decision.peer.tokens + assignment.peer.info.scope.lookahead
        prefix = self.generation.prefixes.prompt(min(length, self.generation.prompt_tokens))
        ticket = assignment.lend(attempt.job_id, prefix, cleanup)
        return {"fetch": Fetch(ticket, len(prefix.tokens))}


class _PrefillFollower:
    """Nobody reads the prefiller's answer.

    If its request fails, cancelling the job revokes its lease, so the decoder recomputes at once.
    """

    def __init__(self, response: StreamingResponse, job: JobHandle, generation: Generation) -> None:
        self._response = response
        self._job = job
        self._generation = generation

    def __enter__(self) -> None:
        self._response.on_end = self._cancel_if_failed
        self._cancel_if_failed()

    def _cancel_if_failed(self) -> None:
        if self._response.failure is not None or self._response.status >= 400:
            self._job.cancel()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._response.on_end = None
        if error is not None:
            self._response.abort()
            return
        self._response.limit(_PREFILL_ANSWER_S)
        if self._generation.decoder_receipt.transferred_tokens:  # Reading the offer has ended it.
            self._job.forget()
