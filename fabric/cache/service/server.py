"""`kvfabric cache serve`: one slab, one index and one set of tiers for all engines of a host."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

import uvloop

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.event_loop import EventLoop, in_new_thread
from kvfabric.base.host_memory import total_memory
from kvfabric.base.lifecycle import run_until_first_ends, stop_signal
from kvfabric.base.net import raise_open_file_limit, reachable_address
from kvfabric.base.secret import check_may_listen
from kvfabric.base.sizes import MIB, format_size
from kvfabric.cache.cache import Cache
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.options import OFF, CacheOptions, Lanes
from kvfabric.cache.service import fit, meeting
from kvfabric.cache.service.calls import TICK_S
from kvfabric.cache.service.messages import Engine, Service
from kvfabric.cache.service.peers import Lender, can_lend
from kvfabric.cache.service.session import Session
from kvfabric.cache.slab import Slab
from kvfabric.cache.store.host_store import HostStore
from kvfabric.cache.store.opening import open_stores
from kvfabric.cache.store.store import Store
from kvfabric.transports.registry import routes_for

log = logging.getLogger(__name__)

BUFFER_BYTES = 512 * MIB
"""Beyond the host tier, the slab has this much for copies, and twice that for each shared tier."""
ROOM_TIMEOUT_S = 30.0
"""The engines of a service that has died need a moment to give its memory back."""
LAST_ENGINES_S = 5.0
LAST_WRITES_S = 5.0


class CacheService:
    """Serves the engines that attach. It belongs to the event loop that made it."""

    def __init__(self, options: CacheOptions, stores: list[Store], lanes: Lanes) -> None:
        self._options = options
        self._stores = stores
        self._lanes = lanes
        self._settings = fit.settings_of(options, lanes)
        self._name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._loop = EventLoop(asyncio.get_running_loop())
        self._slab = Slab(options.host_cache + BUFFER_BYTES * (1 + 2 * len(options.shared_tiers)))
        self._host = next((store for store in stores if isinstance(store, HostStore)), None)
        if self._host is not None:
            self._slab.make_room = partial(self._host.make_room_in, self._slab)
        self._lender = Lender(self._slab, lanes)
        self._attached: defaultdict[str, set[Session]] = defaultdict(set)
        """These are known by their form's `layout_id`."""
        self._leaving: set[Session] = set()
        self._is_ready = asyncio.Event()
        self._has_engines = asyncio.Event()

    @property
    def _sessions(self) -> list[Session]:
        return [session for sessions in self._attached.values() for session in sessions]

    async def run(self, listening: socket.socket) -> None:
        """Get the slab ready, and serve until cancelled."""
        try:
            await run_until_first_ends(self._accept(listening), self._lender.run(), self._serve())
        finally:
            await self._loop.cancel_tasks()

    async def drain(self) -> None:
        """Give engines that are stopping too a moment, and then finish the writes under way."""
        deadline = time.monotonic() + LAST_ENGINES_S
        while self._sessions and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        flushes = [session.flush() for session in (*self._sessions, *self._leaving)]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*flushes), LAST_WRITES_S)

    async def _serve(self) -> None:
        await self._fill_slab()
        if can_lend(self._lanes):
            await self._lender.descriptor()
        self._is_ready.set()
        tiers = ", ".join(store.name for store in self._stores)
        log.info("ready, with a slab of %s. Its tiers: %s", format_size(self._slab.size), tiers)
        while await self._has_engines.wait():
            await asyncio.sleep(TICK_S)
            for session in self._sessions:
                session.tick()

    async def _fill_slab(self) -> None:
        deadline = time.monotonic() + ROOM_TIMEOUT_S
        while True:
            try:
                return await self._slab.fill()
            except UsageError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(1)

    def _describe(self) -> Service:
        held_bytes = self._host.tier.slot_bytes if self._host else 0
        forms = [cache.form for cache in self._lender.caches.values()]
        return Service(
            name=self._name,
            pid=os.getpid(),
            tiers=[store.name for store in self._stores],
            slab_bytes=self._slab.size,
            settings=self._settings,
            engines=sorted(session.engine.id for session in self._sessions),
            tickets=[self._lender.ticket(form, self._name) for form in forms],
            held_bytes=held_bytes,
            busy_bytes=self._slab.taken_bytes - held_bytes,
        )

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            try:
                connection, _ = await self._loop.loop.sock_accept(listening)
            except OSError as error:  # The process is probably out of descriptors.
                log.warning("cannot accept an engine: %s", error)
                await asyncio.sleep(1)
            else:
                self._loop.spawn(self._admit(connection))

    async def _admit(self, connection: socket.socket) -> None:
        with connection:
            connection.settimeout(meeting.TIMEOUT_S)
            try:
                name = self._options.service
                await in_new_thread(partial(meeting.prove, connection, name, is_service=True))
                await in_new_thread(meeting.send, connection, self._describe())
                engine = await in_new_thread(meeting.receive, connection, Engine)
                await self._is_ready.wait()
                await self._attach(connection, engine)
            except ConnectionError:
                pass  # It has only looked.
            except (KVFabricError, OSError) as error:
                log.warning("refused an engine: %s", describe(error))

    async def _attach(self, connection: socket.socket, engine: Engine) -> None:
        form = engine.form
        with contextlib.ExitStack() as resources:
            ours, theirs = os.pipe()
            resources.callback(os.close, ours)
            try:
                socket.send_fds(connection, [b"f"], [self._slab.file, theirs])
            finally:
                os.close(theirs)
            stream = await meeting.Stream.over(connection.dup())
            connection.close()
            ticket = self._lender.ticket(form, engine.id) if can_lend(self._lanes) else None
            session = Session(engine, self._cache_for(form), stream, ours, self._name, ticket)
            log.info("%s has attached", engine.id)
            self._attached[form.layout_id].add(session)
            self._has_engines.set()
            try:
                await session.run()
            finally:
                self._attached[form.layout_id].remove(session)
                if not self._sessions:
                    self._has_engines.clear()
            log.info("%s has gone", engine.id)
            self._leaving.add(session)
            resources.callback(self._leaving.remove, session)
            await session.outlast_ranks()

    def _cache_for(self, form: Form) -> Cache:
        """Return the tiers as the engines of one layout see them. Entries outlive all of those."""

        def on_hints(tier: str, added: list[int], removed: list[int]) -> None:
            for session in self._attached[form.layout_id]:
                session.send_hints(tier, added, removed)

        caches = self._lender.caches
        if form.layout_id not in caches:
            cache = Cache(self._options, self._stores, form, on_hints, self._slab)
            caches[form.layout_id] = cache
            self._loop.spawn(cache.run())
        return caches[form.layout_id]


def serve(options: CacheOptions, lanes: Lanes, workers: int) -> None:
    """Run a host's cache until it is stopped. Its host tier has room for that many workers."""
    options = replace(options, host_cache=options.host_cache * workers)
    if workers > 1 and options.host_cache > total_memory():
        raise UsageError(
            f"--host-cache for {workers} workers is {format_size(options.host_cache)}, but there "
            f"is only {format_size(total_memory())} of memory. Lower it, or give a container more."
        )
    if options.cache_service == OFF:
        raise UsageError("--cache-service off is for engines. Leave it out, or give a name.")
    stores = open_stores(options)
    if not stores:
        raise UsageError("there is nothing to serve. Give --host-cache or another tier a size.")
    routes_for(lanes.transport, None, lanes.encrypt)  # raises for a wrong name
    check_may_listen(reachable_address(lanes.host), insists=lanes.encrypt)
    raise_open_file_limit()

    async def main(listening: socket.socket) -> None:
        service = CacheService(options, stores, lanes)
        await run_until_first_ends(service.run(listening), stop_signal(service.drain))

    with meeting.listening(options.service) as listening:
        uvloop.run(main(listening))
