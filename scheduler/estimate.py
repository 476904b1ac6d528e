"""The time to a request's first token, term by term."""

from typing import NamedTuple

from kvfabric.scheduler.placement import Request, Worker

HANDOFF_S = 0.002
"""The messages around a transfer."""
UNSTREAMED_SHARE = 1 / 16
"""The part of a transfer that can only start when prefill has ended: about its last layers."""
DECODE_TOKENS = 4
"""What one sequence adds to a decode step, in prompt tokens."""
_UNTRIED = float("inf")  # so that a tier without a measurement gets one


class Estimate(NamedTuple):
    """Seconds, and the tokens that need no computing."""

    queue: float
    load: float
    fetch: float
    prefill: float
    cached_tokens: int
    transfer: float = 0.0
    decode: float = 0.0

    @property
    def ttft(self) -> float:
        return self.queue + self.load + self.fetch + self.prefill + self.transfer + self.decode


def prefill_terms(
    request: Request, worker: Worker, may_fetch: bool = True
) -> tuple[float, float, float, float, int]:
    """An `Estimate`'s first five. A tier or a peer is used only where it beats recomputing."""
    rate, load, fetch = worker.prefill_rate, 0.0, 0.0
    have = pooled = request.pooled.get(worker.id, 0)
    if tiers := request.stored.get(worker.id):
        for tier, tokens in tiers.items():
            seconds = (tokens - pooled) / worker.tier_rates.get(tier, _UNTRIED)
            if tokens > have and seconds - load < (tokens - have) / rate:
                have, load = tokens, seconds
    if may_fetch and (peer := request.peer) and peer.tokens > have and peer.id != worker.id:
        size = (peer.tokens - have) * worker.token_bytes
        seconds = HANDOFF_S + size / worker.links.get(peer.id, request.untried_link)
        if seconds < (peer.tokens - have) / rate:
            have, fetch = peer.tokens, seconds
    return worker.queued_tokens / rate, load, fetch, (request.prompt_tokens - have) / rate, have


def transfer_time(request: Request, prefiller: str, decoder: Worker, prefilled_in: float) -> float:
    """The part that does not hide behind prefill."""
    size = (request.prompt_tokens - request.pooled.get(decoder.id, 0)) * decoder.token_bytes
    bandwidth = decoder.links.get(prefiller, request.untried_link)
    tail, late = size * UNSTREAMED_SHARE / bandwidth, (decoder.inbound_bytes + size) / bandwidth
    return HANDOFF_S + (tail if tail > late - prefilled_in else late - prefilled_in)


def decode_time(request: Request, decoder: Worker) -> float:
    """Its first step. Room that it lacks costs as much as recomputing what is pushed out."""
    lacking = request.prompt_tokens - decoder.free_tokens
    work = (decoder.decoding + 1) * DECODE_TOKENS + (lacking if lacking > 0 else 0)
    return work / request.usual_rate


def estimate(
    request: Request, prefiller: Worker | None, decoder: Worker, may_fetch: bool = True
) -> Estimate:
    terms = prefill_terms(request, prefiller or decoder, may_fetch)
    transfer = transfer_time(request, prefiller.id, decoder, sum(terms[:4])) if prefiller else 0.0
    return Estimate(*terms, transfer, decode_time(request, decoder))
