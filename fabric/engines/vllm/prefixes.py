"""Lending a cached prefix to a peer.

Only a request reaches vLLM's thread, so we send one: the prefix and a token more. What the pool
holds is lent as that request arrives, past any queue. What only a tier holds is lent when it ends.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.lifecycle import run_together
from kvfabric.control.messages import Lend, Prompt
from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.identity import our_params
from kvfabric.engines.vllm.lending import Lending
from kvfabric.kv.keys import Key, prompt_key

PATIENCE_S = 10.0
"""After this long without an offer, the peer is told to recompute."""

SendRequest = Callable[[Prompt, dict[str, Any]], Awaitable[None]]


class _Found(NamedTuple):
    written_by_step: int
    request: Any
    blocks: list[list[Any]]


def lent_ticket(request: Any) -> str | None:
    return ticket if isinstance(ticket := our_params(request).get("lend"), str) else None


class Prefixes:
    def __init__(self, engine: Engine, lending: Lending) -> None:
        self._engine, self._lending = engine, lending
        self._keys: dict[str | None, Key] = {}
        """By ticket, until it is offered."""
        self._found: deque[_Found] = deque()
        self._steps = 0

    # ---- on vLLM's thread ----

    def on_new_request(self, request: Any) -> None:
        if lent_ticket(request) not in self._keys:
            return
        engine = self._engine
        groups, tokens, _ = engine.manager.get_computed_blocks(request)
        if tokens == request.num_prompt_tokens - 1:
            blocks = [list(groups.blocks[strand.group]) for strand, _ in engine.strands]
            for each in blocks:
                engine.manager.block_pool.touch(each)
            # vLLM caches a block when it is scheduled, so a step in flight may still write it.
            due = self._steps + engine.config.max_concurrent_batches
            self._found.append(_Found(due, request, blocks))

    def on_step(self) -> None:
        self._steps += 1
        while self._found and self._found[0].written_by_step <= self._steps:
            _, request, blocks = self._found.popleft()
            self._offer(request, blocks)
            for each in blocks:
                self._engine.manager.block_pool.free_blocks(reversed(each))

    def on_finished(self, request: Any) -> None:
        if lent_ticket(request) in self._keys and request.num_output_tokens:
            self._offer(request, self._engine.blocks_of(request))

    def _offer(self, request: Any, blocks: list[list[Any]]) -> None:
        if (ticket := lent_ticket(request)) and (key := self._keys.pop(ticket, None)):
            self._lending.lend(ticket, key, request.num_prompt_tokens - 1, blocks)

    @property
    def holds_blocks(self) -> bool:
        return bool(self._found)

    # ---- on the loop ----

    async def lend(self, job: Lend, held: int, send: SendRequest) -> None:
        """Lends the first `held` tokens, and returns when the lease has ended."""
        ticket, prompt = job.ticket.id, job.prompt
        lease, ended = self._lending.lease(ticket)

        async def ask() -> None:
            cause = "it is too busy to load the prefix"
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PATIENCE_S):
                        longer = replace(prompt, tokens=[*prompt.tokens[:held], prompt.tokens[0]])
                        await send(longer, {"lend": ticket})
            except KVFabricError as error:
                cause = describe(error)
            if ticket in self._keys:
                lease.revoke(cause)
            await ended.wait()

        if not held:
            return lease.revoke("it no longer holds the prefix")
        self._keys[ticket] = prompt_key(prompt.scope(self._engine.scope).root(), prompt.tokens)
        try:
            with lease:
                await run_together(ask(), ended.wait())
        finally:
            self._keys.pop(ticket, None)
