"""A router's view of an engine's KV events, and a quick start for the engine's hashing process."""

import contextlib
import os
import threading
from collections import Counter
from multiprocessing.connection import Connection
from types import SimpleNamespace

import msgspec
import pytest
import zmq
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch

from kvfabric.engines.vllm.events import process, tiers


@pytest.fixture
def hashing_on_a_thread(monkeypatch):
    """The real process takes ten seconds to import vLLM."""

    def start(command, *, pass_fds, **_):
        connection = Connection(os.dup(*pass_fds))

        def serve():
            with connection, contextlib.suppress(EOFError, ConnectionError):
                process.serve(connection)

        threading.Thread(target=serve, daemon=True).start()
        return SimpleNamespace(kill=lambda: None, wait=lambda: None)

    monkeypatch.setattr(tiers, "subprocess", SimpleNamespace(Popen=start, DEVNULL=None))


class Subscriber:
    """It has llm-d's rules: a block needs a known parent, and goes with its last removal."""

    def __init__(self, endpoint):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self.events = []
        self.stores = Counter()
        self._prefixes = {}

    def close(self):
        self._socket.close(0)

    def catch_up(self):
        while self._socket.poll(0):
            batch = msgspec.msgpack.decode(self._socket.recv_multipart()[2], type=KVEventBatch)
            for event in batch.events:
                self.events.append(event)
                self._take(event)
        return self.events

    def _take(self, event):
        if isinstance(event, BlockRemoved):
            self.stores -= Counter((event.medium, each) for each in event.block_hashes)
        elif not isinstance(event, BlockStored):
            self.stores.clear()
        elif event.group_idx == 0:
            known = {each for _, each in self.stores}
            if event.parent_block_hash not in {None, *known}:
                return
            first = event.lora_name, (event.extra_keys or [None])[0], ()
            lora, keys, tokens = self._prefixes.get(event.parent_block_hash, first)
            for number, each in enumerate(event.block_hashes, 1):
                own = event.token_ids[: number * event.block_size]
                self._prefixes[each] = lora, keys, (*tokens, *own)
                self.stores[event.medium, each] += 1

    def scores(self, prompt, salt=None, lora=None):
        """Count the prompt's leading tokens in each medium that has any."""
        self.catch_up()
        keys = tuple(filter(None, (lora, salt))) or None
        held = {(medium, self._prefixes[each]) for medium, each in self.stores}
        scores = Counter()
        for medium in "GPU", "CPU", "STORAGE":
            while (medium, (lora, keys, tuple(prompt[: scores[medium] + 16]))) in held:
                if scores[medium] + 16 > len(prompt):
                    break
                scores[medium] += 16
        return dict(scores)
