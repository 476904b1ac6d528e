"""Where one prompt's KV comes from, and the receipt that says so.

The order is the same for every engine: its own pool, then the prefill worker or else a peer that
lends a prefix, then the cache's tiers. What is left is computed.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.event_loop import EventLoop, until_done
from kvfabric.cache.load import Found, Loading, PrefillCost
from kvfabric.cache.service.peers import Borrower
from kvfabric.cache.service.worker_cache import WorkerCache
from kvfabric.control.handoff import Terms
from kvfabric.control.records import FallbackCause, Receipt, Ticket
from kvfabric.control.routing import Fetch
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.load import KVLoad
from kvfabric.handoff.tickets import stated_terms
from kvfabric.kv.keys import Scope, prompt_key
from kvfabric.scheduler.scheduler import PEER, POOL
from kvfabric.worker.peer_port import PeerPorts

log = logging.getLogger(__name__)

MOST_STALE_SEARCHES = 4
"""A prefix that keeps changing in the tiers holds its request back only this many times."""
SEARCHES_A_TURN = 32
SEARCHED_TOKENS_A_TURN = 1 << 20
"""A turn of the loop begins only so many searches, of so many tokens: each takes milliseconds."""


class RemoteSource(NamedTuple):
    """Another worker offers these tokens. `load` holds its lease, and has no blocks yet."""

    tokens: range
    load: KVLoad
    ticket: bytes
    key: bytes


class FailedSource(NamedTuple):
    """A prefill worker's tokens will not come, and the engine may not recompute them."""

    tokens: range
    failure: str


class TierSource(NamedTuple):
    """A cache holds these tokens: this host's, or one that lends them."""

    tokens: range
    loading: Loading


Source = RemoteSource | FailedSource | TierSource


class Named(NamedTuple):
    """Says which peer port has the ticket to a prompt's first `tokens`, or to some of them."""

    address: str
    tokens: int
    offer: str | None = None
    """The name of a prefill worker's offer."""


class Services(NamedTuple):
    """The parts of a worker that its requests use. Any thread may use them as a request does."""

    worker_id: str
    loop: EventLoop
    agent: KVAgent
    cache: WorkerCache
    borrower: Borrower
    peer_ports: PeerPorts
    prefill_cost: Callable[[], PrefillCost]
    """Only the worker's loop may call this."""
    on_transfer: Callable[[Receipt, bool], None]
    """Gets the receipt of each load from another worker, and whether the load failed."""


_Referred = RemoteSource | Fetch | str
"""What a named worker's ticket has come to, or why there is none."""


class _TierSearch(NamedTuple):
    first_chunk: int
    result: "Future[Found]"


class KVRequest:
    """Chooses the sources of one prompt's KV. It belongs to the thread that schedules the prompt.

    The engine calls `next_source`, loads what it is given, and answers with `record_loaded` or
    `record_failure`, until there is no source left. Then it calls `begin_computing`.

    Making a request already asks the `prefiller`, or a `peer` that lends from its pool, for its
    lease. Tiers, and a peer's, are asked for the first `loadable_tokens`. Unless it
    `may_recompute`, a handoff that has failed stays the request's source, so that the engine's own
    policy ends the request. A prefiller's offer is checked against `handoff_scope`, if that differs
    from the `scope` of what is cached. A worker that is only `Named` is first asked for a ticket.
    """

    def __init__(
        self,
        services: Services,
        name: str,
        scope: Scope,
        tokens: Sequence[int],
        loadable_tokens: int,
        *,
        prefiller: Fetch | Named | None = None,
        peer: Fetch | Named | None = None,
        may_recompute: bool = True,
        handoff_scope: Scope | None = None,
    ) -> None:
        self._services = services
        self.name = name
        self._scope = scope
        self._tokens = tokens
        self._loadable_tokens = loadable_tokens
        self.is_handoff = prefiller is not None
        self._may_recompute = may_recompute
        self._remote: RemoteSource | None = None
        self._finished_prefill: Terms | None = None
        """Set if the prefiller's ticket states that it has finished this very prompt."""
        self._search: _TierSearch | None = None
        self._stale_searches = 0
        self._may_use_tiers = bool(services.cache.tiers)
        self._handoff = Receipt()
        self._hits: Counter[str] = Counter()
        self._own = Receipt()
        """The fallbacks of all sources."""
        self._cached = 0
        self._miss: str | None = None
        self.shared_tokens = 0
        """The tiers' chunks of the prompt reach this far, with or without a checkpoint there."""
        self._lender: Fetch | None = None
        """A peer whose tiers are still to be searched or loaded."""
        self._offered_scope = handoff_scope if prefiller and handoff_scope else scope
        self._named: Named | None = None
        self._referral: Future[_Referred] | None = None
        other = prefiller or peer
        if isinstance(other, Fetch):
            self._take_on(self._open(other))
        elif other is not None:
            self._named = other
            if prefiller:  # A peer is asked later, when it is known what the pool lacks.
                self._referral = self._begin_referral(other, 0)

    # ---- another worker's ticket ----

    def _open(self, fetch: Fetch) -> RemoteSource | Fetch:
        """Ask for the lease of an offer. Tiers have none. Any thread may call this."""
        if fetch.ticket.is_of_a_cache and not self.is_handoff:
            return fetch
        ticket = fetch.ticket.encode()
        key = prompt_key(self._offered_scope.root(), self._tokens, fetch.tokens)
        load = self._services.agent.load(ticket, key=key)
        return RemoteSource(range(fetch.tokens), load, ticket, key)

    def _take_on(self, opened: RemoteSource | Fetch) -> None:
        if isinstance(opened, Fetch):
            self._lender = opened
            return
        self._remote = opened
        if self.is_handoff:
            ticket = Ticket.decode(opened.ticket)
            self._handoff.prefill = ticket.producer
            stated = stated_terms(ticket, opened.key)
            if stated and stated.tokens == opened.tokens.stop:
                self._finished_prefill = stated

    def _begin_referral(self, named: Named, cached: int) -> "Future[_Referred]":
        result = Future[_Referred]()

        async def get() -> None:
            result.set_result(await self._get_referral(named, cached))

        self._services.loop.spawn(get())
        return result

    async def _get_referral(self, named: Named, cached: int) -> _Referred:
        """It opens the ticket at once, as the lease would lapse while the request is queued."""
        ports, (address, tokens, offer) = self._services.peer_ports, named
        try:
            if offer is not None:
                ticket = await ports.offer(address, offer)
            else:
                tokens = min(tokens, self._loadable_tokens + self._scope.lookahead)
                ticket = await ports.prefix(address, self._scope, self._tokens, tokens, cached)
            if ticket is not None:
                return self._open(Fetch(ticket, tokens))
            cause = "it no longer holds the prefix"
        except Exception as error:  # On the engine's thread it would end every request.
            cause = describe(error)
        return f"{self._services.worker_id} cannot read from {address}: {cause}"

    def _ask_named(self, cached: int) -> "FailedSource | Future[Any] | None":
        named = self._named
        if named is None or cached >= min(named.tokens, self._loadable_tokens):
            return None
        if self._referral is None:
            self._referral = self._begin_referral(named, cached)
        if not self._referral.done():
            return self._referral
        outcome = self._referral.result()
        if isinstance(outcome, str):
            return self._fail_remote(range(cached, named.tokens), outcome)
        self._named = self._referral = None
        self._take_on(outcome)
        return None

    # ---- choosing ----

    def next_source(self, cached: int) -> "Source | Future[Any] | None":
        """Say where to load from, now that the pool has `cached` tokens. None means: compute.

        This never blocks. A future means that the answer is not known yet: ask again once it is
        done. No blocks need to be set aside until then, however long a prefill worker's queue is.
        A finished prefill is a source at once. The load into the blocks checks its offer.
        """
        return self._ask_named(cached) or self._ask_remote(cached) or self._ask_tiers(cached)

    async def wait_for_source(self, cached: int) -> Source | None:
        """Do what `next_source` does, for an engine that runs on an event loop."""
        while isinstance(source := self.next_source(cached), Future):
            await until_done(source)
        return source

    async def wait_for_offer(self) -> None:
        """Wait until the other worker, if there is one, has made its offer or has failed."""
        if self._remote is not None:
            await until_done(self._remote.load.offered)

    @property
    def may_load(self) -> bool:
        """True if `next_source` might yet give a source."""
        has_whole_chunk = self._loadable_tokens >= self._services.cache.form.chunk_tokens
        return self.awaits_another_worker or (self._may_use_tiers and has_whole_chunk)

    @property
    def awaits_another_worker(self) -> bool:
        """True until the load from a prefill worker or a peer has ended."""
        return any(each is not None for each in (self._named, self._remote, self._lender))

    def awaited_offer(self, cached: int) -> "Future[Any] | None":
        """Return what `next_source` would wait for with that many tokens cached, and with fewer."""
        if self._named is not None and cached < self._named.tokens:
            return self._referral
        remote = self._remote
        if remote is None or cached >= remote.tokens.stop or self._finished_prefill is not None:
            return None
        return remote.load.offered

    def _ask_remote(self, cached: int) -> "RemoteSource | FailedSource | Future[Any] | None":
        remote = self._remote
        if remote is None or cached >= remote.tokens.stop:
            return None
        wanted = remote._replace(tokens=range(cached, remote.tokens.stop))
        offered = remote.load.offered
        if remote.load.done():
            return self._fail_remote(wanted.tokens, _error_of(remote.load))
        if self._finished_prefill is not None:
            return wanted
        if not offered.done() or offered.exception():
            return offered
        if self.is_handoff:
            return wanted
        lent = range(cached, min(remote.tokens.stop, offered.result().tokens))
        return remote._replace(tokens=lent) if lent else None

    def _fail_remote(self, tokens: range, cause: str) -> FailedSource | None:
        source = FailedSource(tokens, cause)
        if self.is_handoff and not self._may_recompute:
            return source
        self.record_failure(source, cause)
        return None

    def _ask_tiers(self, cached: int) -> "TierSource | Future[Any] | None":
        chunk_tokens = self._services.cache.form.chunk_tokens
        first_chunk = cached // chunk_tokens
        has_more = first_chunk < self._loadable_tokens // chunk_tokens
        if not (has_more and (self._may_use_tiers or self._lender)):
            return None
        search = self._search
        # The pool may have lost blocks since an earlier search.
        if search is None or first_chunk < search.first_chunk:
            return self._begin_search(first_chunk, cached)
        if not search.result.done():
            return search.result
        found = search.result.result()
        if found.is_stale and self._stale_searches < MOST_STALE_SEARCHES:
            self._stale_searches += 1
            return self._begin_search(first_chunk, cached)
        if self._lender and found.loading is None:
            cause = next(iter(found.faults), "it no longer holds the prefix")
            self._settle_loan(Receipt(), None if found.is_declined else cause)
            return self._ask_tiers(cached)
        for fault in found.faults:
            self._own.add_fallback(FallbackCause.TIER_FAILED, fault)
        self._miss = "declined" if found.is_declined else None
        self.shared_tokens = found.shared_tokens
        loading = found.loading
        if loading is None or loading.stop <= cached:
            return None
        return TierSource(range(cached, loading.stop), loading)

    def _begin_search(self, first_chunk: int, cached: int) -> "Future[Found]":
        self._drop_search()
        loop, result = self._services.loop, Future[Found]()
        if self._lender and cached >= self._lender.tokens:  # The pool has gained as much.
            self._lender = None
        lender = self._lender

        async def search() -> None:
            if result.set_running_or_notify_cancel():
                result.set_result(await self._find(cached, lender))

        share = 1 / SEARCHES_A_TURN + len(self._tokens) / SEARCHED_TOKENS_A_TURN
        loop.post_in_turn(share, lambda: loop.create_task(search()))
        self._search = _TierSearch(first_chunk, result)
        return result

    def _drop_search(self) -> None:
        if self._search is not None:
            self._search.result.cancel()  # If it has not begun, it never does.
            self._search = None

    async def _find(self, cached: int, lender: Fetch | None) -> Found:
        services = self._services
        try:
            tokens, loadable = self._tokens, self._loadable_tokens
            # A long prompt is copied only if the cut may take a chunk off it. A lender's may be
            # smaller than ours.
            size = 1 if lender else services.cache.form.chunk_tokens
            if self._scope.named_tokens(len(tokens), size) > loadable:
                tokens = tokens[: loadable + self._scope.lookahead]
            find = partial(services.borrower.find, lender.ticket) if lender else services.cache.find
            return await find(self._scope, tokens, cached, services.prefill_cost())
        except Exception as error:  # On the engine's thread it would end every request.
            log.exception("%s: the search of the tiers failed", self.name)
            return Found(faults=[f"the search of the tiers failed: {describe(error)}"])

    # ---- reporting ----

    def record_loaded(self, source: Source, receipts: Sequence[Receipt] = ()) -> None:
        """Record that a source's tokens are in the pool. A remote one has each rank's receipt."""
        assert not isinstance(source, FailedSource)
        if isinstance(source, TierSource):
            for fault in source.loading.faults:
                self._own.add_fallback(FallbackCause.TIER_FAILED, fault)
            if self._lender is None:
                self._give_up_on_tiers()
            else:
                receipt = _sum_of(receipts, Receipt())
                receipt.transferred_tokens = len(source.tokens)
                self._settle_loan(receipt, None)
            self._hits += source.loading.tokens_by_tier(source.tokens.start)
            return
        receipt = _sum_of(receipts, source.load.receipt)
        receipt.transferred_tokens = len(source.tokens)
        if self.is_handoff:
            # The ranks may have ended a finished prefill's lease before `load` got the offer.
            offer, stated = source.load.offered, self._finished_prefill
            has_offer = offer.done() and offer.exception() is None
            origin = _decode_origin(
                (offer.result() if has_offer or not stated else stated).metadata
            )
            receipt.hits = dict(origin.hits)
            receipt.add_fallbacks_of(origin)
            receipt.miss = origin.miss
        else:
            self._hits[PEER] += len(source.tokens)
        self._settle_remote(receipt, failed=False)

    def record_failure(self, source: Source, cause: str, receipts: Sequence[Receipt] = ()) -> None:
        """Record that a source's tokens did not arrive."""
        if isinstance(source, TierSource) and self._lender is not None:
            return self._settle_loan(_sum_of(receipts, Receipt()), cause)
        if isinstance(source, TierSource):
            self._give_up_on_tiers()
            self._fall_back(self._own, FallbackCause.TIER_FAILED, cause)
            return
        remote = source if isinstance(source, RemoteSource) else self._remote
        receipt = _sum_of(receipts, remote.load.receipt if remote else Receipt())
        receipt.transferred_tokens = 0
        kind = FallbackCause.HANDOFF_FAILED if self.is_handoff else FallbackCause.PEER_FAILED
        self._fall_back(receipt, kind, cause)
        self._settle_remote(receipt, failed=True)

    def refuse(self, kind: FallbackCause, cause: str) -> None:
        """Record that the request asked for a handoff, or a peer's prefix, that cannot be tried."""
        receipt = Receipt()
        self._fall_back(receipt, kind, cause)
        self._settle_remote(receipt, failed=True)

    def give_up_on_peer(self, cause: str) -> None:
        """Let a peer have back a prefix that the engine has not begun to load."""
        if self._remote is not None and not self.is_handoff:
            self.record_failure(self._remote, cause)
        elif self._lender is not None:
            self._settle_loan(Receipt(), cause)

    def _fall_back(self, receipt: Receipt, kind: FallbackCause, cause: str) -> None:
        what = "recomputed a peer's prefix" if kind is FallbackCause.PEER_FAILED else "recomputed"
        text = f"{what}, because {cause}"
        log.warning("%s: %s", self.name, text)
        receipt.add_fallback(kind, text)

    def _settle_remote(self, receipt: Receipt, *, failed: bool) -> None:
        self._release_lease()
        self._own.add_fallbacks_of(receipt)
        if self.is_handoff:
            self._handoff = receipt
        self._services.on_transfer(receipt, failed)

    def _settle_loan(self, receipt: Receipt, cause: str | None) -> None:
        """End a loan from a peer's tiers, which has failed if there is a `cause`."""
        assert self._lender is not None
        receipt.prefill = self._lender.ticket.producer
        self._lender = None
        self._drop_search()
        if cause is not None:
            cause = f"{self._services.worker_id} cannot read from {receipt.prefill}: {cause}"
            self._fall_back(receipt, FallbackCause.PEER_FAILED, cause)
        if cause is not None or receipt.bytes:
            self._settle_remote(receipt, failed=cause is not None)

    def _release_lease(self) -> None:
        if self._remote is not None:
            self._remote.load.cancel(wait=False)
            self._remote = None
        if self._referral is not None:  # Its blocks would otherwise be held until the offer lapses.
            self._referral.add_done_callback(_release_referred)
        self._named = self._referral = None

    def stop_loading(self) -> None:
        """Give up every source that has not been loaded. Every request must come to this."""
        self._release_lease()
        self._lender = None
        self._give_up_on_tiers()

    def _give_up_on_tiers(self) -> None:
        self._may_use_tiers = False
        self._drop_search()

    def begin_computing(self, cached: int) -> None:
        """Record that the engine begins to compute the prompt, from that token on."""
        self.stop_loading()
        self._cached = min(cached, len(self._tokens))

    # ---- the receipt ----

    @property
    def receipt(self) -> Receipt:
        """How the prompt's KV got here. It is complete after `begin_computing`."""
        was_handed_over = self._handoff.transferred_tokens > 0
        return msgspec.structs.replace(
            self._handoff,
            decode=self._services.worker_id,
            recomputed_tokens=len(self._tokens) - self._cached,
            fallbacks=list(self._own.fallbacks),
            fallback_causes=list(self._own.fallback_causes),
            hits=self._handoff.hits if was_handed_over else self._own_hits(),
            miss=self._handoff.miss if was_handed_over else self._miss,
        )

    @property
    def offer_metadata(self) -> bytes:
        """A prefill worker puts this in its offer, and its decoder copies it to the receipt."""
        origin = msgspec.structs.replace(self._own, hits=self._own_hits(), miss=self._miss)
        return msgspec.msgpack.encode(origin)

    def _own_hits(self) -> dict[str, int]:
        """Count the tokens that were not computed. An engine may run the last one again."""
        left = self._cached
        hits = {}
        for place, tokens in {POOL: max(left - self._hits.total(), 0), **self._hits}.items():
            hits[place] = min(tokens, left)
            left -= hits[place]
        return {place: tokens for place, tokens in hits.items() if tokens}


def _release_referred(referral: "Future[_Referred]") -> None:
    if isinstance(source := referral.result(), RemoteSource):
        source.load.cancel(wait=False)


def _error_of(load: KVLoad) -> str:
    """Say why a load has ended although it never had any blocks."""
    try:
        load.wait()
    except Exception as error:
        return describe(error)
    raise KVFabricError("a load that succeeded was not reported")


def _sum_of(ranks: Sequence[Receipt], of_lease: Receipt) -> Receipt:
    """Return one receipt for a load that each rank made a share of. The slowest gives the times."""
    slowest = max(ranks, key=lambda receipt: receipt.transfer_ms, default=of_lease)
    total = msgspec.structs.replace(
        slowest,
        prefill=of_lease.prefill,
        bytes=sum(receipt.bytes for receipt in ranks),
        retries=sum(receipt.retries for receipt in ranks),
        fallbacks=[],
        fallback_causes=[],
    )
    for receipt in ranks:
        total.add_fallbacks_of(receipt)
    return total


def _decode_origin(metadata: bytes) -> Receipt:
    try:
        return msgspec.msgpack.decode(metadata, type=Receipt)
    except (msgspec.DecodeError, RecursionError, UnicodeError):  # It is from no worker of ours.
        return Receipt()
