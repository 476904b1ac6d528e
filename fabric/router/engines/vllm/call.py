"""Running one request on vLLM workers."""

import contextlib
from collections.abc import AsyncGenerator
from contextlib import ExitStack

import msgspec

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Expect, Fetch
from kvfabric.router.api.schema import RESPONSES_PATH, Json
from kvfabric.router.engines.protocol import AnswerChunk, ApiRequest, Attempt
from kvfabric.router.engines.vllm.monitor import DecoderMonitor
from kvfabric.router.engines.vllm.relay import relay_for
from kvfabric.router.engines.vllm.unused_prefill import is_beam_search
from kvfabric.router.engines.vllm.upstream import check_status
from kvfabric.router.errors import EngineFailed
from kvfabric.router.generation import Generation
from kvfabric.router.http.client import HttpClient, HttpError, StreamingResponse
from kvfabric.router.workers.members import JobHandle, Member

_PREFILL_ANSWER_S = 0.25
"""A prefiller's answer may come just after the decoder's. Waiting for it saves a connection."""
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_NOT_FOR_PREFILL = ("stream_options", "min_tokens", "best_of", "n", "background", "store")


class VllmCall:
    """The `EngineCall` of vLLM.

    The prefiller and the decoder get the HTTP request at the same time, so the KV streams during
    prefill. Each also gets an `Expect` job over ZeroMQ, through which it reports and is cancelled.
    """

    def __init__(self, http: HttpClient, request: ApiRequest, generation: Generation) -> None:
        self.generation = generation
        self._http = http
        self._headers = request.headers
        self._is_beam_search = is_beam_search(request)
        self._relay = relay_for(request)
        self.can_resume = self._relay.can_resume

    async def run(self, attempt: Attempt) -> AsyncGenerator[list[AnswerChunk], None]:
        """Send the request to the assignment's workers, and relay the decoder's answer."""
        relay = self._relay
        path, body = relay.begin_attempt()
        body = _with_prompt_encoded(body)
        with ExitStack() as cleanup:
            decode_job, transfer_params = self._start_jobs(attempt, path, body, cleanup)
            monitor = DecoderMonitor(decode_job, attempt, self._stand_in_receipt(attempt))
            with_params = body | {"kv_transfer_params": transfer_params}
            decoding = self._post(attempt, attempt.assignment.decoder, path, with_params)
            response = cleanup.enter_context(monitor.watch(decoding))
            response.shortcut = relay.shortcut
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
        response = self._post(
            attempt, attempt.assignment.decoder, path, _one_token_body(path, body)
        )
        with monitor.watch(response), contextlib.suppress(HttpError):
            check_status(await response.read_all(), attempt.assignment.decoder.info.url)

    def final_chunks(self) -> list[Json]:
        """Return what the relay held back for the receipt."""
        return self._relay.final_chunks()

    def _stand_in_receipt(self, attempt: Attempt) -> Receipt | None:
        """Return the receipt of a beam search, whose steps the decoder cannot tell as this job."""
        if not self._is_beam_search:
            return None
        prompt_tokens = len(self.generation.prompt.tokens)
        return Receipt(decode=attempt.assignment.decoder.info.id, recomputed_tokens=prompt_tokens)

    def _start_jobs(
        self, attempt: Attempt, path: str, body: Json, cleanup: ExitStack
    ) -> tuple[JobHandle, Json]:
        """Start everything but the decoder's HTTP request, until `cleanup` closes.

        Returns the decoder's job, and the `kv_transfer_params` for its request.
        """
        assignment = attempt.assignment
        prompt = self.generation.prompt
        identity: Json = {"job": attempt.job_id, "scope": prompt.folded_fields()}
        if self._relay.answered_tokens:
            identity["answered"] = self._relay.answered_tokens
        # The worker that computes the prompt is the one that fetches the peer's prefix.
        for_computing = identity | self._lend_prefix(attempt, cleanup)
        tokens_to_compute = len(prompt.tokens) - assignment.decision.estimate.cached_tokens

        if assignment.prefiller is None:
            expect = Expect(attempt.job_id, tokens_to_compute, is_prefiller=False)
            transfer_params: Json = {"kvfabric": for_computing}
        else:
            expect_prefill = Expect(attempt.job_id, tokens_to_compute, is_prefiller=True)
            prefill_job = cleanup.enter_context(assignment.prefiller.assign(expect_prefill))
            prefill_params = {"do_remote_decode": True, "kvfabric": for_computing}
            prefill_body = _one_token_body(path, body) | {"kv_transfer_params": prefill_params}
            prefill = self._post(attempt, assignment.prefiller, path, prefill_body)
            _follow_prefill(prefill, prefill_job, cleanup)

            ticket = assignment.prefiller.info.ticket(attempt.job_id)
            expect = Expect(attempt.job_id, 0, is_prefiller=False)
            transfer_params = {"do_remote_prefill": True, "kvfabric": identity | {"ticket": ticket}}
        return cleanup.enter_context(assignment.decoder.assign(expect)), transfer_params

    def _lend_prefix(self, attempt: Attempt, cleanup: ExitStack) -> Json:
        """Have the assignment's peer offer its prefix. Returns the parameters for fetching it."""
        assignment = attempt.assignment
        if assignment.peer is None or assignment.decision.peer is None:
            return {}
        if not self.generation.can_hand_off:  # the decoder would not take a prefix either
            return {}
        prompt = self.generation.prompt
        length = assignment.decision.peer.tokens + assignment.peer.info.scope.lookahead
        prefix = msgspec.structs.replace(prompt, tokens=list(prompt.tokens[:length]))
        spare_from = assignment.decision.spare_from
        ticket = assignment.peer.lend(f"{attempt.job_id}/prefix", prefix, cleanup, spare_from)
        return {"fetch": Fetch(ticket, len(prefix.tokens))}


def _follow_prefill(response: StreamingResponse, job: JobHandle, cleanup: ExitStack) -> None:
    """Nobody reads the prefiller's answer.

    If its request fails, cancelling the job revokes its lease, so the decoder recomputes at once.
    """

    def on_end() -> None:
        if response.failure is not None or response.status >= 400:
            job.cancel()

    def on_exit(_type: object, error: BaseException | None, _traceback: object) -> None:
        response.on_end = None
        if error is None:
            response.limit(_PREFILL_ANSWER_S)
        else:
            response.abort()

    response.on_end = on_end
    cleanup.push(on_exit)
    if response.failure is not None:
        job.cancel()


def _with_prompt_encoded(body: Json) -> Json:
    """Encode the bulk of a request once for both workers."""
    bulk = (name for name in ("prompt", "messages", "input") if name in body)
    return body | {name: msgspec.Raw(msgspec.json.encode(body[name])) for name in bulk}


def _one_token_body(path: str, body: Json) -> Json:
    """Turn the client's request into one for the same prompt and a single token."""
    prefill = {name: value for name, value in body.items() if name not in _NOT_FOR_PREFILL}
    if path == RESPONSES_PATH:
        prefill |= {"max_output_tokens": 1, "store": False}
    else:
        prefill["max_tokens"] = 1
    for name in _LENGTH_FIELDS:
        if name in body:
            prefill[name] = 1
    prefill["stream"] = False
    return prefill
