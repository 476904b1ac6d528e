"""The part of a tier that the routers are told of: what was used last, with all that precedes it.

A router matches a prompt from its first chunk on, so an entry is of no use to it without those
before. Like the tier itself, this part therefore only ever loses tails.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.store.index import Index, Link

MOST_HINTS = 100_000
"""The routers follow this many of a tier's entries. Workers find the others all the same."""
_ROWS_A_QUERY = 1000


class HintChanges(NamedTuple):
    """The hints that the hot part has gained and lost."""

    added: list[int]
    removed: list[int]


class HotEntries:
    """Follows the recently used entries of one layout, whichever worker has used them.

    Any thread may use it. Inside, an entry is known by the hash of its name, which is smaller.
    """

    def __init__(self, seal: Seal, layout: int) -> None:
        self.hints: dict[int, int] = {}
        """The entries by their hints. It may be read at any time."""
        self._seal = seal
        self._layout = layout
        self._entries: dict[int, tuple[int, int]] = {}
        """Each entry's hint and parent."""
        self._children: dict[int, int] = {}
        self._by_use: OrderedDict[int, None] = OrderedDict()
        """Coldest first. It has every tail; any other entry stays for its children's sake."""
        self._changed: set[int] = set()
        self._untaken: deque[HintChanges] = deque()
        self._followed: Index | None = None
        self._last_change = 0
        self._began_in_scan = False
        self._turn = threading.Lock()

    def take_changes(self) -> Iterator[HintChanges]:
        """Yield the changes since the last call, in their order. This never blocks."""
        while self._untaken:
            yield self._untaken.popleft()

    def follow(self, index: Index) -> None:
        """Take in all of the index's changes. This may block for a second."""
        with self._turn:
            # A first scan adds entries in any order. Only then does it learn of their uses.
            has_scanned = self._began_in_scan and not index.state().is_scanning
            if has_scanned or index is not self._followed:
                self._start_over(index)
            last = index.last_change()
            while self._last_change < last:
                if not self._take_in(index):
                    self._start_over(index)
            self._end_changes()

    def is_behind(self, index: Index) -> bool:
        """Tell whether the index has changes that have not been taken in."""
        return self._last_change < index.last_change()

    def follow_if_brief(self, index: Index) -> bool:
        """Do what `follow` does if that takes a few milliseconds at most, and tell whether."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            is_brief = (
                index is self._followed
                and index.last_change() - self._last_change <= _ROWS_A_QUERY
                and self._take_in(index)
            )
            self._end_changes()
            return is_brief
        finally:
            self._turn.release()

    def _take_in(self, index: Index) -> bool:
        """Take in the next changes. Return False if the index no longer lists them."""
        changes = index.changes_after(self._last_change, _ROWS_A_QUERY)
        if changes and self._last_change + 1 not in changes:
            return False
        ours = [link for link in changes.values() if link.layout == self._layout]
        for link, hint in self._with_hints(ours):
            if link.name is not None:
                self._on_used(index, link, hint)
            elif hint in self.hints:
                self._drop(self.hints[hint])
        self._trim()
        self._last_change = max(changes, default=self._last_change)
        return True

    def _start_over(self, index: Index) -> None:
        self._followed = None
        self._changed.symmetric_difference_update(self.hints)
        for table in (self.hints, self._entries, self._children, self._by_use):
            table.clear()
        self._began_in_scan = index.state().is_scanning
        self._last_change = index.last_change()
        pages = MOST_HINTS // _ROWS_A_QUERY + 1
        sources = index.last_used(_ROWS_A_QUERY), index.last_added(_ROWS_A_QUERY)
        for links in chain.from_iterable(islice(each, pages) for each in sources):
            ours = [link for link in links if link.layout == self._layout]
            for link, hint in self._with_hints(ours):
                if len(self._entries) < MOST_HINTS and hint not in self.hints:
                    self._on_used(index, link, hint)
                    self._by_use.move_to_end(hash(link.name), last=False)
            if len(self._entries) >= MOST_HINTS:
                break
        self._trim()
        self._followed = index

    def _with_hints(self, links: list[Link]) -> Iterator[tuple[Link, int]]:
        hints = self._seal.decrypt_hints([link.hint for link in links]) if links else []
        return zip(links, hints, strict=True)

    def _on_used(self, index: Index, link: Link, hint: int) -> None:
        entry = hash(link.name)
        self._add(link, hint)
        self._by_use[entry] = None
        self._by_use.move_to_end(entry)
        parent, count = link.parent, 4
        while parent is not None and hash(parent) not in self._entries:
            earlier = index.links_up_from(parent, count)
            for each in self._with_hints(earlier):
                self._add(*each)
            parent = earlier[-1].parent if len(earlier) == count else None
            count = min(4 * count, _ROWS_A_QUERY)

    def _add(self, link: Link, hint: int) -> None:
        entry, parent = hash(link.name), hash(link.parent)
        if hint not in self.hints:
            self._entries[entry] = hint, parent
            self._children[parent] = self._children.get(parent, 0) + 1
            self.hints[hint] = entry
            self._changed ^= {hint}

    def _drop(self, entry: int) -> None:
        """Forget an entry. If that makes a tail of its parent, that is the next to go."""
        hint, parent = self._entries.pop(entry)
        del self.hints[hint]
        self._changed ^= {hint}
        self._by_use.pop(entry, None)
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
            if parent in self._entries and parent not in self._by_use:
                self._by_use[parent] = None
                self._by_use.move_to_end(parent, last=False)

    def _trim(self) -> None:
        while len(self._entries) > MOST_HINTS and self._by_use:
            entry, _ = self._by_use.popitem(last=False)
            if entry not in self._children:
                self._drop(entry)

    def _end_changes(self) -> None:
        if self._changed:
            added = set(filter(self.hints.__contains__, self._changed))
            self._untaken.append(HintChanges(list(added), list(self._changed - added)))
            self._changed = set()
