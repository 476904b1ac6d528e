"""Working out why one request missed the cache, in the same way for every engine."""

from kvfabric.control.records import Receipt
from kvfabric.router.generation import Generation
from kvfabric.router.misses.history import Finding, Miss, Trail
from kvfabric.router.misses.ledger import Ledger, PastRequest, fingerprint_of
from kvfabric.scheduler.scheduler import Decision


class MissTracker:
    """Follows one request from its arrival, and enters it in the history once it has its KV."""

    def __init__(self, generation: Generation, trail: Trail, ledger: Ledger) -> None:
        self._generation = generation
        self._trail = trail
        self._ledger = ledger
        self._past = ledger.history.recall(trail)
        self._is_entered = False
        prompt = trail.prompt
        salt = hash(prompt.salt or "")
        self.record = PastRequest(generation.id, prompt.tenant, salt, fingerprint_of(trail))
        self.record.add_alias(generation.client_id)

    def on_receipt(self, receipt: Receipt, decision: Decision) -> None:
        """Give the generation its `miss`, now that a decoder has said what was cached."""
        cached = sum(receipt.hits.values())
        # The router cannot tokenize every prompt that vLLM can.
        uncached = receipt.transferred_tokens + receipt.recomputed_tokens
        tokens = len(self._trail.prompt.tokens) or max(uncached, cached)
        size = self._trail.block_tokens
        cacheable = max(tokens - 1, 0) // size * size  # the last token is always computed

        finding = None
        if receipt.miss == Miss.DECLINED:
            finding = Finding(Miss.DECLINED)
        elif cached < cacheable:
            finding = self._why_missed(cached, decision)
        self._generation.miss = None if finding is None else finding.within_salt().miss.value
        self.record.tokens = tokens
        self.record.hits = receipt.hits
        self.record.finding = finding

        is_probe = self._generation.allowed_workers is not None
        if not self._is_entered and not is_probe:
            self._is_entered = True
            self._ledger.history.note_cached(self._trail, cacheable, reused=cached)
            self._ledger.requests.append(self.record)

    def _why_missed(self, cached: int, decision: Decision) -> Finding:
        finding = self._ledger.history.why_missed(self._past, cached)
        peer = decision.request.peer
        # Placement knows nothing of variants, and hears of a clear only with the next report.
        is_peer_in_doubt = bool(self._generation.variant) or finding.miss is Miss.CLEARED
        if peer is None or decision.peer is not None or is_peer_in_doubt:
            return finding
        # Another worker had more of the prompt, and placement chose not to fetch it.
        at_hand = max(cached, decision.estimate.cached_tokens)
        if peer.tokens >= at_hand + self._trail.block_tokens:
            return Finding(Miss.DECLINED, peer.tokens)
        return finding
