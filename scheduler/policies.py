"""The built-in policies, and finding one by name."""

import heapq
import itertools
import pkgutil
from collections.abc import Sequence
from importlib.metadata import entry_points

from kvfabric.base.errors import UsageError, describe
from kvfabric.scheduler.estimate import decode_time, estimate, prefill_terms, transfer_time
from kvfabric.scheduler.placement import Placement, Policy, Request, Worker

GROUP = "kvfabric.policies"
LOCAL_TOKENS = 256
"""The most that a decoder computes to skip a handoff, since its batch waits meanwhile."""
_SHORTLIST = 4


class Cost:
    """The lowest estimated time to first token. Ties go to the first id."""

    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        options = [self._best_pair(request, prefillers, decoders)] if prefillers else []
        if request.may_skip_handoff or not prefillers:
            options += self._best_alone(request, decoders, must=not prefillers)
        _, prefiller, decoder = min(options, key=lambda option: option[0])
        fetch = prefill_terms(request, prefiller or decoder)[2] > 0
        return Placement(prefiller.id if prefiller else None, decoder.id, fetch)

    def _best_pair(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> tuple[float, Worker | None, Worker]:
        """Linear in the workers: the best prefiller picks a decoder, which picks again."""
        terms = [prefill_terms(request, worker) for worker in prefillers]
        times = [queue + load + fetch + prefill for queue, load, fetch, prefill, _ in terms]
        shortlist = heapq.nsmallest(_SHORTLIST, range(len(times)), key=times.__getitem__)
        first, soonest = prefillers[shortlist[0]].id, times[shortlist[0]]
        decoder = min(
            decoders,
            key=lambda d: transfer_time(request, first, d, soonest) + decode_time(request, d),
        )
        ttft, _, best = min(
            (estimate(request, prefillers[at], decoder).ttft, rank, at)
            for rank, at in enumerate(shortlist)
        )
        return ttft, prefillers[best], decoder

    def _best_alone(
        self, request: Request, decoders: Sequence[Worker], *, must: bool
    ) -> list[tuple[float, Worker | None, Worker]]:
        needed = 0 if must else request.prompt_tokens - LOCAL_TOKENS
        options: list[tuple[float, Worker | None, Worker]] = []
        for decoder in decoders:
            if request.pooled.get(decoder.id, 0) >= needed or decoder.id in request.stored:
                alone = estimate(request, None, decoder, may_fetch=must)
                if alone.cached_tokens >= needed:
                    stall = 0.0 if must else alone.prefill * decoder.decoding
                    options.append((alone.ttft + stall, None, decoder))
        return options


class LeastLoaded:
    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        prefiller = min(prefillers, key=lambda each: each.queued_tokens, default=None)
        decoder = min(decoders, key=lambda each: (each.decoding, each.queued_tokens))
        return Placement(prefiller.id if prefiller else None, decoder.id)


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count()

    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        turn = next(self._turns)
        prefill = prefillers[turn % len(prefillers)].id if prefillers else None
        return Placement(prefill, decoders[turn % len(decoders)].id)


_BUILT_IN: dict[str, type[Policy]] = {
    "cost": Cost,
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
}


def policy_named(name: str) -> Policy:
    """A built-in one, an entry point of the group `kvfabric.policies`, or `module:Class`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    plugged_in = entry_points(group=GROUP)
    if name not in plugged_in.names and ":" not in name:
        known = ", ".join([*_BUILT_IN, *sorted(plugged_in.names)])
        raise UsageError(f"there is no policy {name!r}. Choose from: {known}, or module:Class.")
    try:
        kind = plugged_in[name].load() if name in plugged_in.names else pkgutil.resolve_name(name)
        policy: Policy = kind()
    except Exception as error:
        raise UsageError(f"the policy {name!r} failed to load: {describe(error)}") from error
    if not callable(getattr(policy, "place", None)):
        raise UsageError(f"the policy {name!r} has no method `place`.")
    return policy
