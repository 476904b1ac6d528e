"""Finding the key of a chunk deep in a session's prompt, without hashing each chunk before it."""

from collections import OrderedDict
from collections.abc import Sequence

import xxhash

from kvfabric.cache.format.chunks import Form
from kvfabric.kv.keys import Key, Scope, block_keys, bound_key, pack_tokens

STRIDE_CHUNKS = 16
"""A prompt's chain is remembered at a multiple of this many chunks."""
MOST_STRIDES_A_TURN = 8
"""A turn that adds more is hashed from its start."""
MOST_PREFIXES = 16_384


class Shortcuts:
    """Remembers where recent prompts' chains have got to. It belongs to the cache's event loop.

    It knows a prefix by a quick digest, which can be made to collide. So its keys only show that a
    search is not worth making, and nothing is ever loaded by them.
    """

    def __init__(self, form: Form) -> None:
        self._form = form
        self._hints: OrderedDict[tuple[Key, int], Key] = OrderedDict()

    def key_of(self, scope: Scope, tokens: Sequence[int], chunk: int) -> Key:
        """Return the stored key of the prompt's chunk with that number."""
        size, root = self._form.chunk_tokens, scope.root()
        packed = memoryview(pack_tokens(tokens))
        last = chunk - chunk % STRIDE_CHUNKS
        earliest = max(last - MOST_STRIDES_A_TURN * STRIDE_CHUNKS, STRIDE_CHUNKS)
        digest, digested = xxhash.xxh3_128(), 0
        start, parent = 0, root
        for count in range(earliest, last + 1, STRIDE_CHUNKS):
            stop = 4 * (count * size + scope.lookahead)
            digest.update(packed[digested:stop])
            digested = stop
            if known := self._hints.get((root, digest.intdigest())):
                start, parent = count, known
        rest = tokens[start * size : (chunk + 1) * size + scope.lookahead]
        hints = [parent, *block_keys(parent, rest, size, scope.lookahead)]
        self._remember((root, digest.intdigest()), hints[last - start])
        return bound_key(hints[-1], self._form.layout)

    def _remember(self, prefix: tuple[Key, int], hint: Key) -> None:
        self._hints[prefix] = hint
        self._hints.move_to_end(prefix)
        if len(self._hints) > MOST_PREFIXES:
            self._hints.popitem(last=False)
