"""An engine with pools of known bytes, in this process or in another."""

import contextlib
import multiprocessing
import os
import signal

import numpy as np
import psutil

from kvfabric.transports import Memory, TransferEngine
from kvfabric.transports.memory import memory_of
from tests.support import eventually
from tests.transports.peer import contents_of, pattern, pool_of

SIZE = 4 << 20


class Side:
    """It registers bare pointers, as SGLang does. With a `seed` its pools are full, else zero."""

    def __init__(self, devices=("private",) * 3, size=SIZE, seed=None, **options):
        self.engine = TransferEngine(**options)
        self.size, self.pools, self.seed = size, [], seed
        self.add(devices)

    def add(self, devices):
        known = len(self.pools)
        self.pools += [pool_of(self._first_contents(known + n), d) for n, d in enumerate(devices)]
        self.register(*range(known, len(self.pools)))

    def _first_contents(self, number):
        if self.seed is None:
            return np.zeros(self.size, np.uint8)
        return pattern(self.size, 100 * self.seed + number)

    def register(self, *numbers):
        self.engine.register(Memory.at(self.starts()[number], self.size) for number in numbers)

    def unregister(self, *numbers):
        self.engine.unregister(self.starts()[number] for number in numbers)

    def starts(self):
        return [memory_of(pool).address for pool in self.pools]

    def address(self):
        return self.engine.address

    def contents(self):
        return contents_of(self.pools)

    def is_zero(self):
        return not self.contents().any()

    def has_begun(self):
        return bool(self.pools[0][0:8].any())

    def fill(self, value=0):
        for pool in self.pools:
            pool[:] = value
        self.contents()  # waits for a GPU

    def totals(self):
        return {(each.direction, each.lane): each.bytes for each in self.engine.totals()}

    def write(self, *arguments, **options):
        self.engine.write(*arguments, **options)

    def run(self, function, *arguments):
        return function(self, *arguments)

    def close(self):
        self.engine.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _obey(pipe, environment, arguments, options):
    os.environ.update(environment)
    side = Side(*arguments, **options)
    with side, contextlib.suppress(EOFError):
        while True:
            name, arguments, options = pipe.recv()
            try:
                pipe.send(getattr(side, name)(*arguments, **options))
            except Exception as error:
                pipe.send(error)


class FarSide:
    """A `Side` in a process of its own."""

    def __init__(self, *arguments, env=None, **options):
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_obey, args=[theirs, env or {}, arguments, options], daemon=True
        )
        self.process.start()
        theirs.close()
        self.size = options.get("size", SIZE)
        address = self._call("address")
        self.address = lambda: address

    def start(self, name, *arguments, **options):
        self._pipe.send((name, arguments, options))

    def result(self):
        result = self._pipe.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def _call(self, name, *arguments, **options):
        self.start(name, *arguments, **options)
        return self.result()

    def __getattr__(self, name):
        return lambda *arguments, **options: self._call(name, *arguments, **options)

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()


def addresses(side, offsets):
    """Offsets run through a side's pools end to end."""
    offsets = np.asarray(offsets)
    return (np.array(side.starts())[offsets // side.size] + offsets % side.size).tolist()


def call_for(writer, reader, sources, targets, lengths):
    lengths = np.broadcast_to(lengths, len(sources)).tolist()
    return reader.address(), addresses(writer, sources), addresses(reader, targets), lengths


def write_and_check(writer, reader, sources, targets, lengths):
    """The spans must arrive, and every other byte must stay as it was."""
    reader.fill(0)
    call = call_for(writer, reader, sources, targets, lengths)
    writer.write(*call)
    ours, arrived = writer.contents(), reader.contents()
    expected = np.zeros_like(arrived)
    for source, target, length in zip(sources, targets, call[3], strict=True):
        expected[target : target + length] = ours[source : source + length]
    assert expected.any() and np.array_equal(arrived, expected)


def sglang_calls(pools, size=SIZE):
    """Lists of the kinds that SGLang makes, as offsets. The last pool has the metadata."""
    random, page = np.random.default_rng(0), 8192
    layers = np.arange(pools - 1)[:, None] * size

    def pages(count, page=page):
        return random.permutation(size // page)[:count] * page

    def sliced(theirs, ours, tokens):
        within = np.arange(tokens)
        return (theirs[:, None] + 256 * within).ravel(), (ours[:, None] + 512 * within).ravel(), 256

    runs = np.tile(random.integers(1, 4, 40) * page, pools - 1)
    equal = (layers + pages(40, 4 * page)).ravel(), (layers + pages(40, 4 * page)).ravel(), runs
    metadata = (pools - 1) * size + np.arange(10) * 4096
    tokens = np.delete(np.arange(4001), [17, 900, 901, 2500])
    return {
        "whole pages": equal,
        "a slice of the heads": sliced(pages(300), pages(300) + 256, 16),
        "pages of one token": sliced(tokens * 256, tokens[::-1] * 512, 1),
        "metadata": (metadata, metadata + 512, [64, 512] * 5),
        "KV and metadata at once": (
            *(np.concatenate([metadata[:5], each, metadata[5:]]) for each in equal[:2]),
            np.concatenate([[64] * 5, runs, [64] * 5]),
        ),
        "from KV to metadata and back": ([0, metadata[0]], [metadata[0], 0], 4096),
    }
