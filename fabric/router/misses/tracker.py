"""Working out why one request missed the cache, in the same way for every engine."""

from kvfabric.control.records import Receipt
from kvfabric.router.generation import Generation
from kvfabric.router.misses.history import Finding, KnownBlocks, Miss
from kvfabric.router.misses.ledger import PastRequest, hash_of_salt, last_block_of
from kvfabric.router.placement import Dispatcher
from kvfabric.router.sessions.prefixes import Prefixes
from kvfabric.router.sessions.turns import Turn
from kvfabric.router.workers.cluster import Revision
from kvfabric.scheduler.scheduler import Decision


class MissTracker:
    """Follows one request from its arrival, and enters it in the ledger once it has its KV."""

    def __init__(self, generation: Generation, revision: Revision, dispatcher: Dispatcher) -> None:
        self._generation = generation
        self._revision = revision
        self._ledger = dispatcher.ledger
        self._recalled: tuple[Prefixes, KnownBlocks] | None = None
        self._is_entered = False
        if generation.is_exact:
            self._known_blocks()  # before requests that run beside it add to the history
        prompt, retention = generation.prompt, generation.retention
        self.record = PastRequest(
            generation.id,
            prompt.tenant,
            hash_of_salt(prompt.salt),
            dispatcher.model,
            session=retention.session if retention else None,
            earlier_id=generation.earlier_id,
        )
        self._ledger.add_alias(self.record, generation.client_id)

    def _known_blocks(self) -> KnownBlocks:
        """Return what the history knew of the prompt when the router learned what that is."""
        prefixes = self._generation.prefixes
        if self._recalled is None or self._recalled[0] is not prefixes:
            self._recalled = prefixes, self._ledger.history.recall(prefixes.trail(self._revision))
            self._generation.block_hints = prefixes.hints(self._revision).blocks
        return self._recalled[1]

    def on_receipt(self, receipt: Receipt, decision: Decision) -> None:
        """Give the generation its `miss`, now that a decoder has said what was cached."""
        generation = self._generation
        cached = sum(receipt.hits.values())
        tokens = generation.prompt_tokens
        if not generation.is_exact:
            uncached = receipt.transferred_tokens + receipt.recomputed_tokens
            tokens = generation.prompt_tokens = max(tokens, uncached, cached)
        trail = self._known_blocks().trail
        size = trail.block_tokens
        cacheable = max(tokens - 1, 0) // size * size  # the last token is always computed

        finding = None
        if receipt.miss == Miss.DECLINED:
            finding = Finding(Miss.DECLINED)
        elif cached < cacheable:
            finding = self._why_missed(cached, decision)
        generation.miss = None if finding is None else finding.within_salt().miss.value
        generation.miss_tokens = self._tokens_explained_by(finding, cached, cacheable)
        generation.hints = generation.prefixes.hints(self._revision)
        self.record.tokens = tokens
        self.record.hits = receipt.hits
        self.record.finding = finding
        self.record.blocks = last_block_of(trail)
        self._ledger.note_length(decision, tokens)

        is_probe = generation.allowed_workers is not None
        if not self._is_entered and not is_probe:
            self._is_entered = True
            self._ledger.history.note_cached(trail, cacheable, reused=cached)
            turn = Turn(generation.id, generation.prefixes, generation.fingerprint)
            self._ledger.enter(self.record, turn if generation.is_exact else None)

    def _tokens_explained_by(self, finding: Finding | None, cached: int, cacheable: int) -> int:
        if finding is None:
            return 0
        until = finding.until
        if finding.miss is Miss.DECLINED and until is None:  # A worker does not say how much.
            until = self._ledger.history.why_missed(self._known_blocks(), cached).until
        return max(min(until or cacheable, cacheable) - cached, 0)

    def _why_missed(self, cached: int, decision: Decision) -> Finding:
        known = self._known_blocks()
        finding = self._ledger.history.why_missed(known, cached)
        peer = decision.request.peer
        # Placement knows no adapter's name, and hears of a clear only with the next report.
        has_adapter = self._generation.prompt.adapter is not None
        is_peer_in_doubt = has_adapter or finding.miss is Miss.CLEARED
        if peer is None or decision.peer is not None or is_peer_in_doubt:
            return finding
        # Another worker had more of the prompt, and placement chose not to fetch it.
        at_hand = max(cached, decision.estimate.cached_tokens)
        if peer.tokens >= at_hand + known.trail.block_tokens:
            return Finding(Miss.DECLINED, peer.tokens)
        return finding
