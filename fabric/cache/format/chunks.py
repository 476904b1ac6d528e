"""What an entry is: its key and label, and how its KV is arranged.

A prompt is cut into chunks, as a pool cuts it into blocks. Each one's parent is the one before it.

Sliding-window and recurrent layers are kept only at some of a prompt's chunks, as a checkpoint:
what they need in order to resume there. A checkpoint is stored in pieces, which follow their chunk
as chunks follow each other. So they are evicted with it, and the last piece stands for them all.
"""

import time
from collections.abc import Sequence
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from kvfabric.cache.format.recent import PROBE_CHUNKS, RECENT, Cut, Hashed
from kvfabric.control.ranks import Piece
from kvfabric.handoff.agent import KVAgent
from kvfabric.kv.keys import (
    Key,
    Scope,
    block_keys,
    bound_key,
    bound_keys,
    checkpoint_key,
    pack_tokens,
    token_range,
)
from kvfabric.kv.layout import Layout

PAGE_ID_BYTES = 16


class Label(msgspec.Struct, frozen=True, gc=False):
    """Identifies a chunk or a block. It is stored with each entry, so its fields are fixed."""

    key: Key
    parent: Key
    hint: Key
    """Routers and users know the chunk by this key, which is not bound to a layout."""
    scope: Scope
    tokens: bytes
    """The chunk's own token ids, as little-endian 32-bit numbers."""
    end: int
    """The length, in tokens, of the prefix that ends with this chunk."""
    created: float
    lookahead: bytes = b""
    """The token ids after the chunk that its key names too, if its scope has any."""
    pages: bytes = b""
    """An engine that tells only its own hashes gives an id for each page, in place of tokens."""
    page_tokens: int = 0

    @property
    def token_count(self) -> int:
        """Count the tokens whose KV it has. A piece of a checkpoint counts none."""
        return len(self.tokens) // 4 + len(self.pages) // PAGE_ID_BYTES * self.page_tokens

    def token_list(self) -> list[int]:
        """Decode `tokens` into token ids."""
        return list(np.frombuffer(self.tokens, "<u4").tolist())

    def lookahead_list(self) -> list[int]:
        """Decode `lookahead` into token ids."""
        return list(np.frombuffer(self.lookahead, "<u4").tolist())


class Chain:
    """A prompt cut into whole chunks, or blocks, of `size` tokens, with the chained hash of each.

    `hints` depend on the scope and the tokens alone. `keys` are also bound to `layout`, which says
    how the chunks' bytes are arranged.
    """

    def __init__(self, scope: Scope, tokens: Sequence[int], size: int, layout: str = "") -> None:
        self.scope = scope
        self.tokens = tokens
        self.size = size
        self._layout = layout
        self._scope_root = scope.root()
        self.root = bound_key(self._scope_root, layout)
        self.hints: list[Key] = []
        self.keys: list[Key] = []
        self.extend()

    def extend(self) -> None:
        """Hash the chunks that `tokens` has gained. Other threads may go on reading the earlier."""
        if self.hints or not self._layout or len(self.tokens) < PROBE_CHUNKS * self.size:
            self._hash_the_rest()
            return
        cut = Cut(self._scope_root, self._layout, self.size, self.scope.lookahead)
        packed = pack_tokens(self.tokens)
        hints, keys = RECENT.take(cut, packed)
        self.hints += hints
        self.keys += keys
        self._hash_the_rest()
        RECENT.add(cut, Hashed(packed, self.hints.copy(), self.keys.copy()))

    def _hash_the_rest(self) -> None:
        start = len(self.hints) * self.size
        if len(self.tokens) < start + self.size:
            return
        parent = self.hints[-1] if self.hints else self._scope_root
        rest = token_range(self.tokens, start, len(self.tokens))
        hints = block_keys(parent, rest, self.size, self.scope.lookahead)
        self.hints += hints
        self.keys += bound_keys(hints, self._layout)

    def __len__(self) -> int:
        return len(self.keys)

    def parent(self, index: int) -> Key:
        """Return the key of the chunk before `index`, or the scope's root for the first chunk."""
        return self.keys[index - 1] if index else self.root

    def label(self, index: int) -> Label:
        """Make the label to store with chunk number `index`, dated now."""
        end = (index + 1) * self.size
        packed = pack_tokens(self.tokens[end - self.size : end + self.scope.lookahead])
        own, ahead = packed[: 4 * self.size], packed[4 * self.size :]
        key, hint = self.keys[index], self.hints[index]
        return Label(key, self.parent(index), hint, self.scope, own, end, time.time(), ahead)


class Window(NamedTuple):
    """Says how much of a sequence the layers of a KV group still need."""

    tokens: int
    """They reach back this far. If it `is_chunked`, they start anew at each multiple of this."""
    block_tokens: int
    """The engine keeps or frees this many tokens at a time."""
    is_chunked: bool = False

    def start(self, stop: int) -> int:
        """Return the first token of the blocks that are needed in order to go on after `stop`."""
        first = stop - stop % self.tokens if self.is_chunked else max(stop - self.tokens, 0)
        return first - first % self.block_tokens


class Checkpointed(NamedTuple):
    """A KV group that is stored in checkpoints, and not in chunks."""

    layout: Layout
    """Describes the group's largest piece: at most a chunk's tokens, or a state."""
    window: Window | None
    """None for a recurrent state."""


class Content(NamedTuple):
    """Describes the layers of one entry, which lie end to end. It may have none."""

    dtype: str
    layer_bytes: list[int]


class Form(NamedTuple):
    """The format of a worker's entries. An entry in any other format is never served to it.

    `layout` is a text that names the arrangement. It is hashed into every stored key, so changing
    its wording makes all stored entries unreachable.
    """

    layout: str
    chunk_tokens: int
    groups: list[Layout]
    """Each describes a full-attention KV group's part of a chunk, with the heads of all ranks."""
    checkpointed: Sequence[Checkpointed] = ()
    """The engine's other KV groups, whose numbers follow those of `groups`."""

    @property
    def layout_id(self) -> str:
        """A short name for `layout`, by which processes speak of it."""
        return sha256(self.layout.encode()).hexdigest()[:16]

    @property
    def chunk_bytes(self) -> int:
        """The size of a slot, which holds one chunk or any one piece of a checkpoint."""
        pieces = (_bytes_of(each.layout) for each in self.checkpointed)
        return max([sum(map(_bytes_of, self.groups)), *pieces])

    def chain(self, scope: Scope, tokens: Sequence[int]) -> Chain:
        """Cut a prompt into chunks, and compute the keys that they are stored under."""
        return Chain(scope, tokens, self.chunk_tokens, self.layout)

    def chains(self, scope: Scope, tokens: Sequence[int]) -> list[Chain]:
        """Return the chains that can serve a prompt: the exact one, then a lossy one if allowed."""
        scopes = [replace(scope, lossy=False), scope] if scope.lossy else [scope]
        return [self.chain(each, tokens) for each in scopes]

    def content(self, piece: Piece | None = None) -> Content:
        """Describe a chunk, or else that piece of a checkpoint."""
        groups = self.groups
        if piece is not None:
            groups = [self.layout_of(piece)] if piece.stop > piece.start else []
        dtypes = {group.dtype for group in groups}
        sizes = []
        for group in groups:
            sizes += [group.blocks * group.block_stride] * group.layers
        return Content(dtypes.pop() if len(dtypes) == 1 else "mixed", sizes)

    def pieces(self, tokens: int) -> list[Piece]:
        """Return the pieces of the checkpoint after that many tokens, which are whole chunks."""
        pieces = []
        for group, (layout, window) in enumerate(self.checkpointed, len(self.groups)):
            edges = [0, 1]
            if window is not None:
                start, piece_tokens = window.start(tokens), layout.blocks * layout.block_tokens
                edges = [start, *range(tokens, start, -piece_tokens)[::-1]]
            pieces += [Piece(tokens, group, start, stop) for start, stop in pairwise(edges)]
        # Where chunked attention starts anew nothing is needed, and an empty piece says so.
        return pieces or [Piece(tokens, len(self.groups), tokens, tokens)]

    def layout_of(self, piece: Piece) -> Layout:
        """Describe a piece that is not empty, as it lies in its slot."""
        layout = self.checkpointed[piece.group - len(self.groups)].layout
        return _in_a_chunk(layout, piece.stop - piece.start, start=0)

    @property
    def checkpoint_interval(self) -> int:
        """Checkpoints that lie this many tokens apart take no more room than the chunks do.

        Windows do not overlap then either. It is 0 for recurrent state, which exists only where
        the engine has chosen to keep it.
        """
        windows = [(layout, window) for layout, window in self.checkpointed if window]
        if not windows or len(windows) < len(self.checkpointed):
            return 0
        size = sum(layout.token_bytes * window.tokens for layout, window in windows)
        token_bytes = sum(group.token_bytes for group in self.groups)
        longest = max(window.tokens for _, window in windows)
        tokens = max(size // token_bytes if token_bytes else 0, longest)
        return -(-tokens // self.chunk_tokens) * self.chunk_tokens


def _bytes_of(layout: Layout) -> int:
    return layout.blocks * layout.block_bytes


def form_of_one_pool(engine: str, agent: KVAgent, chunk_tokens: int) -> Form:
    """Return the form for a gapless pool in one process. Its blocks are stored as they are."""
    (pool,) = agent._layouts
    text = (
        f"{engine}: {pool.layers} layers of {chunk_tokens} tokens x {pool.heads} x "
        f"{pool.row_bytes} bytes of {pool.dtype}"
    )
    return Form(text, chunk_tokens, [_in_a_chunk(pool, chunk_tokens, start=0)])


def form_of_ranks(
    engine: str,
    agent: KVAgent,
    chunk_tokens: int,
    windows: Sequence[Window | None] = (),
    stored_groups: int | None = None,
) -> Form:
    """Return a form that does not depend on how an engine's ranks split the heads and layers.

    Its order is layer, block, part, head, token. It has the agent's first `stored_groups`, or all.
    The last of those have the `windows`, in which None stands for a recurrent state.
    """
    of_a_rank = agent._layouts[:stored_groups]
    shapes = [
        f"{each.total_layers} layers of {chunk_tokens} tokens in blocks of "
        f"{each.parts * each.total_heads} x {each.block_tokens} x {each.row_bytes} bytes of "
        f"{each.dtype} ({each.backend}; {each.packing})"
        for each in of_a_rank
    ]
    full_groups = len(of_a_rank) - len(windows)
    groups = []
    checkpointed = []
    start = 0
    for number, theirs in enumerate(of_a_rank):
        head_stride = theirs.rows_for(theirs.block_tokens) * theirs.row_bytes
        part_stride = theirs.total_heads * head_stride
        with_all_heads = replace(
            theirs,
            heads=theirs.total_heads,
            first_head=0,
            block_stride=theirs.parts * part_stride,
            part_stride=part_stride,
            head_stride=head_stride,
            token_stride=theirs.row_bytes,
        )
        if number < full_groups:
            groups.append(_in_a_chunk(with_all_heads, chunk_tokens, start))
            start += _bytes_of(groups[-1])
            continue
        window = windows[number - full_groups]
        shapes[number] += f" in checkpoints of {_name_of(window)}"
        piece_tokens = chunk_tokens if window else 1
        if window and any(each.rows_for(each.block_tokens) < each.block_tokens for each in groups):
            # A window's tokens take far more room than compressed ones. Pieces of a chunk's tokens
            # would make every slot that large, so they have at most a chunk's bytes.
            block_bytes = _bytes_of(_in_a_chunk(with_all_heads, window.block_tokens, start=0))
            piece_tokens = min(max(start // block_bytes, 1) * window.block_tokens, chunk_tokens)
            shapes[number] += f" and pieces of {piece_tokens}"
        largest = _in_a_chunk(with_all_heads, piece_tokens, start=0)
        checkpointed.append(Checkpointed(largest, window))
    return Form(f"{engine}: {', '.join(shapes)}", chunk_tokens, groups, checkpointed)


def _name_of(window: Window | None) -> str:
    if window is None:
        return "one state"
    kind = "chunked" if window.is_chunked else "sliding"
    return f"{window.tokens} {kind} tokens in blocks of {window.block_tokens}"


def _in_a_chunk(layout: Layout, chunk_tokens: int, start: int) -> Layout:
    blocks = chunk_tokens // layout.block_tokens
    layer_bytes = blocks * layout.block_stride
    offsets = range(start, start + layout.total_layers * layer_bytes, layer_bytes)
    return replace(
        layout, blocks=blocks, layer_offsets=tuple(offsets), first_layer=0, later_layers=0
    )


class Checkpoint:
    """Names the pieces of the checkpoint after a chain's first `chunks`. Any thread may read it."""

    def __init__(self, form: Form, chain: Chain, chunks: int) -> None:
        self.chunks = chunks
        self.pieces = form.pieces(chunks * form.chunk_tokens)
        chunk = chain.keys[chunks - 1]
        self.keys = [piece_key(chunk, later) for later in reversed(range(len(self.pieces)))]
        self._chain = chain

    def label(self, index: int) -> Label:
        """Make the label to store with a piece. Routers know the checkpoint by the last hint."""
        chunk = self._chain.label(self.chunks - 1)
        key = self.keys[index]
        parent = self.keys[index - 1] if index else chunk.key
        hint = checkpoint_key(chunk.hint) if key == self.keys[-1] else key
        return replace(chunk, key=key, parent=parent, hint=hint, tokens=b"")


def piece_key(chunk: Key, later_pieces: int) -> Key:
    return bound_key(chunk, f"checkpoint {later_pieces}")


def last_piece_keys(chunks: Sequence[Key]) -> list[Key]:
    """Return the key that stands for the checkpoint after each chunk, with no Python for each."""
    return bound_keys(chunks, "checkpoint 0")


def keys_of_prefix(form: Form, chain: Chain) -> list[Key]:
    """Return the keys of all that a tier must hold in order to serve the chain's chunks."""
    if not (form.checkpointed and chain.keys):
        return chain.keys
    return chain.keys + Checkpoint(form, chain, len(chain)).keys
