"""A vLLM prefiller's leases.

While a request runs, its blocks are its own, and its lease is revoked before vLLM can reuse them.
When it ends, the lease takes references of its own, which vLLM's thread gives back.
"""

import asyncio
import math
import secrets
from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvfabric.control.messages import Origin, Ready, Ticket
from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.identity import has_flag, has_tokens, job_of
from kvfabric.engines.vllm.metadata import Write
from kvfabric.handoff.leases import TICK_S, Lease
from kvfabric.handoff.lender import Lender


@dataclass
class _Prefill:
    request: Any
    ticket: str
    key: bytes
    streams: bool
    """Only our router tells the decoder the ticket before the prefill has ended."""
    origin: Origin
    announced: int = 0


class Lending:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._background = engine, engine.background
        ticks = math.ceil(engine.settings.kv_lease_duration / TICK_S)
        self._lender = self._background.call(
            Lender, engine.settings.host, engine.incarnation, engine.shards, ticks
        )
        self._background.post(self._background.start, self._lender.run())
        self.address = self._lender.address
        self._prefills: dict[str, _Prefill] = {}
        self._claimed: set[str] = set()
        self._held: dict[str, list[Any]] = {}
        self._ended: deque[str] = deque()
        self._leases: dict[str, tuple[Lease, asyncio.Event]] = {}

    # ---- on vLLM's thread ----

    def on_new_request(self, request: Any) -> None:
        if not has_flag(request, "do_remote_decode"):
            return
        job = job_of(request)
        ticket = job or secrets.token_hex(12)
        if ticket in self._claimed or ticket in self._held:
            return
        if not has_tokens(request) or not self._shorten(request):
            return self._background.post(self.revoke, ticket, "the prompt cannot be handed over")
        key = self._engine.prompt_key(request, request.num_prompt_tokens)
        self._prefills[request.request_id] = _Prefill(
            request, ticket, key, job is not None, self._engine.origin_of(request)
        )
        self._claimed.add(ticket)

    def _shorten(self, request: Any) -> bool:
        """Leaves to the decoder the tokens that it must run itself."""
        if not (count := self._engine.held_back):
            return True
        if request.num_prompt_tokens <= count or request.skip_reading_external_kv:
            return False
        request.prompt_token_ids = request.prompt_token_ids[:-count]  # the choices share the list
        del request._all_token_ids[-count:]
        request.num_prompt_tokens -= count
        request.max_tokens = 1
        lookahead = self._engine.config.num_hash_lookahead_tokens
        request.truncate_block_hashes(self._engine.hash_block_size, lookahead)
        return True

    def on_step(self, scheduled: dict[str, int], preempted: set[str]) -> list[Write]:
        """Before the step runs, and before vLLM counts its tokens as computed."""
        self.give_back()
        for name in preempted & self._prefills.keys():
            if self._prefills[name].streams:
                self._revoke(self._forget(name), "its prefill was preempted")
        writes = []
        for name in scheduled.keys() & self._prefills.keys():
            prefill = self._prefills[name]
            start, length = prefill.request.num_computed_tokens, prefill.request.num_prompt_tokens
            if prefill.streams and prefill.announced < length:
                stop = min(start + scheduled[name], length)
                self._offer_so_far(prefill, stop)
                # A prefix hit may be written by this very step, so it is announced with it.
                writes.append(Write(prefill.ticket, prefill.announced, stop))
                prefill.announced = stop
        return writes

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` for the decoder."""
        if request.request_id not in self._prefills:
            return None
        prefill = self._forget(request.request_id)
        ended_well = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED
        if (
            request.status not in ended_well
            or request.num_computed_tokens < request.num_prompt_tokens
        ):
            self._revoke(prefill, "its prefill was aborted or failed")
            return None
        blocks, tokens = self._engine.blocks_of(request), request.num_prompt_tokens
        ticket = self.lend(prefill.ticket, prefill.key, tokens, blocks, prefill.origin)
        return {"do_remote_prefill": True, "kvfabric": {"ticket": msgspec.to_builtins(ticket)}}

    def lend(
        self,
        ticket: str,
        key: bytes,
        tokens: int,
        blocks: list[list[Any]],
        origin: Origin | None = None,
    ) -> Ticket:
        """Offers KV that has been written, and holds its blocks until the lease ends."""
        self._held[ticket] = held = list({b.block_id: b for each in blocks for b in each}.values())
        self._engine.manager.block_pool.touch(held)
        pairs = zip(self._engine.strands, blocks, strict=True)
        tables = [strand.table(each, tokens, layout) for (strand, layout), each in pairs]
        self._background.post(self._publish, ticket, key, tokens, tables, origin)
        self._background.post(lambda: self.lease(ticket)[0].announce(Ready(tokens)))
        return Ticket(ticket, self._engine.name, self._engine.incarnation, self.address)

    def _forget(self, request_id: str) -> _Prefill:
        prefill = self._prefills.pop(request_id)
        self._claimed.remove(prefill.ticket)
        return prefill

    def _revoke(self, prefill: _Prefill, reason: str) -> None:
        """Waits for it, since the blocks may be written again in the very next step."""
        if prefill.streams:
            self._background.call(self.revoke, prefill.ticket, reason)

    def _offer_so_far(self, prefill: _Prefill, tokens: int) -> None:
        blocks = self._engine.blocks_of(prefill.request)
        tables = [
            strand.table(each, tokens, layout) if strand.kind == "full" else []
            for (strand, layout), each in zip(self._engine.strands, blocks, strict=True)
        ]
        terms = prefill.key, prefill.request.num_prompt_tokens, tables, prefill.origin
        self._background.post(self._publish, prefill.ticket, *terms)

    def give_back(self) -> None:
        while self._ended:
            blocks = self._held.pop(self._ended.popleft(), [])
            self._engine.manager.block_pool.free_blocks(reversed(blocks))

    @property
    def holds_blocks(self) -> bool:
        return bool(self._held)

    # ---- on the loop ----

    def lease(self, ticket: str) -> tuple[Lease, asyncio.Event]:
        """The ticket's lease, and the event of its end."""
        if ticket in self._leases:
            return self._leases[ticket]
        ended = asyncio.Event()

        def on_end() -> None:
            self._leases.pop(ticket, None)
            self._ended.append(ticket)
            ended.set()

        entry = self._lender.leases.expect(ticket, on_end), ended
        if not ended.is_set():
            self._leases[ticket] = entry
        return entry

    def revoke(self, ticket: str, reason: str) -> None:
        self.lease(ticket)[0].revoke(reason)

    def _publish(self, ticket: str, *terms: Any) -> None:
        self.lease(ticket)[0].offer(*terms)
