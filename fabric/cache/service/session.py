"""One engine's attachment to its host's cache, as the service sees it."""

import asyncio
import contextlib
from array import array
from typing import Any

import msgspec

from kvfabric.base.errors import ProtocolError
from kvfabric.base.event_loop import EventLoop, until_readable
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import Cache
from kvfabric.cache.manage.actions import CacheAdmin
from kvfabric.cache.manage.pool import PoolFacts
from kvfabric.cache.save import Saving
from kvfabric.cache.service import messages as m
from kvfabric.cache.service.calls import Calls, Unanswered
from kvfabric.cache.service.meeting import Stream
from kvfabric.cache.service.searches import SearchServer
from kvfabric.control.ranks import Part
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Manage, Prompt
from kvfabric.kv.keys import Key, Scope

LAST_COPIES_S = 1.0
"""A killed process closes its files in any order, so its GPU may still be ending a copy."""


class _EnginesPool:
    """The `ManagedPool` of an engine in another process."""

    def __init__(self, calls: Calls, facts: PoolFacts) -> None:
        self._calls = calls
        self.facts = facts

    @property
    def scope(self) -> Scope:
        return self.facts.scope

    async def held(self, keys: list[Key]) -> int:
        return await self._calls.ask(m.CountInPool(keys), int)

    async def act(self, job: Manage, pinned: list[Key]) -> list[dict[str, Any]]:
        return await self._calls.ask(m.ActOnPool(job, pinned), list)

    async def warm(self, prompt: Prompt, fetch: Ticket | None, hold: str | None) -> None:
        try:
            await self._calls.ask(m.Warm(prompt, fetch, hold))
        except asyncio.CancelledError:  # The engine may have finished meanwhile.
            self.release(hold or "")
            raise

    def release(self, hold: str) -> None:
        self._calls.tell(m.ReleaseHold(hold))


class Session:
    """Runs one engine's searches, saves and pins. It belongs to the service's event loop.

    `lifeline` is the end of a pipe whose other end lies in each process that may write to the slab
    for the engine.
    """

    def __init__(
        self,
        engine: m.Engine,
        cache: Cache,
        stream: Stream,
        lifeline: int,
        service: str,
        ticket: Ticket | None,
    ) -> None:
        self.engine = engine
        self._cache = cache.for_another_engine()
        self._stream = stream
        self._lifeline = lifeline
        self._service = service
        self._ticket = ticket
        self._loop = EventLoop(asyncio.get_running_loop())
        self._calls = Calls(engine.id, stream.send, self._handle, is_patient=True)
        self._searches = SearchServer(self._calls.tell)
        self._pool = _EnginesPool(self._calls, engine.pool)
        self._admin = CacheAdmin(engine.id, engine.role, self._cache, self._pool)
        self._savings: dict[int, Saving] = {}
        self._status: m.Status | None = None
        self._writes_no_more = asyncio.Event()
        self.flush = self._cache.flush

    async def run(self) -> None:
        """Serve the engine until it has gone, and then free what it held."""
        for name, tier in self._cache.tiers.items():
            self.send_hints(name, tier.known_hints(), [])
        self._send_status()
        try:
            await self._stream.feed(self._calls)
        finally:
            self._stream.close()
            await self._calls.close()
            await self._loop.cancel_tasks()
            self._searches.end_all()
            self._savings.clear()
            self._admin.pins.close()

    async def outlast_ranks(self) -> None:
        """Keep the slots of an engine's unfinished saves until none of its processes is left."""
        await until_readable(self._lifeline)
        await asyncio.sleep(LAST_COPIES_S)
        self._writes_no_more.set()
        await self.flush()

    def tick(self) -> None:
        """Tell the engine how the tiers stand, and take a frozen one's loads away."""
        self._calls.tick()
        if self._calls.is_silent:
            self._searches.end_loads()
        else:
            self._send_status()

    def send_hints(self, tier: str, added: list[int], removed: list[int]) -> None:
        """Pass a tier's changes on, for the engine to report to its routers."""
        self._calls.tell(m.Hints(tier, array("q", added).tobytes(), array("q", removed).tobytes()))

    def _send_status(self) -> None:
        use = self._cache.use().items()
        tiers = {name: msgspec.structs.replace(each, owner=self._service) for name, each in use}
        status = m.Status(tiers, self._cache.rates(), self._ticket)
        if status != self._status:
            self._status = status
            self._calls.tell(status)

    async def _handle(self, request: m.Request) -> object:
        match request:
            case m.Find():
                return await self._searches.find(self._cache, request)
            case m.NextPart():
                return await self._searches.next_part(request)
            case m.EndSearch():
                self._searches.end(request.search)
            case m.Extend():
                return self._extend(request)
            case m.Save():
                await self._save(request)
            case m.EndSaving():
                self._savings.pop(request.saving, None)
            case m.ReleaseSessions():
                self._cache.release(request.scope, request.wishes)
            case m.Flush():
                await self.flush()
                self._send_status()
            case m.GetLabels():
                return await self._cache.labels(request.tier, request.hints)
            case m.Act():
                rows = await self._admin.handle(request.job)
                self._send_status()
                return rows
            case m.KeepPins():
                self._loop.spawn(self._keep_pins())
            case m.NewPoolFacts():
                self._pool.facts = request.facts
            case _:
                raise ProtocolError(f"an engine may not ask for {type(request).__name__}")
        return None

    async def _keep_pins(self) -> None:
        with contextlib.suppress(Unanswered):
            await self._admin.keep_pins()

    def _extend(self, request: m.Extend) -> int:
        if request.start == 0:
            self._savings[request.saving] = self._cache.begin_saving(request.scope)
        saving = self._savings.get(request.saving)
        if saving is None or saving.token_count != request.start:
            raise TierFailed("the host's cache has missed some of the request's tokens")
        saving.append(request.tokens)
        return saving.stored_tokens()

    async def _save(self, request: m.Save) -> None:
        saving = self._savings.get(request.saving)
        last = max([request.stop, *request.checkpoints])
        if saving is None or len(saving.chains[0]) * self._cache.form.chunk_tokens < last:
            raise TierFailed("the host's cache has missed some of the request's tokens")

        async def copy_out(part: Part) -> None:
            try:
                await self._calls.ask(m.CopyOut(request.save, part))
            except Unanswered:  # Its ranks may live on, and may even be frozen in this copy.
                await self._writes_no_more.wait()
                raise

        tokens = range(request.start, request.stop)
        saves = self._cache.save_more(saving, tokens, copy_out, request.checkpoints, request.ending)
        saves.add_done_callback(lambda _: saves.cancelled() or saves.exception())
        await asyncio.shield(saves)  # Cancelling it would free slots that are being written.
