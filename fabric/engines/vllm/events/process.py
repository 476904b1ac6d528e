"""An engine's hashing process, which turns the labels of stored chunks into encoded events.

vLLM hashes in Python, block by block. On any thread of the engine that would take the GIL from its
scheduler, for every block that any engine of the host has stored.
"""

import contextlib
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockStored

from kvfabric.engines.vllm.events.hashing import Hasher
from kvfabric.engines.vllm.events.messages import Batch, Blocks, Hashing, Update
from kvfabric.engines.vllm.events.tree import ChunkTree

TOKENS_A_BATCH = 16_384
"""vLLM keeps its last 10,000 batches for replay, so ours are about the size of its own."""


def serve(engine: "Connection[bytes, bytes]") -> None:
    """Answer the engine, until its connection raises."""
    encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode
    hashing, inherited = decode(engine.recv_bytes(), type=tuple[Hashing, list[bytes]])
    tree = ChunkTree(Hasher(hashing))
    for each in inherited:
        tree.doubt(decode(each, type=Blocks))
    kept_blocks = tree.block_count
    engine.send_bytes(b"")
    last: Update | None = None
    while True:
        update = decode(engine.recv_bytes(), type=Update)
        if last is not None and update.clears != last.clears:
            tree.on_cleared()
        if last is not None and update.joins != last.joins:
            tree.on_joined()
        if update.weights is not None:
            tree.set_weights(update.weights)
        for change in update.changes:
            tree.change(change)
        last = update
        events = tree.take_events(max(TOKENS_A_BATCH // hashing.block_tokens, 1))
        encoded = [msgspec.Raw(encode(event)) for event in events]
        stored = _stored_by(events)
        kept_blocks += sum(map(len, stored.values()))
        is_all = kept_blocks > 2 * tree.block_count
        if is_all:
            stored, kept_blocks = tree.announced(), tree.block_count
        engine.send_bytes(encode(Batch(encoded, tree.has_events, encode(stored), is_all)))


def _stored_by(events: list[Any]) -> Blocks:
    stored: Blocks = {}
    for event in events:
        if isinstance(event, BlockStored):
            stored.setdefault(event.medium, []).extend(event.block_hashes)
    return stored


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends with its engine.
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
