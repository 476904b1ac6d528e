"""A prefix on its way up from the tiers. Each part goes to the pool while the next are read."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvfabric.base.event_loop import EventLoop
from kvfabric.cache.format.chunks import Chain, Checkpoint, Form, piece_key
from kvfabric.cache.format.sealing import Damaged
from kvfabric.cache.slab import Slab, Slot
from kvfabric.cache.store.host_store import HostStore
from kvfabric.cache.store.index import Entry
from kvfabric.cache.store.runner import TierExecutor
from kvfabric.cache.store.store import Store
from kvfabric.control.ranks import Part, Piece

READ_TIMEOUT_S = 5.0
SLOWEST_BYTES_PER_S = 5e6


class Run(NamedTuple):
    """Consecutive chunks that one tier holds."""

    executor: TierExecutor
    entries: list[Entry]


class _Read(NamedTuple):
    slot: Slot
    future: "Future[Any] | None"
    """This is None for an entry that lies in its slot already."""

    @property
    def has_succeeded(self) -> bool:
        return self.future is None or (self.future.done() and self.future.exception() is None)


class Loading:
    """The chunks that the tiers hold of a prompt, up to token `stop`. It holds no memory yet.

    Any thread may read it. Only the cache's event loop may call `parts`.
    """

    def __init__(
        self, runs: list[Run], slab: Slab, form: Form, checkpoint: Run | None = None
    ) -> None:
        self.runs = runs
        self._checkpoint = checkpoint
        """These are the pieces of the checkpoint at `stop`, if the model has checkpoints."""
        self._form = form
        self.stop = runs[-1].entries[-1].stop
        self._slab = slab
        self._chunk_tokens = form.chunk_tokens
        self._chunk_bytes = form.chunk_bytes

    def tokens_by_tier(self, have: int) -> Counter[str]:
        """Count the tokens that each tier supplies beyond the first `have`, which the pool held."""
        if self._checkpoint is not None and not self._form.groups:  # Its chunks are empty.
            return Counter({self._checkpoint.executor.name: max(self.stop - have, 0)})
        counts: Counter[str] = Counter()
        for executor, entries in self.runs:
            beyond = max(entries[-1].stop - have, 0)
            counts[executor.name] += min(beyond, len(entries) * self._chunk_tokens)
        return counts

    async def parts(self, start: int) -> AsyncGenerator[Part, None]:
        """Yield the tokens from `start` on, in order, as soon as they are in the slab and right.

        A part's slots are valid until the next is asked for. It raises TierFailed for any fault.
        """
        if self._checkpoint is not None:
            executor, entries = self._checkpoint
            pieces = zip(self._form.pieces(self.stop), entries, strict=True)
            lacking = {piece: entry for piece, entry in pieces if self._lacking(piece, start)}
            unread = deque(lacking)
            wanted = list(lacking.values())
            with _RunReader(executor, wanted, self._slab, self._chunk_bytes) as reader:
                while unread:
                    for slot in await reader.next_slots():
                        piece = unread.popleft()
                        yield Part(self._lacking(piece, start).start, piece.stop, [slot], piece)
        for executor, entries in self.runs if self._form.groups else ():
            wanted = [entry for entry in entries if entry.stop > start]
            if not wanted:
                continue
            with _RunReader(executor, wanted, self._slab, self._chunk_bytes) as reader:
                while start < wanted[-1].stop:
                    slots = await reader.next_slots()
                    stop = (start // self._chunk_tokens + len(slots)) * self._chunk_tokens
                    yield Part(start, stop, slots)
                    start = stop

    def _lacking(self, piece: Piece, start: int) -> range:
        """Return a piece's tokens that a pool lacks which has those before `start`."""
        is_state = self._form.checkpointed[piece.group - len(self._form.groups)].window is None
        return range(piece.start if is_state else max(piece.start, start), piece.stop)


async def read_for_nobody(run: Run, slab: Slab, form: Form) -> None:
    """Read a run's entries, so that its tier's speed is measured. It raises TierFailed."""
    with _RunReader(run.executor, run.entries, slab, form.chunk_bytes) as reader:
        unread = len(run.entries)
        while unread:
            unread -= len(await reader.next_slots())


class _RunReader:
    """Reads a run's entries into slots, as many at once as its tier allows, within its `with`."""

    def __init__(
        self, executor: TierExecutor, entries: list[Entry], slab: Slab, chunk_bytes: int
    ) -> None:
        self._executor = executor
        self._entries = entries
        self._slab = slab
        self._chunk_bytes = chunk_bytes
        self._begun: deque[_Read] = deque()
        self._in_use: list[_Read] = []
        self._has_begun = asyncio.Event()
        self._feeder: asyncio.Task[None] | None = None
        self._unread = len(entries)
        self._loop = EventLoop(asyncio.get_running_loop())

    def __enter__(self) -> "_RunReader":
        speed = self._executor.speed
        speed.queued_bytes += self._unread * self._chunk_bytes
        self._started = time.perf_counter(), speed.delivered_bytes
        resident = self._resident_slots()
        if all(resident):
            self._begun.extend(_Read(slot, None) for slot in resident if slot)
        else:
            self._feeder = asyncio.create_task(self._begin_reads(resident))
            self._feeder.add_done_callback(lambda _: self._has_begun.set())
        return self

    def _resident_slots(self) -> list[Slot | None]:
        store = self._executor.store
        if isinstance(store, HostStore):
            return [store.tier.slot_of(entry.name) for entry in self._entries]
        return [None] * len(self._entries)

    async def _begin_reads(self, resident: list[Slot | None]) -> None:
        executor = self._executor
        for entry, slot in zip(self._entries, resident, strict=True):
            future = None
            if slot is None:
                await executor.read_permits.acquire()
                try:
                    (slot,) = await self._slab.take(1)
                except BaseException:
                    executor.read_permits.release()
                    raise
                future = executor.readers.submit(executor.store.read, entry, slot.data)
            self._begun.append(_Read(slot, future))
            self._has_begun.set()

    async def next_slots(self) -> list[int]:
        """Give up the slots of the last call, and return those of the entries that are ready."""
        self._release(self._in_use)
        timeout = READ_TIMEOUT_S + self._chunk_bytes / SLOWEST_BYTES_PER_S
        try:
            await self._until_begun(timeout)
        except OSError as error:  # That includes a timeout, and a lack of memory.
            raise self._executor.failure(error) from error
        first = self._begun[0].future
        if first is not None:
            await self._executor.result_of(first, timeout)
        while self._begun and self._begun[0].has_succeeded:
            self._in_use.append(self._begun.popleft())
        self._count_as_read(len(self._in_use))
        return [read.slot.offset for read in self._in_use]

    async def _until_begun(self, timeout: float) -> None:
        while not self._begun:
            assert self._feeder is not None
            if self._feeder.done():
                self._feeder.result()
            self._has_begun.clear()
            await asyncio.wait_for(self._has_begun.wait(), timeout)

    def _count_as_read(self, chunks: int) -> None:
        self._unread -= chunks
        self._executor.speed.queued_bytes -= chunks * self._chunk_bytes
        self._executor.speed.delivered_bytes += chunks * self._chunk_bytes

    def _release(self, reads: "list[_Read] | deque[_Read]") -> None:
        """Give back the permits. A read that hangs keeps its own, as it keeps its slot."""
        loop, permits = self._loop, self._executor.read_permits
        for read in reads:
            if read.future is not None:
                read.future.add_done_callback(lambda _: loop.post(permits.release))
        reads.clear()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._feeder is not None:
            self._feeder.cancel()
        # After damage the other reads go on, since they delete what they find damaged too.
        if not isinstance(error and error.__cause__, Damaged):
            for read in self._begun:
                if read.future is not None:
                    read.future.cancel()
        self._release(self._in_use)
        self._release(self._begun)
        speed = self._executor.speed
        speed.queued_bytes -= self._unread * self._chunk_bytes
        if error is None and self._entries:
            started, delivered = self._started
            speed.add(speed.delivered_bytes - delivered, time.perf_counter() - started)
            self._executor.store.counters["hits"] += len(self._entries)


def stored_checkpoints(
    store: Store, form: Form, chain: Chain, after: int, chunks: int
) -> Iterator[tuple[Checkpoint, list[Entry]]]:
    """Yield a store's whole checkpoints beyond the first `after` chunks, up to `chunks`.

    The last comes first. This may block.
    """
    counts = range(chunks, after, -1)
    last_pieces = store.names_of([piece_key(chain.keys[count - 1], 0) for count in counts])
    count_of = dict(zip(last_pieces, counts, strict=True))
    for name in store.each_held(last_pieces):
        checkpoint = Checkpoint(form, chain, count_of[name])
        entries = store.held(store.names_of(checkpoint.keys))
        if len(entries) == len(checkpoint.keys):
            yield checkpoint, entries
