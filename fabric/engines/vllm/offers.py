"""A vLLM prefill worker's offers.

While a request runs, its blocks are its own, and its offer is cancelled before vLLM can reuse them.
When the request ends, vLLM frees them only once the ranks report that the offer has ended.
"""

from array import array
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from vllm.v1.request import RequestStatus

from kvfabric.control.records import Ticket
from kvfabric.engines.vllm.adapter import VllmAdapter
from kvfabric.engines.vllm.identity.scope import has_tokens
from kvfabric.engines.vllm.identity.weights import Stamp
from kvfabric.engines.vllm.params import has_decoder, offer_name, reads_reply
from kvfabric.engines.vllm.pool.tables import GrowingTable
from kvfabric.handoff.offer import KVOffer
from kvfabric.kv.block_table import BlockIds
from kvfabric.kv.keys import prompt_key
from kvfabric.worker.request import KVRequest

_ENDED_WELL = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED
_WEIGHTS_CHANGED = "its weights changed, or its cache was reset, during the prefill"


class _OpenOffer(NamedTuple):
    offer: KVOffer
    key: bytes
    stamp: Stamp
    streams: bool
    """Only the decoder of an offer with a name knows of it before the prefill has ended."""
    tables: list[GrowingTable]


class Offers:
    """Offers the KV of each request that is decoded elsewhere. It belongs to vLLM's thread."""

    def __init__(self, adapter: VllmAdapter) -> None:
        self._adapter = adapter
        self._holder = adapter.holder
        self._prefills: dict[str, _OpenOffer] = {}
        self._open_names: set[str] = set()
        self._finished: list[bytes] = []
        self._unfreed: dict[str, tuple[Any, KVOffer]] = {}
        """The requests that have ended, and whose blocks vLLM keeps for their offers."""
        self._ended: deque[str] = deque()
        """The agent's loop adds each of those whose offer has ended."""

    def on_new_request(self, request: Any, stamp: Stamp, prompt: "array[int]") -> None:
        """Begin the request's offer, if it needs one. That may shorten it, and its `prompt`."""
        if not has_decoder(request):
            return
        # Two requests that claim one name would cancel each other, so the second gets none.
        name = offer_name(request)
        name = None if name in self._open_names else name
        if name is None and not reads_reply(request):  # Nobody could learn its ticket.
            return
        offer = self._adapter.agent.offer(name=name)
        if name is not None:
            self._open_names.add(name)
            offer.add_done_callback(lambda _: self._open_names.discard(name))
        if not (self._adapter.hands_over and has_tokens(request) and self._shorten(request)):
            offer.cancel("the prompt cannot be handed over", wait=False)
            return
        del prompt[request.num_prompt_tokens :]
        key = prompt_key(stamp.handoff_scope.root(), prompt)
        # Which files vLLM has read during a step is known only after that step.
        streams = name is not None and not stamp.may_read_files
        tables = self._holder.growing_tables()
        self._prefills[request.request_id] = _OpenOffer(offer, key, stamp, streams, tables)

    def _shorten(self, request: Any) -> bool:
        """Cut off the tokens that the decoder must run itself. Return False if none are left."""
        count = self._adapter.held_back_tokens
        if count == 0:
            return True
        if request.num_prompt_tokens <= count or request.skip_reading_external_kv:
            return False
        # Choices may share the old list. A slice of vLLM's array would box each token.
        request.prompt_token_ids = type(request.prompt_token_ids)(request.prompt_token_ids)
        del request.prompt_token_ids[-count:]
        del request._all_token_ids[-count:]
        request.num_prompt_tokens -= count
        request.max_tokens = 1
        lookahead = self._adapter.config.num_hash_lookahead_tokens
        request.truncate_block_hashes(self._adapter.cache_config.hash_block_size, lookahead)
        return True

    def on_preempted(self, request_id: str) -> None:
        """Cancel a streamed offer, whose blocks may be written again in the very next step."""
        prefill = self._prefills.get(request_id)
        if prefill is not None and prefill.streams:
            self._prefills.pop(request_id).offer.cancel("its prefill was preempted")

    def on_scheduled(self, request: Any, kv: KVRequest, new_tokens: int) -> dict[bytes, int]:
        """Add this step's blocks to a streamed offer, and return what the ranks must announce."""
        prefill = self._prefills.get(request.request_id)
        start, length = request.num_computed_tokens, request.num_prompt_tokens
        if prefill is None or not prefill.streams or start >= length:
            return {}
        if not prefill.stamp.is_current():
            self._prefills.pop(request.request_id).offer.cancel(_WEIGHTS_CHANGED)
            return {}
        stop = min(start + new_tokens, length)
        # The blocks of a window or a state are freed or overwritten as the prefill goes on.
        by_group = self._holder.blocks_of(request)
        tables: list[BlockIds] = [[] for _ in by_group]
        for number, table in enumerate(prefill.tables):
            tables[number] = table.of(by_group[number], stop)
        terms = {"tokens": length, "key": prefill.key, "metadata": kv.offer_metadata}
        prefill.offer.update(tables, growing=True, **terms)
        # A prefix hit may be written by this very step, so it is announced only with the step.
        return {prefill.offer.ticket: stop}

    def take_finished(self) -> list[bytes]:
        """Return the tickets that the ranks must announce as the next step begins."""
        finished, self._finished = self._finished, []
        return finished

    def on_finished(self, request: Any, kv: KVRequest) -> dict[str, Any] | None:
        """Complete the request's offer, and return the `kv_transfer_params` for its decoder."""
        prefill = self._prefills.pop(request.request_id, None)
        if prefill is None:
            return None
        length = request.num_prompt_tokens
        if request.status not in _ENDED_WELL or request.num_computed_tokens < length:
            prefill.offer.cancel("its prefill was aborted or failed", wait=prefill.streams)
            return None
        if not prefill.stamp.is_current():
            prefill.offer.cancel(_WEIGHTS_CHANGED, wait=prefill.streams)
            return None
        tables = self._holder.last_tables(request, length, prefill.tables)
        prefill.offer.update(tables, tokens=length, key=prefill.key, metadata=kv.offer_metadata)
        name = request.request_id
        self._unfreed[name] = request, prefill.offer
        prefill.offer.add_done_callback(lambda _: self._ended.append(name))
        if self._adapter.config.speculative_config is None:
            prefill.offer.ready()
        else:  # A step's output comes before its drafter has run. Only the ranks know when it has.
            self._finished.append(prefill.offer.ticket)
        # The ticket is read only now, so it states the offer, and the decoder need not wait for it.
        ticket = msgspec.to_builtins(Ticket.decode(prefill.offer.ticket))
        return {"do_remote_prefill": True, "kvfabric": {"ticket": ticket}}

    # ---- the blocks of requests that have ended ----

    def keeps_blocks_of(self, request: Any) -> bool:
        """Tell whether vLLM must put off freeing the blocks of a request that has just ended."""
        return request.request_id in self._unfreed

    def take_ended(self) -> list[str]:
        """Return the requests that the ranks must report as sent, so that vLLM frees them."""
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def on_freed(self, request_ids: Iterable[str]) -> None:
        """Take in the requests that vLLM has been told to free."""
        for name in request_ids:
            self._unfreed.pop(name, None)

    def free_without_a_step(self) -> bool:
        """Free the blocks whose offers have ended, ahead of vLLM. Tell whether none are left."""
        for name, (request, offer) in list(self._unfreed.items()):
            if offer.done() and not request.num_in_flight_tokens:
                self._holder.free(request)
                del self._unfreed[name]
        return not self._unfreed
