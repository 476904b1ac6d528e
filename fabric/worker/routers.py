"""A worker's membership of all its routers: finding them, reporting to them, and obeying them."""

import asyncio
import contextlib
import logging
import secrets
from typing import Any

import msgspec

from kvfabric.base.errors import UsageError
from kvfabric.base.event_loop import in_new_thread
from kvfabric.base.lifecycle import DRAIN_S, run_until_first_ends
from kvfabric.base.net import join_address, resolve_all, split_address, split_addresses
from kvfabric.control.frames import Message
from kvfabric.control.routing import (
    AskRouters,
    Cancel,
    Drain,
    Failed,
    Job,
    Lend,
    Manage,
    Managed,
    Rejected,
    Report,
    Resync,
    Welcome,
)
from kvfabric.worker.kv_worker import KVWorker
from kvfabric.worker.session import RouterSession

log = logging.getLogger(__name__)

MAX_JOBS = 4096
HEARTBEAT_S = 0.5
FEW_JOBS = 32
"""With more jobs than this, reports grow long, and so are sent less often."""
SHORTEST_PAUSE_S = 0.01
MESSAGES_A_TURN = 64
"""Each may start or cancel a task, whose work the socket's own limit on a turn does not see."""
RESOLVE_S = 2.0
ANSWER_TIMEOUT_S = 1.0
"""Another router gets this long to answer a question."""
_CONNECTING_S = 0.05
_GONE_S = 30.0
"""A worker that is turned away no longer waits for a router that has been gone this long."""


class Routers:
    """Keeps a session with each router that `addresses` name. It belongs to the worker's loop.

    A name may stand for several routers, and a router may have several processes. A router that is
    no longer named keeps its session until it hangs up, so that it can finish its requests.
    """

    def __init__(self, addresses: str, worker: KVWorker) -> None:
        self._worker = worker
        self._named: dict[tuple[str, int], list[str]] = {
            each: [] for each in split_addresses(addresses)
        }
        """For each host and port that was given, these are the addresses that it last had."""
        self._sessions: dict[str, RouterSession] = {}
        self._listeners: dict[str, asyncio.Task[None]] = {}
        self._answers: dict[str, asyncio.Future[Managed]] = {}
        self._is_draining = False
        self._is_report_due = False
        self._dismissal = asyncio.Event()
        self._failure: asyncio.Future[None] = asyncio.Future()
        self.trouble: str | None = None
        """If this is set when `run` ends, the routers are told that it is the reason."""
        worker.send = self._send_to_all

    async def run(self) -> None:
        """Serve until cancelled or dismissed, and then say goodbye and cancel the jobs.

        It raises UsageError if every router turns the worker away.
        """
        resolvers = [self._keep_resolving(*each) for each in self._named]
        try:
            await run_until_first_ends(
                self._keep_reporting(),
                self._watch_for_connections(),
                self._until_dismissed(),
                *resolvers,
            )
        finally:
            jobs = [task for session in self._sessions.values() for task in session.jobs.values()]
            for address in list(self._sessions):
                self._leave(address)
            await asyncio.gather(*jobs, return_exceptions=True)

    def dismiss(self) -> None:
        """Have `run` drain the worker and return."""
        self._dismissal.set()

    @property
    def is_dismissed(self) -> bool:
        """True once the worker has been told to leave for good."""
        return self._dismissal.is_set()

    async def _until_dismissed(self) -> None:
        async def drain_when_told() -> None:
            await self._dismissal.wait()
            await self.drain()

        async def fail() -> None:
            await self._failure

        await run_until_first_ends(drain_when_told(), fail())

    async def drain(self) -> None:
        """Ask for no more work, and return when the running jobs and their saves are done."""
        self._is_draining = True
        self._report()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                await asyncio.sleep(0.1)  # Jobs may still be on their way.
                while self._count_jobs():
                    await asyncio.sleep(0.05)
                await self._worker.cache.flush()

    def _count_jobs(self) -> int:
        return sum(len(session.jobs) for session in self._sessions.values())

    def _send_to_all(self, message: Message) -> None:
        for session in self._sessions.values():
            session.send(message)

    # ---- finding the routers ----

    async def _keep_resolving(self, host: str, port: int) -> None:
        has_complained = False
        while True:
            try:
                found = await in_new_thread(resolve_all, host)
            except UsageError as error:
                if not has_complained:
                    log.warning("%s", error)
                has_complained = True
            else:
                has_complained = False
                self._named[host, port] = [join_address(each, port) for each in found]
                self._update_sessions()
                if found == [host]:  # An address never changes.
                    await asyncio.Future()
            await asyncio.sleep(RESOLVE_S)

    def _update_sessions(self) -> None:
        """Join the routers that are new, and leave those that are neither named nor there."""
        wanted = {address for addresses in self._named.values() for address in addresses}
        for address in wanted & self._sessions.keys():
            host, _ = split_address(address)
            wanted |= {join_address(host, port) for port in self._sessions[address].sibling_ports}
        for address in wanted - self._sessions.keys():
            session = RouterSession(address, self._worker.info.incarnation, self._on_job_end)
            self._sessions[address] = session
            self._listeners[address] = asyncio.create_task(self._listen(session))
            self._worker.changed.set()
        for address in self._sessions.keys() - wanted:
            if not (self._sessions[address].is_connected or self._sessions[address].jobs):
                self._leave(address)

    def _leave(self, address: str) -> None:
        self._listeners.pop(address).cancel()
        self._sessions.pop(address).close(self.trouble)

    # ---- reporting ----

    def _report(self) -> None:
        worker = self._worker
        worker.changed.clear()
        self._is_report_due = False
        for session in self._sessions.values():
            session.check_connection()
        connected = [session for session in self._sessions.values() if session.is_connected]
        cache_ticket = worker.cache.ticket()
        load = msgspec.structs.replace(
            worker.engine.workload(),
            tier_rates=worker.cache.rates(),
            lends_tiers=cache_ticket is not None,
        )
        common = Report(
            info=worker.info,
            blocks=worker.engine.blocks(),
            jobs=[],
            load=load,
            tiers=worker.cache.use(),
            number=0,
            prefixes=worker.events.changes(),
            complete=False,
            draining=self._is_draining,
            adapters=dict(worker.adapters),
            other_jobs=self._count_jobs(),
            cache_ticket=cache_ticket,
        )
        is_any_behind = any(session.is_behind for session in connected)
        everything = worker.events.everything() if is_any_behind else {}
        decoding = sum(len(session.decoding) for session in self._sessions.values())
        for session in connected:
            session.report(common, decoding, everything)

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            pause = SHORTEST_PAUSE_S * max(self._count_jobs() / FEW_JOBS, 1)
            await asyncio.sleep(min(pause, HEARTBEAT_S / 2))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._worker.changed.wait()

    async def _watch_for_connections(self) -> None:
        """Report to a router as soon as it is there, so that all workers join it together."""
        while True:
            absent = [each for each in self._sessions.values() if not each.is_connected]
            if any(each.socket.takes_messages() for each in absent):
                self._worker.changed.set()
            await asyncio.sleep(_CONNECTING_S if absent or not self._sessions else HEARTBEAT_S)

    def _on_job_end(self) -> None:
        """Report at once, so that a client's next request finds what its last one has cached."""
        if self._count_jobs() >= FEW_JOBS:
            self._worker.changed.set()
        elif not self._is_report_due:
            self._is_report_due = True
            asyncio.get_running_loop().call_soon(self._report)

    # ---- obeying ----

    async def _listen(self, session: RouterSession) -> None:
        """A worker that reports to a router gets its jobs, so it must never stop listening."""
        while True:
            try:
                return await self._obey(session)
            except Exception:
                log.exception("a message from the router at %s is lost", session.address)
                await asyncio.sleep(SHORTEST_PAUSE_S)

    async def _obey(self, session: RouterSession) -> None:
        count = 0
        async for message in session.socket:
            if isinstance(message, Job):
                self._start(session, message)
            elif isinstance(message, Cancel):
                session.cancel(message)
            else:
                self._on_message(session, message)
            count += 1
            if count % MESSAGES_A_TURN == 0:
                await asyncio.sleep(0)

    def _start(self, session: RouterSession, job: Job) -> None:
        if self._count_jobs() < MAX_JOBS:
            session.start(job, self._run_job)
        else:
            session.send(Failed(job.job, f"it has {MAX_JOBS} jobs already"))

    def _on_message(self, session: RouterSession, message: Message) -> None:
        if isinstance(message, Resync):
            session.is_behind = True
            self._worker.changed.set()
        elif isinstance(message, Welcome):
            session.is_member, session.rejection = True, None
            session.sibling_ports = message.sibling_ports
            self._update_sessions()
        elif isinstance(message, Rejected):
            self._on_rejection(session, message.reason)
        elif isinstance(message, Drain):
            self.dismiss()
        elif isinstance(message, Managed) and message.job in self._answers:
            answer = self._answers.pop(message.job)
            answer.set_result(message)

    def _on_rejection(self, session: RouterSession, reason: str) -> None:
        is_news = session.rejection != reason
        session.is_member, session.rejection = False, reason
        possible = [each for each in self._sessions.values() if each.seconds_unreachable < _GONE_S]
        if not all(each.rejection for each in possible):
            if is_news:
                log.warning("the router at %s turned this worker away: %s", session.address, reason)
        elif not self._failure.done():
            self._failure.set_exception(UsageError(f"the router turned this worker away: {reason}"))

    async def _run_job(self, session: RouterSession, job: Job) -> None:
        self._worker.changed.set()
        level = logging.DEBUG if isinstance(job, Manage | AskRouters) else logging.INFO
        log.log(level, "%s: %s", job.job, type(job).__name__.lower())
        if isinstance(job, Manage):
            session.send(await self._manage(job))
        elif isinstance(job, AskRouters):
            session.send(Managed(job.job, await self._ask_others(session, job)))
        elif isinstance(job, Lend):
            await self._worker.lend(job)
        else:
            await self._worker.engine.serve(job, session.send)

    async def _manage(self, job: Manage) -> Managed:
        try:
            answer = Managed(job.job, await self._worker.admin.handle(job))
        except UsageError as error:
            answer = Managed(job.job, [], str(error))
        await asyncio.sleep(0)  # This lets the tiers' last changes reach the report.
        self._report()
        return answer

    async def _ask_others(self, asker: RouterSession, job: AskRouters) -> list[dict[str, Any]]:
        """Put one router's question to the others, and return the rows of those that answer."""
        asked: dict[str, asyncio.Future[Managed]] = {}
        for session in self._sessions.values():
            if session is not asker and session.is_connected and session.is_member:
                name = secrets.token_hex(8)
                asked[name] = self._answers[name] = asyncio.Future()
                session.send(msgspec.structs.replace(job, job=name))
        try:
            if asked:
                await asyncio.wait(asked.values(), timeout=ANSWER_TIMEOUT_S)
        finally:
            for name in asked:
                self._answers.pop(name, None)
        return [row for answer in asked.values() if answer.done() for row in answer.result().rows]
