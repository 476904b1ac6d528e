"""Running one request on vLLM workers."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack

import msgspec

from kvfabric.base.http import HttpClient, HttpError
from kvfabric.control.messages import Expect, Fetch, Receipt
from kvfabric.router.attempt import Attempt
from kvfabric.router.clients.protocol import AnswerChunk, ApiRequest
from kvfabric.router.clients.vllm.monitor import DecoderMonitor
from kvfabric.router.clients.vllm.relay import relay_for
from kvfabric.router.clients.vllm.unused_prefill import is_beam_search
from kvfabric.router.clients.vllm.upstream import check_status
from kvfabric.router.errors import EngineFailed
from kvfabric.router.generation import Generation
from kvfabric.router.membership import Cluster, JobHandle, Member
from kvfabric.router.schema import RESPONSES_PATH, Json

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_NOT_FOR_PREFILL = ("stream_options", "min_tokens", "best_of", "n", "background", "store")


class VllmCall:
    """The `EngineCall` of vLLM.

    The prefiller and the decoder get the HTTP request at the same time, so the KV streams during
    prefill. Each also gets an `Expect` job over ZeroMQ, through which it reports and is cancelled.
    """

    def __init__(
        self, cluster: Cluster, http: HttpClient, request: ApiRequest, generation: Generation
    ) -> None:
        self.generation = generation
        self._cluster = cluster
        self._http = http
        self._headers = request.headers
        self._is_beam_search = is_beam_search(request)
        self._relay = relay_for(request)

    @property
    def can_resume(self) -> bool:
        """Whether the answer is a stream that another decoder can continue."""
        return self._relay.can_resume

    async def run(self, attempt: Attempt) -> AsyncGenerator[AnswerChunk, None]:
        """Send the request to the assignment's workers, and relay the decoder's answer."""
        path, body = self._relay.begin_attempt()
        with ExitStack() as cleanup:
            decode_job, transfer_params = self._start_jobs(attempt, path, body, cleanup)
            stand_in = self._stand_in_receipt(attempt)
            monitor = cleanup.enter_context(DecoderMonitor(decode_job, attempt, stand_in))
            url = f"{attempt.assignment.decoder.info.url}{path}"
            headers = self._headers_for(attempt, attempt.assignment.decoder)
            with_params = body | {"kv_transfer_params": transfer_params}
            opening = self._http.open("POST", url, json=with_params, headers=headers)
            response = cleanup.enter_context(await monitor.guard(opening))
            if response.status >= 400:
                check_status(await monitor.guard(response.read_all()))

            try:
                while parts := await monitor.guard(self._relay.read(response)):
                    for part in parts:
                        for chunk in self._relay.push(part, attempt.on_token):
                            await monitor.wait_for_receipt()  # even the first may have a usage
                            yield chunk
            except EngineFailed:
                if self._relay.may_hide_refusal:  # Unstreamed, vLLM says what is wrong.
                    short = _one_token_body(path, body)
                    asking = self._http.request("POST", url, json=short, headers=headers)
                    check_status(await monitor.guard(asking))
                raise
            self._relay.check_complete()
            await monitor.wait_for_receipt()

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
            prefill_job = cleanup.enter_context(
                self._cluster.assign(assignment.prefiller, expect_prefill)
            )
            prefill_params = {"do_remote_decode": True, "kvfabric": for_computing}
            prefill_body = _one_token_body(path, body) | {"kv_transfer_params": prefill_params}
            prefill = asyncio.create_task(
                self._prefill(attempt, assignment.prefiller, path, prefill_body, prefill_job)
            )
            cleanup.callback(prefill.cancel)

            ticket = assignment.prefiller.info.ticket(attempt.job_id)
            expect = Expect(attempt.job_id, 0, is_prefiller=False)
            transfer_params = {"do_remote_prefill": True, "kvfabric": identity | {"ticket": ticket}}
        return cleanup.enter_context(
            self._cluster.assign(assignment.decoder, expect)
        ), transfer_params

    def _lend_prefix(self, attempt: Attempt, cleanup: ExitStack) -> Json:
        """Have the assignment's peer offer its prefix. Returns the parameters for fetching it."""
        assignment = attempt.assignment
        if assignment.peer is None or assignment.decision.peer is None:
            return {}
        if not self.generation.can_hand_off:  # the decoder would not take a prefix either
            return {}
        prompt = self.generation.prompt
        length = assignment.decision.peer.tokens + assignment.peer.info.scope.lookahead
        prefix = msgspec.structs.replace(prompt, tokens=prompt.tokens[:length])
        ticket = self._cluster.lend(assignment.peer, f"{attempt.job_id}/prefix", prefix, cleanup)
        return {"fetch": Fetch(ticket, len(prefix.tokens))}

    async def _prefill(
        self, attempt: Attempt, prefiller: Member, path: str, body: Json, job: JobHandle
    ) -> None:
        """Send the prefiller its request.

        If that fails, cancelling the job revokes its lease, so the decoder recomputes at once.
        """
        url = f"{prefiller.info.url}{path}"
        headers = self._headers_for(attempt, prefiller)
        try:
            response = await self._http.request("POST", url, json=body, headers=headers)
        except HttpError:
            job.cancel()
        else:
            if response.status >= 400:
                job.cancel()

    def _headers_for(self, attempt: Attempt, worker: Member) -> dict[str, str]:
        """vLLM logs the request under the job's id, unless the client gave an id of its own."""
        return {"x-request-id": attempt.job_id, **self._headers, **worker.info.headers}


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
