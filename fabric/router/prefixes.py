"""Hashing a prompt's prefixes, so that the schedulers and the history can look them up."""

from functools import lru_cache

from kvfabric.control.messages import Prompt
from kvfabric.kv.keys import Key, Scope, block_hints, pack_tokens
from kvfabric.router.cluster import Revision
from kvfabric.router.trail import Trail, trail_of
from kvfabric.scheduler.scheduler import Hints

_remembered_root = lru_cache(maxsize=1024)(Scope.root)


def _root_of(scope: Scope) -> Key:
    """A salt may be very long, and so is not kept."""
    return _remembered_root(scope) if scope.salt is None else scope.root()


class Prefixes:
    """Gives one prompt's hints. They depend on the weights, so each revision has its own."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._packed = pack_tokens(prompt.tokens)
        self._hints: dict[Revision, Hints] = {}

    def hints(self, revision: Revision) -> Hints:
        """Return the hints for the revision's scheduler."""
        if revision not in self._hints:
            root = _root_of(self._prompt.scope(revision.scope))
            packed, lookahead = self._packed, revision.scope.lookahead
            blocks = {
                size: block_hints(root, packed, size, lookahead)
                for size in revision.scheduler.block_sizes
            }
            has_tiers = len(revision.scheduler.indexes) > 1
            chunks = (
                block_hints(root, packed, revision.chunk_tokens, lookahead) if has_tiers else ()
            )
            self._hints[revision] = Hints(blocks, chunks, revision.chunk_tokens)
        return self._hints[revision]

    def trail(self, revision: Revision | None, variant: str = "") -> Trail:
        """Return the prompt as the history knows it. Without a revision, it has no blocks."""
        if revision is None:
            return trail_of(self._prompt, b"", [], block_tokens=1)
        blocks = self.hints(revision).blocks
        largest = max(blocks)
        return trail_of(self._prompt, self._packed, blocks[largest], largest, variant)
