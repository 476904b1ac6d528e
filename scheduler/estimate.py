"""The time to a request's first token, term by term."""

from typing import NamedTuple

from kvfabric.scheduler.placement import Request, Worker
from kvfabric.scheduler.speeds import HANDOFF_S

UNSTREAMED_SHARE = 1 / 16
"""This part of a transfer, about its last layers, can only start when prefill has ended."""
DECODE_TOKENS = 4
"""One more sequence in a decode step costs as much as prefilling this many tokens."""
_TIE_BREAK_S = 1e-9
"""Where a larger batch is no slower, this still favours the smaller."""
_UNTRIED = float("inf")
"""A tier that has not been measured counts as this fast, so that it is tried."""


class Estimate(NamedTuple):
    """An estimate splits the time to first token into terms, in seconds.

    `load` is from the lower tiers, `fetch` from a peer, and `transfer` from prefiller to decoder.
    `cached_tokens` counts the prompt tokens that need no computing.
    """

    queue: float
    load: float
    fetch: float
    prefill: float
    cached_tokens: int
    transfer: float = 0.0
    decode: float = 0.0

    @property
    def ttft(self) -> float:
        """The time to first token, which is the sum of the terms."""
        return self.queue + self.load + self.fetch + self.prefill + self.transfer + self.decode


def prefill_terms(
    request: Request, worker: Worker, may_fetch: bool = True
) -> tuple[float, float, float, float, int]:
    """Return `queue`, `load`, `fetch`, `prefill` and `cached_tokens` of the worker's `Estimate`.

    A tier or a peer is used only where it beats recomputing. The result is a plain tuple because
    this runs for every prefill worker on every request.
    """
    rate = worker.prefill_rate
    load = fetch = 0.0
    cached = pooled = request.pooled.get(worker.id, 0)
    tiers = request.stored.get(worker.id)
    if tiers:
        for tier, tokens in tiers.items():
            seconds = (tokens - pooled) / worker.tier_rates.get(tier, _UNTRIED)
            if tokens > cached and seconds - load < (tokens - cached) / rate:
                cached = tokens
                load = seconds
    peer = request.peer
    if may_fetch and peer and peer.tokens > cached and peer.id != worker.id:
        size = (peer.tokens - cached) * worker.token_bytes
        link = worker.links.get(peer.id, request.untried_link)
        seconds = request.peer_load_s + HANDOFF_S + size / link
        if seconds < (peer.tokens - cached) / rate:
            cached = peer.tokens
            fetch = seconds
    queue = worker.queued_tokens / rate
    prefill = (request.prompt_tokens - cached) / rate
    if request.speeds:
        # The speeds know that a long prompt is slower, and the rate knows if this worker is.
        prefill = max(prefill, request.speeds.prefill_s(request.prompt_tokens, cached))
    return queue, load, fetch, prefill, cached


def transfer_time(request: Request, prefiller: str, decoder: Worker, prefilled_in: float) -> float:
    """Return the seconds of the transfer that remain when prefill ends, in `prefilled_in` s."""
    size = (request.prompt_tokens - request.pooled.get(decoder.id, 0)) * decoder.token_bytes
    bandwidth = decoder.links.get(prefiller, request.untried_link)
    last_layers = size * UNSTREAMED_SHARE / bandwidth
    backlog = (decoder.inbound_bytes + size) / bandwidth - prefilled_in
    return HANDOFF_S + (last_layers if last_layers > backlog else backlog)  # max() is slower


def decode_time(request: Request, decoder: Worker) -> float:
    """Return the seconds of the decoder's first step.

    Room that its pool lacks costs as much as recomputing what is pushed out.
    """
    lacking = request.prompt_tokens - decoder.free_tokens
    recomputing = lacking / request.usual_rate if lacking > 0 else 0.0
    if request.speeds:
        return recomputing + step_time(request, decoder) + decoder.decoding * _TIE_BREAK_S
    return recomputing + (decoder.decoding + 1) * DECODE_TOKENS / request.usual_rate


def step_time(request: Request, decoder: Worker) -> float:
    """Return the seconds between the decoder's tokens once the request has joined its batch."""
    assert request.speeds
    return decoder.step_s + request.prompt_tokens * request.speeds.decode_context_s


def estimate(
    request: Request, prefiller: Worker | None, decoder: Worker, may_fetch: bool = True
) -> Estimate:
    """Estimate one placement. With no `prefiller`, the decoder computes the prompt itself."""
    terms = prefill_terms(request, prefiller or decoder, may_fetch)
    transfer = transfer_time(request, prefiller.id, decoder, sum(terms[:4])) if prefiller else 0.0
    return Estimate(*terms, transfer, decode_time(request, decoder))
