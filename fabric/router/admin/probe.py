"""Trying each prefill-to-decode link with a small, real request."""

import asyncio
import contextlib
import secrets

import msgspec

from kvfabric.control.messages import WorkerInfo
from kvfabric.router import flow
from kvfabric.router.clients.protocol import ApiRequest
from kvfabric.router.clients.selector import ClientSelector
from kvfabric.router.dispatch import Dispatcher
from kvfabric.router.errors import ApiError
from kvfabric.router.membership import Cluster
from kvfabric.router.schema import COMPLETION_PATH, Json

PROMPT_TOKENS = 33
TIMEOUT_S = 120
CONCURRENT_PROBES = 8


class LinkProber:
    """Finds out for `kvfabric doctor` which links work, and by which lane."""

    def __init__(self, cluster: Cluster, clients: ClientSelector, dispatcher: Dispatcher) -> None:
        self._cluster = cluster
        self._clients = clients
        self._dispatcher = dispatcher

    async def probe_all(self, headers: dict[str, str]) -> list[Json]:
        """Return a receipt for each pair of a prefiller and a decoder, with whether it `works`."""
        slots = asyncio.Semaphore(CONCURRENT_PROBES)

        async def probe_in_turn(prefiller: WorkerInfo, decoder: WorkerInfo) -> Json:
            async with slots:
                return await self._probe(prefiller, decoder, headers)

        probes = [
            probe_in_turn(prefiller.info, decoder.info)
            for prefiller in self._cluster.prefillers()
            for decoder in self._cluster.decoders()
            if decoder.info.role != "prefill"
        ]
        return await asyncio.gather(*probes)

    async def _probe(
        self, prefiller: WorkerInfo, decoder: WorkerInfo, headers: dict[str, str]
    ) -> Json:
        length = min(PROMPT_TOKENS, prefiller.context - 1, decoder.context - 1)
        # With a new salt, neither has the prompt cached.
        fields = {"prompt": [0] * length, "max_tokens": 1, "cache_salt": secrets.token_hex(8)}
        call = await self._clients.current().prepare(ApiRequest(COMPLETION_PATH, fields, headers))
        generation = call.generation
        generation.allowed_workers = frozenset((prefiller.id, decoder.id))
        chunks = flow.generate(call, self._dispatcher)
        try:
            async with asyncio.timeout(TIMEOUT_S), contextlib.aclosing(chunks):
                await anext(chunks)
        except ApiError as error:
            generation.record_fallback(str(error))
        except TimeoutError:
            generation.record_fallback(f"no answer came in {TIMEOUT_S} s")
        receipt = generation.receipt()
        return {
            **msgspec.to_builtins(receipt),
            "prefill": prefiller.id,
            "decode": decoder.id,
            "works": receipt.transferred_tokens > 0,
        }
