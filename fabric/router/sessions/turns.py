"""The prompts that the router remembers: to recognise a session's next turn, and to name by id."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from kvfabric.base.sizes import MIB
from kvfabric.router.budget import MemoryBudget
from kvfabric.router.sessions.prefixes import Prefixes
from kvfabric.router.sessions.tokens import PagedTokens, TokenPage

BRIEF_TOKENS = 8192
"""A prompt of at most so many is quickly read again. Without a session, it is kept only briefly."""
BRIEF_BYTES = 32 * MIB
SHARE = 0.75
"""All turns may take this much of the budget."""
_TURN_OVERHEAD = 1500
_PAGE_OVERHEAD = 350
"""These two are the bytes that Python's objects add."""


class Fingerprint(NamedTuple):
    """Names a request by what it sent, before anything is tokenized."""

    conversation: bytes
    """A digest of its owner, and of its messages but the opening system ones."""
    preamble: bytes
    """A digest of all else that shapes the prompt: those system messages, tools and options."""
    size: int
    """Together they had this many bytes, apart from media."""


@dataclass(eq=False, slots=True)
class Turn:
    """What one request's prompt became."""

    request_id: str
    prefixes: Prefixes
    fingerprint: Fingerprint | None
    _size: int = 0
    _hash_bytes: int = 0


class Turns:
    """Keeps the latest turns within the budget. A page of tokens is kept once for each owner."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        budget.forget_one = self._forget_one
        self._brief: OrderedDict[str, Turn] = OrderedDict()
        self._brief_bytes = 0
        self._lasting: OrderedDict[str, Turn] = OrderedDict()
        """These two hold the turns by their requests' ids, with the next to be forgotten first."""
        self._by_conversation: dict[bytes, Turn] = {}
        self._pages: dict[Hashable, tuple[TokenPage, int]] = {}
        """The pages of the lasting turns, with how often each is used."""

    def of_request(self, request_id: str) -> Turn | None:
        """Return the turn of a request, by the router's own id for it."""
        return self._lasting.get(request_id) or self._brief.get(request_id)

    def of_conversation(self, digest: bytes) -> Turn | None:
        """Return the latest turn whose fingerprint has that `conversation`."""
        return self._by_conversation.get(digest)

    def remember(self, turn: Turn, earlier_id: str | None, *, has_session: bool) -> None:
        """Add a turn. The earlier one that it goes on from then keeps only its tokens."""
        if self.of_request(turn.request_id) is not None:  # It was tried again, on other weights.
            self._forget(turn.request_id)
        prefixes = turn.prefixes
        tokens, length = prefixes.tokens, len(prefixes.tokens)
        if has_session or length > BRIEF_TOKENS:
            self._lasting[turn.request_id] = turn
            tokens = self._keep_pages(prefixes)
        else:
            self._brief[turn.request_id] = turn
            turn._size = 4 * length + _PAGE_OVERHEAD * len(tokens.pages)
        if turn.fingerprint is not None:
            self._by_conversation[turn.fingerprint.conversation] = turn
        if turn.fingerprint is not None and length > BRIEF_TOKENS:
            turn.prefixes = prefixes.followed_by(tokens, length, prefixes.media)
            turn._hash_bytes = turn.prefixes.hash_bytes
        else:
            turn.prefixes = Prefixes(prefixes.sharing, tokens, prefixes.media)
        turn._size += _TURN_OVERHEAD + 8 * len(tokens.pages) + len(prefixes.sharing.salt or "")
        self._budget.remembered += turn._size + turn._hash_bytes
        if turn.request_id in self._brief:
            self._brief_bytes += turn._size
        if earlier_id is not None and earlier_id in self._lasting:
            self._drop_hashes(self._lasting[earlier_id])
        self._make_room()

    def _make_room(self) -> None:
        budget = self._budget
        room = min(SHARE * budget.limit, budget.limit - budget.booked)
        while (self._brief_bytes > BRIEF_BYTES or budget.remembered > room) and self._forget_one():
            pass

    def _drop_hashes(self, turn: Turn) -> None:
        whole = turn.prefixes
        self._budget.remembered -= turn._hash_bytes
        turn._hash_bytes = 0
        turn.prefixes = Prefixes(whole.sharing, whole.tokens, whole.media)

    def _keep_pages(self, prefixes: Prefixes) -> PagedTokens:
        owner = _owner_of(prefixes)
        pages = []
        for page in prefixes.tokens.pages:
            kept, uses = self._pages.get((owner, page.digest)) or (page.compressed(), 0)
            self._pages[owner, page.digest] = kept, uses + 1
            if not uses:
                self._budget.remembered += len(kept.data) + _PAGE_OVERHEAD
            pages.append(kept)
        return PagedTokens(pages, len(prefixes.tokens))

    def _forget_one(self) -> bool:
        # Brief turns have a small share of their own, in which long sessions do not displace them.
        is_brief = self._brief_bytes > min(BRIEF_BYTES, self._budget.remembered // 8)
        oldest = next(iter(self._brief if is_brief else self._lasting), None)
        if oldest is not None:
            self._forget(oldest)
        return oldest is not None

    def _forget(self, request_id: str) -> None:
        if request_id in self._brief:
            turn = self._brief.pop(request_id)
            self._brief_bytes -= turn._size
        else:
            turn = self._lasting.pop(request_id)
            self._release_pages(turn.prefixes)
        self._budget.remembered -= turn._size + turn._hash_bytes
        fingerprint = turn.fingerprint
        if fingerprint is not None and self.of_conversation(fingerprint.conversation) is turn:
            del self._by_conversation[fingerprint.conversation]

    def _release_pages(self, prefixes: Prefixes) -> None:
        owner = _owner_of(prefixes)
        for page in prefixes.tokens.pages:
            kept, uses = self._pages.pop((owner, page.digest))
            if uses > 1:
                self._pages[owner, page.digest] = kept, uses - 1
            else:
                self._budget.remembered -= len(kept.data) + _PAGE_OVERHEAD


def _owner_of(prefixes: Prefixes) -> int:
    """A page's digest is not proof against forgery, so nobody gets another's page for it."""
    return hash((prefixes.sharing.tenant, prefixes.sharing.salt))
