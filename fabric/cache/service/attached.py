"""An engine's attachment to its host's cache, as the engine sees it. Without one, all is a miss."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import time
import weakref
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

from kvfabric.base.errors import KVFabricError, ProtocolError, UsageError, describe
from kvfabric.base.event_loop import EventLoop, in_new_thread, until_readable
from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import Labels
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.load import UNMEASURED, Found, PrefillCost
from kvfabric.cache.manage.tree_actions import TREE_ACTIONS
from kvfabric.cache.options import CacheOptions, Lanes
from kvfabric.cache.ranks import ATTACH_TIMEOUT_S
from kvfabric.cache.save import CopyOut, Ending
from kvfabric.cache.service import fit, meeting
from kvfabric.cache.service import messages as m
from kvfabric.cache.service.calls import TICK_S, Calls, Unanswered
from kvfabric.cache.service.searches import SearchClient
from kvfabric.cache.service.worker_cache import CacheUser
from kvfabric.cache.slab import SharedSlab
from kvfabric.cache.store.retention import Wish
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Manage, TierUse
from kvfabric.kv.keys import Scope, packed_range
from kvfabric.scheduler.scheduler import POOL

log = logging.getLogger(__name__)

RETRY_S = 0.25
START_TIMEOUT_S = 60.0
"""An engine's start waits this long for a service that is absent or silent."""
_NAME = "the host's cache"
_DETACHED = m.Status({}, {}, None)


class _Attachment:
    """One connection to one life of the service."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.searches = SearchClient(calls)
        self.copiers: dict[int, CopyOut] = {}
        """Each save's, for as long as its blocks are held."""


class RemoteSaving:
    """Stands for a request's `Saving` in the service. It belongs to the engine's thread."""

    def __init__(self, number: int, scope: Scope, to: _Attachment | None, loop: EventLoop) -> None:
        self.number = number
        self.attachment = to
        self._scope = scope
        self._loop = loop
        self._sent: int | None = None
        self._stored_tokens = 0
        if to is not None:
            end = partial(to.calls.tell, m.EndSaving(number))
            weakref.finalize(self, loop.post_in_turn, 0, end).atexit = False

    def extend(self, tokens: Sequence[int], stop: int) -> None:
        """Send the service the tokens that it needs to name the chunks within the first `stop`."""
        start = self._sent or 0
        packed = bytes(packed_range(tokens, start, stop + self._scope.lookahead))
        if self.attachment is not None and (packed or self._sent is None):
            self._sent = start + len(packed) // 4
            request = m.Extend(self.number, self._scope, start, packed)
            self._loop.spawn(self._send(self.attachment.calls, request))

    async def _send(self, calls: Calls, request: m.Extend) -> None:
        with contextlib.suppress(TierFailed):
            self._stored_tokens = await calls.ask(request, int)

    def stored_tokens(self) -> int:
        """Return what the service has said last. It may be less than is stored by now."""
        return self._stored_tokens


class AttachedCache:
    """The `WorkerCache` of an engine whose host has the service that its `options` name.

    It attaches again whenever the service is back. Its methods never wait long for one that is
    frozen: the tiers then have nothing, and take nothing.
    """

    def __init__(self, options: CacheOptions, user: CacheUser, form: Form, lanes: Lanes) -> None:
        self.form = form
        self.admin = self
        self._name = options.service
        self._options = options
        self._user = user
        self._lanes = lanes
        self._loop = EventLoop(asyncio.get_running_loop())
        self._numbers = itertools.count()
        self._attachment: _Attachment | None = None
        self._status = _DETACHED
        self._facts = user.facts
        self._keeps_pins = False
        self._is_ready = asyncio.Event()
        self._is_filling = False
        self._has_had_slab = False
        self._ranks_may_have_slab = False
        self._may_lend = False
        self._refusal: UsageError | None = None

    # ---- attaching ----

    async def until_ready(self) -> None:
        """Wait for the first attachment, but not for long if no service is getting ready."""
        deadline = time.monotonic() + ATTACH_TIMEOUT_S
        while not self._is_ready.is_set():
            try:
                await asyncio.wait_for(self._is_ready.wait(), START_TIMEOUT_S)
            except TimeoutError:
                if not self._is_filling or time.monotonic() > deadline:
                    log.warning("going on without %s %r, until it answers", _NAME, self._name)
                    return
        if self._refusal is not None:
            raise self._refusal

    async def run(self) -> None:
        """Stay attached until cancelled."""
        complaint = None
        try:
            while True:
                try:
                    await self._attach_once()
                    cause = "it has gone"
                except (KVFabricError, OSError) as error:
                    cause = describe(error)
                    if isinstance(error, UsageError) and not self._is_ready.is_set():
                        self._refusal = error
                        self._is_ready.set()
                if cause != complaint and self._is_ready.is_set():
                    log.warning("%s is a miss for now: %s", _NAME, cause)
                complaint = cause
                await asyncio.sleep(RETRY_S)
        finally:
            await self._loop.cancel_tasks()

    async def _attach_once(self) -> None:
        await self._let_go()
        connection, service = await in_new_thread(meeting.dial, self._name)
        with connection, contextlib.ExitStack() as files:
            fit.check(service, self.form, self._lanes)
            self._facts = self._user.facts
            info = self._user.info
            meeting.send(connection, m.Engine(info.id, info.role, self.form, self._facts))
            self._is_filling = not self._has_had_slab
            try:
                slab = await self._receive_slab(connection, files)
                stream = await meeting.Stream.over(connection.dup())
                connection.close()
                self._has_had_slab = self._ranks_may_have_slab = True
                await self._converse(stream, slab, service)
            except (KVFabricError, OSError):
                await self._let_go()
                raise
            finally:
                self._is_filling = False
            await self._let_go()

    async def _let_go(self) -> None:
        """The service frees our unfinished saves' slots once every process has done so."""
        if self._ranks_may_have_slab:
            try:
                await self._user.use_slab(None)
            except TimeoutError:
                raise TierFailed("this engine's ranks are asleep or do not answer") from None
            self._ranks_may_have_slab = False

    async def _receive_slab(
        self, connection: socket.socket, files: contextlib.ExitStack
    ) -> SharedSlab:
        """Wait for as long as the service needs to fill its slab."""
        await until_readable(connection.fileno())
        _, received, _, _ = socket.recv_fds(connection, 1, 2)
        for file in received:
            os.set_inheritable(file, False)
            files.callback(os.close, file)
        if len(received) != 2:
            raise ProtocolError("it has sent no slab")
        return SharedSlab(received[0], received[1], is_filled=True)

    async def _converse(self, stream: meeting.Stream, slab: SharedSlab, service: m.Service) -> None:
        attachment = _Attachment(Calls(_NAME, stream.send, lambda it: self._handle(attachment, it)))
        # The ranks must not be interrupted while they pin, so this is no part of the race below.
        mapping = self._loop.create_task(self._user.use_slab(slab))

        async def keep_up() -> None:
            while True:
                await asyncio.sleep(TICK_S)
                attachment.calls.tick()
                self._send_facts(attachment)

        async def begin_to_use() -> None:
            await asyncio.shield(mapping)
            await attachment.calls.ask(m.Flush())  # Its status and its hints come first.
            self._compare_with(service)
            self._attachment = attachment
            if self._keeps_pins:
                attachment.calls.tell(m.KeepPins())
            log.info("attached to %s, whose tiers are: %s", _NAME, ", ".join(service.tiers))
            self._is_ready.set()
            self._user.on_tiers_changed()
            await asyncio.Future()

        try:
            await run_until_first_ends(stream.feed(attachment.calls), keep_up(), begin_to_use())
        finally:
            stream.close()
            self._attachment = None
            await attachment.calls.close()
            self._status = _DETACHED
            attachment.searches.mark_all_stale()
            self._user.on_tiers_lost()
        await asyncio.gather(mapping, return_exceptions=True)

    def _compare_with(self, service: m.Service) -> None:
        if unmet := fit.unmet_options(service, self._options):
            log.warning("%s has other settings, which count instead: %s", _NAME, unmet)
        obstacle = fit.obstacle_to_lending(service, self._lanes)
        self._may_lend = obstacle is None
        if obstacle is not None:
            log.warning("other workers cannot borrow from %s: %s", _NAME, obstacle)

    def _send_facts(self, attachment: _Attachment) -> None:
        if self._facts is not self._user.facts:
            self._facts = self._user.facts
            attachment.calls.tell(m.NewPoolFacts(self._facts))

    async def _handle(self, attachment: _Attachment, request: m.Request) -> object:
        user = self._user
        match request:
            case m.CopyOut():
                await self._copy_out(attachment, request)
            case m.Hints():
                added, removed = (array("q", each) for each in (request.added, request.removed))
                user.on_hints(request.tier, added, removed)
            case m.Status():
                self._status = request
            case m.ActOnPool():
                return await user.act(request.job, request.pinned)
            case m.CountInPool():
                return await user.held(request.keys)
            case m.Warm():
                await user.warm(request.prompt, request.fetch, request.hold)
            case m.ReleaseHold():
                user.release(request.hold)
            case _:
                await attachment.searches.handle(request)
        return None

    # ---- what the routers are told ----

    @property
    def tiers(self) -> dict[str, TierUse]:
        """The service's tiers, or none while we are not attached. Any thread may read this."""
        return self._status.tiers if self._attachment else {}

    def use(self) -> dict[str, TierUse]:
        return self.tiers

    def rates(self) -> dict[str, float]:
        return self._status.rates

    def ticket(self) -> Ticket | None:
        return self._status.ticket if self._may_lend else None

    async def labels(self, tier: str, hints: bytes) -> Labels:
        if self._attachment is None:
            raise TierFailed(f"{_NAME} has gone")
        return await self._attachment.calls.ask(m.GetLabels(tier, hints), Labels)

    # ---- loading and saving ----

    async def find(
        self, scope: Scope, tokens: Sequence[int], have: int, prefill: PrefillCost = UNMEASURED
    ) -> Found:
        has_more = have < scope.named_tokens(len(tokens), self.form.chunk_tokens)
        if self._attachment is None or not has_more:
            return Found()
        return await self._attachment.searches.find("", scope, tokens, have, prefill)

    def begin_saving(self, scope: Scope) -> RemoteSaving:
        return RemoteSaving(next(self._numbers), scope, self._attachment, self._loop)

    def save_more(
        self,
        saving: RemoteSaving,
        tokens: range,
        copy_out: CopyOut,
        checkpoints: Sequence[int] = (),
        ending: Ending | None = None,
    ) -> "asyncio.Task[None]":
        async def save(attachment: _Attachment | None) -> None:
            if attachment is None:
                return
            number = next(self._numbers)
            request = m.Save(
                saving.number, number, tokens.start, tokens.stop, [*checkpoints], ending
            )
            attachment.copiers[number] = copy_out
            try:
                with contextlib.suppress(Unanswered):
                    await attachment.calls.ask(request)
            finally:
                del attachment.copiers[number]

        return self._loop.create_task(save(saving.attachment))

    async def _copy_out(self, attachment: _Attachment, request: m.CopyOut) -> None:
        """A save that has been given up has released its blocks, which may hold anything now."""
        if request.save in attachment.copiers:
            await attachment.copiers[request.save](request.part)
        if request.save not in attachment.copiers:
            raise TierFailed("the engine has given the save up")

    def release(self, scope: Scope, wishes: Sequence[Wish]) -> None:
        if self._attachment is not None:
            self._attachment.calls.tell(m.ReleaseSessions(scope, list(wishes)))

    async def flush(self) -> None:
        await asyncio.sleep(0)  # The saves that have just begun go first.
        if self._attachment is not None:
            with contextlib.suppress(Unanswered):
                await self._attachment.calls.ask(m.Flush())

    # ---- the controller ----

    async def handle(self, job: Manage) -> list[dict[str, Any]]:
        """Have the service run a job. Without it, the pool is all that there is to act on."""
        await asyncio.sleep(0)  # The saves that have just begun go first.
        attachment = self._attachment
        if attachment is not None and not attachment.calls.is_silent:
            self._send_facts(attachment)
            return await attachment.calls.ask(m.Act(job), list)
        # One that is only silent still keeps pins in the pool, and we do not know which.
        may_remove = attachment is None and job.tier == POOL
        removes = job.action in ("clear", "drop")
        if job.action not in ("pins", *TREE_ACTIONS) or (removes and not may_remove):
            raise TierFailed(f"{_NAME} does not answer")
        has_pool = job.tier in (None, POOL) and job.action in TREE_ACTIONS
        return await self._user.act(job, []) if has_pool else []

    async def keep_pins(self) -> None:
        """Have the service keep the engine's pins, now and after each new attachment."""
        self._keeps_pins = True
        if self._attachment is not None:
            self._attachment.calls.tell(m.KeepPins())
        await asyncio.Future()
