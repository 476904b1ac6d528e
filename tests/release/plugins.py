"""Plug-ins as the release's manual showed them. Users have code like this, so do not update it."""

import os
import sqlite3
from contextlib import closing

from kvfabric.cache import Tier
from kvfabric.scheduler import Placement
from kvfabric.transports import BlockingLink, Transport


class SqliteTier(Tier):
    def _run(self, query, *values):
        with closing(sqlite3.connect(self.place, isolation_level=None)) as db:
            db.execute("CREATE TABLE IF NOT EXISTS kv (space, name, data, UNIQUE (space, name))")
            return [row[0] for row in db.execute(query, (self.namespace, *values))]

    def put(self, name, parts):  # all of it, or nothing
        self._run("REPLACE INTO kv VALUES (?, ?, ?)", name, b"".join(parts))

    def get(self, name, start, length):
        query = "SELECT substr(data, ?3, ?4) FROM kv WHERE space = ?1 AND name = ?2"
        return next(iter(self._run(query, name, start + 1, length)), None)

    def delete(self, name):
        self._run("DELETE FROM kv WHERE space = ? AND name = ?", name)

    def names(self):
        return set(self._run("SELECT name FROM kv WHERE space = ?"))


class LongestPrefix:
    def place(self, request, prefillers, decoders):
        best = max(prefillers, key=lambda each: request.pooled.get(each.id, 0), default=None)
        decoder = min(decoders, key=lambda each: each.decoding)
        return Placement(prefill=best and best.id, decode=decoder.id)


class ProcLink(BlockingLink):
    def __init__(self, pid, base):
        super().__init__()
        self.file, self.base = open(f"/proc/{pid}/mem", "rb", buffering=0), base  # noqa: SIM115

    def copy(self, rows, into, timeout):
        target = into.view()
        for remote, local, length in rows.tolist():
            part = target[local : local + length]
            if os.preadv(self.file.fileno(), [part], self.base + remote) != length:
                raise OSError("the peer has gone")

    def close(self):
        super().close()
        self.file.close()


class ProcTransport(Transport):
    lanes = ("proc",)

    def register(self, memory, lane):
        return f"{os.getpid()} {memory.address}".encode()

    def connect(self, address, lane, timeout):
        return ProcLink(*map(int, address.split()))

    def close(self):
        pass
