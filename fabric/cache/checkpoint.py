"""Checkpoints: what sliding-window and recurrent layers need in order to resume after a prefix.

A tier keeps such layers only at some of a prompt's chunks. A checkpoint's pieces follow their chunk
as chunks follow each other. So they are evicted with it, and the last piece stands for them all.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from kvfabric.cache.catalog import Chain, Label
from kvfabric.cache.form import Form
from kvfabric.cache.index import Entry
from kvfabric.cache.store import Store
from kvfabric.kv.keys import Key, bound_key, checkpoint_key


class Checkpoint:
    """Names the pieces of the checkpoint after a chain's first `chunks`. Any thread may read it."""

    def __init__(self, form: Form, chain: Chain, chunks: int) -> None:
        self.chunks = chunks
        self.pieces = form.pieces(chunks * form.chunk_tokens)
        chunk = chain.keys[chunks - 1]
        self.keys = [_piece_key(chunk, later) for later in reversed(range(len(self.pieces)))]
        self._chain = chain

    def label(self, index: int) -> Label:
        """Make the label to store with a piece. Routers know the checkpoint by the last hint."""
        chunk = self._chain.label(self.chunks - 1)
        key = self.keys[index]
        parent = self.keys[index - 1] if index else chunk.key
        hint = checkpoint_key(chunk.hint) if key == self.keys[-1] else key
        return replace(chunk, key=key, parent=parent, hint=hint, tokens=b"")


def _piece_key(chunk: Key, later_pieces: int) -> Key:
    return bound_key(chunk, f"checkpoint {later_pieces}")


def stored_checkpoints(
    store: Store, form: Form, chain: Chain, after: int, chunks: int
) -> Iterator[tuple[Checkpoint, list[Entry]]]:
    """Yield a store's whole checkpoints beyond the first `after` chunks, up to `chunks`.

    The last comes first. This may block.
    """
    counts = range(chunks, after, -1)
    last_pieces = store.names_of([_piece_key(chain.keys[count - 1], 0) for count in counts])
    count_of = dict(zip(last_pieces, counts, strict=True))
    for name in store.each_held(last_pieces):
        checkpoint = Checkpoint(form, chain, count_of[name])
        entries = store.held(store.names_of(checkpoint.keys))
        if len(entries) == len(checkpoint.keys):
            yield checkpoint, entries


def keys_of_prefix(form: Form, chain: Chain) -> list[Key]:
    """Return the keys of all that a tier must hold in order to serve the chain's chunks."""
    if not (form.checkpointed and chain.keys):
        return chain.keys
    return chain.keys + Checkpoint(form, chain, len(chain)).keys
