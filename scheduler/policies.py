"""The built-in policies, and finding one by name."""

import itertools
from collections.abc import Sequence

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.plug_ins import load_plug_in
from kvfabric.scheduler.estimate import decode_time, estimate, prefill_terms, transfer_time
from kvfabric.scheduler.placement import Placement, Policy, Request, Worker

GROUP = "kvfabric.policies"
LOCAL_TOKENS = 256
"""To skip a handoff a decoder computes at most this many tokens, since its batch must wait."""
_SHORTLIST = 4

_Option = tuple[float, Worker | None, Worker]
"""A possible placement is its cost in seconds, its prefiller and its decoder."""


class Cost:
    """Places each request where its estimated time to first token is lowest."""

    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        """Compare the best pair of workers with decoding alone. Ties go to the first id."""
        options = [self._best_pair(request, prefillers, decoders)] if prefillers else []
        if request.may_skip_handoff or not prefillers:
            options += self._without_handoff(request, decoders, is_forced=not prefillers)
        _, prefiller, decoder = min(options, key=lambda option: option[0])
        fetch_s = prefill_terms(request, prefiller or decoder)[2] if request.peer else 0
        return Placement(prefiller.id if prefiller else None, decoder.id, fetch_s > 0)

    def _best_pair(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> _Option:
        """Choose a pair without trying them all.

        The soonest prefiller picks the decoder, which then picks among the few soonest prefillers.
        """
        terms = [prefill_terms(request, worker) for worker in prefillers]
        times = [queue + load + fetch + prefill for queue, load, fetch, prefill, _ in terms]
        shortlist = sorted(range(len(times)), key=times.__getitem__)[:_SHORTLIST]
        soonest = prefillers[shortlist[0]].id
        prefilled_in = times[shortlist[0]]

        def time_after_prefill(decoder: Worker) -> float:
            transfer = transfer_time(request, soonest, decoder, prefilled_in)
            return transfer + decode_time(request, decoder)

        decoder = min(decoders, key=time_after_prefill)
        ttft, _, best = min(
            (times[at] + transfer_time(request, prefillers[at].id, decoder, times[at]), rank, at)
            for rank, at in enumerate(shortlist)
        )
        return ttft + decode_time(request, decoder), prefillers[best], decoder

    def _without_handoff(
        self, request: Request, decoders: Sequence[Worker], *, is_forced: bool
    ) -> list[_Option]:
        """List the decoders that could compute the prompt themselves, each with its cost.

        Unless the lack of prefillers forces it, a decoder must hold nearly all of the prompt, and
        the time for which its other requests stall counts against it.
        """
        needed = 0 if is_forced else request.prompt_tokens - LOCAL_TOKENS
        options: list[_Option] = []
        for decoder in decoders:
            if request.pooled.get(decoder.id, 0) >= needed or decoder.id in request.stored:
                alone = estimate(request, None, decoder, may_fetch=is_forced)
                if alone.cached_tokens >= needed:
                    stall = 0.0 if is_forced else alone.prefill * decoder.decoding
                    options.append((alone.ttft + stall, None, decoder))
        return options


class LeastLoaded:
    """Places each request on the least busy workers, whatever they have cached."""

    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        """Choose the shortest prefill queue, and the decoder with the fewest requests."""
        prefiller = min(prefillers, key=lambda each: each.queued_tokens, default=None)
        decoder = min(decoders, key=lambda each: (each.decoding, each.queued_tokens))
        return Placement(prefiller.id if prefiller else None, decoder.id)


class RoundRobin:
    """Takes each pool's workers in turn. It belongs to its `Scheduler`'s thread."""

    def __init__(self) -> None:
        self._turns = itertools.count()

    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        """Choose the next worker of each pool."""
        turn = next(self._turns)
        prefill = prefillers[turn % len(prefillers)].id if prefillers else None
        return Placement(prefill, decoders[turn % len(decoders)].id)


_BUILT_IN: dict[str, type[Policy]] = {
    "cost": Cost,
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
}


def policy_named(name: str) -> Policy:
    """Make a policy from a built-in name, an entry point of `GROUP`, or `module:Class`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    kind = load_plug_in("policy", GROUP, name, [*_BUILT_IN, "module:Class"])
    try:
        policy: Policy = kind()
    except Exception as error:
        raise UsageError(f"the policy {name!r} cannot be made: {describe(error)}") from error
    if not callable(getattr(policy, "place", None)):
        raise UsageError(f"the policy {name!r} has no method `place`.")
    return policy
