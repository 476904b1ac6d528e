"""Both ends of a search, and of its load, in a cache that is another process's.

The cache holds a part's slots until the reader asks for the next, or falls silent. So a reader that
was slow may have copied slots that had been reused. It believes a load only when the cache has
answered its last question with `Whole`, which it does only for a load that it has never given up.
"""

import asyncio
import contextlib
import itertools
import weakref
from array import array
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvfabric.base.errors import KVFabricError, ProtocolError
from kvfabric.base.event_loop import EventLoop
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import Cache
from kvfabric.cache.load import Found, Loading, PrefillCost, Reach, Watch
from kvfabric.cache.service.calls import Calls
from kvfabric.cache.service.messages import (
    EndSearch,
    Find,
    Finding,
    More,
    NextPart,
    Request,
    Stale,
    Whole,
)
from kvfabric.control.ranks import Part
from kvfabric.kv.keys import Scope, pack_tokens
from kvfabric.scheduler.scheduler import PEER

SEARCHES_AT_ONCE = 32
"""Thousands of long prompts may be waiting, and each is copied when it is sent."""
ANSWER_TIMEOUT_S = 120.0
"""The cache has shorter deadlines of its own. This one is for a message that the network lost."""

Result = TypeVar("Result")


@dataclass
class _Search:
    found: Found
    parts: AsyncGenerator[Part, None] | None = None
    reading: "asyncio.Task[Part | None] | None" = None


class SearchServer:
    """Holds one reader's searches and loads. It belongs to the cache's event loop."""

    def __init__(self, tell: Callable[[Request], None]) -> None:
        self._tell = tell
        self._searches: dict[int, _Search] = {}
        self._loop = EventLoop(asyncio.get_running_loop())

    async def find(self, cache: Cache, find: Find) -> Finding:
        """Search the tiers, and remember the result until it is ended."""
        tokens = array("I", find.tokens)
        search = self._searches[find.search] = _Search(Found())
        found = search.found = await cache.find(find.scope, tokens, find.have, find.prefill)
        del tokens[:]  # A load needs only their keys, and may have a long wait ahead.
        if found.watch is not None:
            found.watch.on_stale = partial(self._tell, Stale(find.search))
        reaches = found.loading.reaches() if found.loading else []
        return Finding(reaches, found.faults, found.is_declined, found.shared_tokens)

    async def next_part(self, request: NextPart) -> More | Whole:
        """Give back the slots of a load's last part, and return its next."""
        search = self._searches.get(request.search)
        if search is not None and (loading := search.found.loading) is not None:
            search.parts = search.parts or loading.parts(request.start)
            search.reading = asyncio.create_task(_next_of(search.parts))
            await asyncio.wait([search.reading])
            if self._searches.get(request.search) is search:
                if part := self._outcome(request.search):
                    return More(part)
                return Whole(loading.reaches(), loading.faults)
        raise TierFailed("the cache has given the load up, as its reader was silent")

    def _outcome(self, number: int) -> Part | None:
        """A load that has failed is forgotten, or its next part would look like its end."""
        search = self._searches[number]
        reading, search.reading = search.reading, None
        assert reading is not None
        if reading.exception() is not None or reading.result() is None:
            del self._searches[number]
        return reading.result()

    def end(self, number: int) -> None:
        """Forget a search, and free its load's slots."""
        search = self._searches.pop(number, None)
        if search is not None and search.parts is not None:
            self._loop.spawn(_close(search.parts, search.reading))

    def end_loads(self) -> None:
        """Free all slots. The searches that hold none stay."""
        for number in [number for number, search in self._searches.items() if search.parts]:
            self.end(number)

    def end_all(self) -> None:
        """Forget the reader's searches, since it has gone."""
        for number in list(self._searches):
            self.end(number)


async def _next_of(parts: AsyncGenerator[Part, None]) -> Part | None:
    return await anext(parts, None)


async def _close(
    parts: AsyncGenerator[Part, None], reading: "asyncio.Task[Part | None] | None"
) -> None:
    if reading is not None:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
    await parts.aclose()


class SearchClient:
    """Searches a cache over `calls`. It belongs to the worker's event loop."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._loop = EventLoop(asyncio.get_running_loop())
        self._numbers = itertools.count()
        self._turns = asyncio.Semaphore(SEARCHES_AT_ONCE)
        self._watches: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()

    @property
    def is_in_use(self) -> bool:
        """True while anybody holds the result of a search."""
        return bool(self._watches)

    async def find(
        self, layout: str, scope: Scope, tokens: Sequence[int], have: int, prefill: PrefillCost
    ) -> Found:
        """Do what `Finder.find` does. The cache remembers the result for as long as we hold it."""
        number = next(self._numbers)
        watch = self._watches[number] = Watch([])
        end = partial(self._calls.tell, EndSearch(number))
        weakref.finalize(watch, self._loop.post_in_turn, 0, end).atexit = False
        try:
            async with self._turns:
                find = Find(number, layout, scope, pack_tokens(tokens), have, prefill)
                finding: Finding = await _in_time(self._calls.ask(find, Finding))
        except KVFabricError as error:
            return Found(faults=[str(error)])
        found = Found(None, finding.faults, finding.is_declined, finding.shared_tokens, watch)
        if finding.reaches:
            found.loading = _RemoteLoading(self._calls, number, finding, watch)
        return found

    async def handle(self, request: Request) -> None:
        """Take in the cache's news of a search."""
        if not isinstance(request, Stale):
            raise ProtocolError(f"a cache has sent {type(request).__name__} unasked")
        if (watch := self._watches.get(request.search)) is not None:
            watch.is_stale = True

    def mark_all_stale(self) -> None:
        """Have the requests that wait search again, since the cache has gone."""
        for watch in list(self._watches.values()):
            watch.is_stale = True


async def _in_time(answer: Awaitable[Result]) -> Result:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_TIMEOUT_S):
            return await answer
    raise TierFailed("the cache's answer was lost")


class _RemoteLoading(Loading):
    def __init__(self, calls: Calls, number: int, finding: Finding, watch: Watch) -> None:
        self._calls = calls
        self._number = number
        self._reaches = finding.reaches
        self._watch = watch
        """The search lasts as long as this."""
        self.stop = finding.reaches[-1].stop
        self.faults = []
        self.far = finding.slab

    def reaches(self) -> list[Reach]:
        return [each._replace(tier=PEER) for each in self._reaches] if self.far else self._reaches

    async def parts(self, start: int) -> AsyncGenerator[Part, None]:
        request = NextPart(self._number, start)
        try:
            while True:
                answer: More | Whole = await _in_time(self._calls.ask(request, More | Whole))
                if isinstance(answer, Whole):
                    self._reaches, self.faults = answer.reaches, answer.faults
                    return
                yield answer.part
        except BaseException:
            self._calls.tell(EndSearch(self._number))
            raise
