"""The attempt loop, with the real dispatcher and an engine client that follows a script."""

import asyncio
import time

import pytest

from kvfabric.control.records import FallbackCause, Receipt
from kvfabric.control.routing import Prompt
from kvfabric.router import flow
from kvfabric.router.budget import MemoryBudget
from kvfabric.router.errors import ApiError, EngineFailed, bad_request
from kvfabric.router.generation import Generation
from kvfabric.router.misses.ledger import Ledger
from kvfabric.router.placement import Dispatcher
from tests.router.workers import scheduler_of
from tests.support import until

TOKEN = "a token is made"
PAUSE_S = 0.1
CRASH = EngineFailed("it crashed")


class ScriptedCall:
    """An `EngineCall` with a list of steps for each attempt.

    A step is a chunk to yield, a receipt or TOKEN to report, seconds to wait, or an error to raise.
    """

    def __init__(self, *scripts, can_resume=True):
        self.generation = Generation("request", Prompt([1] * 100), 8, time.monotonic())
        self.can_resume = can_resume
        self.attempts = []
        self.is_running = False
        self._scripts = iter(scripts)

    @property
    def decoders(self):
        return [attempt.assignment.decoder.info.id for attempt in self.attempts]

    async def run(self, attempt):
        self.attempts.append(attempt)
        self.is_running = True
        try:
            for step in next(self._scripts):
                if step is TOKEN:
                    attempt.on_token()
                elif isinstance(step, Receipt):
                    attempt.on_receipt(step)
                elif isinstance(step, Exception):
                    raise step
                elif isinstance(step, float):
                    await asyncio.sleep(step)
                else:
                    yield [step]
        finally:
            self.is_running = False

    def final_chunks(self):
        details = {"cached_tokens": 99, "audio_tokens": 2}
        return [
            {"text": "end"},
            {"usage": {"prompt_tokens": 100, "prompt_tokens_details": details}},
        ]


@pytest.fixture
def generate(cluster):
    return lambda call: flow.generate(call, Dispatcher(cluster, Ledger(MemoryBudget(1 << 30))))


@pytest.fixture
def answer(generate):
    async def answer(call):
        return [chunk async for batch in generate(call) for chunk in batch]

    return answer


def booked_requests(cluster):
    return sum(worker.decoding for worker in scheduler_of(cluster).workers.values())


async def test_only_the_last_chunk_has_the_receipt_and_our_count_of_cached_tokens(join, answer):
    await join("prefill-0", "decode-0")
    receipt = Receipt("prefill-0", "decode-0", transfer_ms=1.23456, hits={"pool": 16, "disk": 32})
    *chunks, last = await answer(ScriptedCall([receipt, TOKEN, {"text": "a"}]))
    assert chunks == [{"text": "a"}, {"text": "end"}]
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 48, "audio_tokens": 2}
    expected = {"prefill": "prefill-0", "transfer_ms": 1.235, "retries": 0, "fallbacks": []}
    assert expected.items() <= last["kvfabric"].items()


async def test_a_retry_goes_to_another_decoder_and_shows_in_the_receipt(cluster, join, answer):
    await join("both-0", "both-1")
    second_receipt = Receipt(decode="second", retries=2)
    second_receipt.add_fallback(FallbackCause.SLOWER_LANE, "a slow lane")
    call = ScriptedCall(
        [Receipt(decode="first"), {"text": "a"}, CRASH], [second_receipt, {"text": "b"}]
    )
    *chunks, last = await answer(call)
    assert [chunk["text"] for chunk in chunks] == ["a", "b", "end"]
    assert sorted(call.decoders) == ["both-0", "both-1"]
    assert [attempt.job_id for attempt in call.attempts] == ["request/0", "request/1"]
    assert (last["kvfabric"]["decode"], last["kvfabric"]["retries"]) == ("second", 3)
    failure = f"{call.decoders[0]} failed: it crashed"
    assert last["kvfabric"]["fallbacks"] == [failure, "a slow lane"]
    assert last["kvfabric"]["fallback_causes"] == ["decoder_failed", "slower_lane"]
    assert booked_requests(cluster) == 0


async def test_no_decoder_is_tried_twice_while_one_is_untried(join, answer):
    await join("both-0", "both-1", "both-2")
    call = ScriptedCall([CRASH], [CRASH], [CRASH], [])
    await answer(call)
    assert sorted(call.decoders[:3]) == ["both-0", "both-1", "both-2"]
    assert call.decoders[3] != call.decoders[2]


async def test_the_only_decoder_is_not_tried_again(join, answer):
    await join("both-0")
    with pytest.raises(ApiError, match="both-0 failed: it crashed") as refusal:
        await answer(call := ScriptedCall([CRASH], []))
    assert (refusal.value.status, call.decoders) == (503, ["both-0"])


async def test_it_gives_up_after_five_attempts_and_names_every_cause(cluster, join, answer):
    await join("both-0", "both-1")
    call = ScriptedCall(*[[CRASH]] * 9)
    with pytest.raises(ApiError) as refusal:
        await answer(call)
    assert (refusal.value.status, len(call.attempts)) == (503, 5)
    assert str(refusal.value).count("it crashed") == 5
    assert (booked_requests(cluster), call.generation.was_served) == (0, False)


async def test_a_bad_request_is_not_retried(cluster, join, answer):
    await join("both-0", "both-1")
    call = ScriptedCall([bad_request("too long")], [])
    with pytest.raises(ApiError, match="too long"):
        await answer(call)
    assert (len(call.attempts), call.generation.retries, booked_requests(cluster)) == (1, 0, 0)


async def test_an_answer_that_cannot_resume_is_cut_off_once_it_has_begun(join, generate):
    await join("both-0", "both-1")
    call = ScriptedCall([CRASH], [{"text": "a"}, CRASH], [], can_resume=False)
    chunks = generate(call)
    assert await anext(chunks) == [{"text": "a"}]
    with pytest.raises(ApiError, match=r"cut off: both-\d failed: it crashed") as refusal:
        await anext(chunks)
    assert (refusal.value.status, len(call.attempts)) == (502, 2)


async def test_closing_the_answer_ends_its_attempt(cluster, join, generate):
    await join("both-0", "both-1")
    call = ScriptedCall([{"text": "a"}, {"text": "b"}])
    chunks = generate(call)
    await anext(chunks)
    assert (call.is_running, booked_requests(cluster)) == (True, 1)
    await chunks.aclose()
    assert (call.is_running, booked_requests(cluster), len(call.attempts)) == (False, 0, 1)


async def test_a_cancelled_wait_ends_its_attempt_and_is_no_failure(cluster, join, answer):
    await join("both-0", "both-1")
    call = ScriptedCall([3600.0], [])
    task = asyncio.create_task(answer(call))
    await until(lambda: call.is_running)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (call.is_running, booked_requests(cluster), call.generation.retries) == (False, 0, 0)


async def test_the_receipt_takes_the_transfer_off_the_schedulers_books(cluster, join, generate):
    await join("prefill-0", "decode-0")
    decoder = scheduler_of(cluster).workers["decode-0"]
    chunks = generate(ScriptedCall([{}, Receipt(), {}]))
    await anext(chunks)
    assert decoder.inbound_bytes == 100 * decoder.token_bytes
    await anext(chunks)
    assert (decoder.inbound_bytes, decoder.decoding) == (0, 1)
    await chunks.aclose()


async def test_ttft_runs_from_arrival_to_the_first_token(join, answer):
    await join("both-0")
    call = ScriptedCall([PAUSE_S, TOKEN, PAUSE_S, TOKEN])
    await answer(call)
    latency = time.monotonic() - call.generation.arrival_time
    assert PAUSE_S <= call.generation.ttft <= latency - PAUSE_S


async def test_without_a_report_of_a_token_ttft_is_unknown(join, answer):
    await join("both-0")
    await answer(call := ScriptedCall([Receipt()]))
    assert (call.generation.ttft, call.generation.was_served) == (None, True)


@pytest.mark.parametrize("can_resume", [True, False])
async def test_a_first_token_counts_only_if_the_retry_keeps_it(join, answer, can_resume):
    await join("both-0", "both-1")
    call = ScriptedCall([TOKEN, CRASH], [PAUSE_S, TOKEN], can_resume=can_resume)
    await answer(call)
    latency = time.monotonic() - call.generation.arrival_time
    is_from_first_attempt = call.generation.ttft <= latency - PAUSE_S
    assert is_from_first_attempt == can_resume
