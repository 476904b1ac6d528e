"""A host's cache as a real process, and engines with no model whose every byte can be checked."""

import asyncio
import contextlib
import random
import secrets
import signal

import numpy as np

from kvfabric import KVAgent
from kvfabric.cache.format.chunks import form_of_ranks
from kvfabric.cache.load import UNMEASURED
from kvfabric.cache.manage.pool import PoolFacts
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.ranks import SlabClient, SlabServer
from kvfabric.cache.save import Ending
from kvfabric.cache.service import meeting
from kvfabric.kv.keys import Scope, block_hints, pack_tokens
from kvfabric.worker.kv_worker import KVWorker, describe_worker
from kvfabric.worker.options import WorkerOptions
from tests.e2e.processes import Command
from tests.support import eventually

BLOCK_TOKENS, CHUNK_TOKENS, LAYERS = 16, 32, 2


class Service:
    """`kvfabric cache serve`, under a name of its own."""

    def __init__(self, *flags, name=None, **how):
        self.name, self._flags, self._how = name or secrets.token_hex(6), flags, how

    def start(self):
        flags = f"--cache-service={self.name}", *self._flags
        self.command = Command("cache", "serve", *flags, **self._how)
        eventually(
            lambda: "ready, with" in self.command.output() or self.command.process.poll(), 120
        )
        assert self.command.process.poll() is None, self.command.output()
        return self

    def look(self):
        return meeting.look_at(self.name)

    def freeze(self):
        self.command.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.command.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.command.process.kill()
        self.__exit__()

    __enter__ = start

    def __exit__(self, *_):
        if command := self.__dict__.pop("command", None):
            command.process.send_signal(signal.SIGCONT)
            command.process.send_signal(signal.SIGINT)
            output = command.output()
            command.__exit__()
            assert "Traceback" not in output


def prompt_of(chunks, seed=0):
    return list(random.Random(seed).randbytes(chunks * CHUNK_TOKENS))


class Engine:
    """A real worker with one rank. A token takes `words` 64-bit words in each layer."""

    def __init__(self, name="engine", words=8, blocks=64, device=None, tenant=None, **options):
        self.scope = Scope(model="bare", revision="1", dtype="int64", tenant=tenant)
        shape, self._words = (LAYERS, blocks, BLOCK_TOKENS, words), words
        self.pool, self._device = np.zeros(shape, np.int64), device
        if device:
            import torch

            self.pool = torch.zeros(shape, dtype=torch.int64, device=device)
        lanes = {key: options.pop(key) for key in ("transport", "encrypt") if key in options}
        cache = CacheOptions(**{"chunk_tokens": CHUNK_TOKENS} | options)
        self._name, self._options = name, WorkerOptions("bare", cache=cache, **lanes)
        self._rng = np.random.default_rng(0)
        self.chunk_bytes = LAYERS * CHUNK_TOKENS * words * 8

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            axes, loop = {"block_axis": 0, "token_axis": 1}, asyncio.get_running_loop()
            transport = self._options.transport
            self.agent = KVAgent(
                list(self.pool), name=self._name, transport=transport, loop=loop, **axes
            )
            await stack.enter_async_context(self.agent)
            form = form_of_ranks("bare", self.agent, self._options.cache.chunk_tokens)
            self.rank = SlabClient(self.agent)
            self.ranks = SlabServer(form, [self.address()], self._options.lanes)
            self.use_slab, self.copy_out = self.ranks.attach, self.ranks.copy_out
            sizes = {"block_tokens": BLOCK_TOKENS, "chunk_tokens": CHUNK_TOKENS, "token_bytes": 0}
            about = {"role": "both", "pid": 0, "model": "bare", "context": 0, "vocabulary": 256}
            info = describe_worker(self.agent, scope=self.scope, **about, **sizes)
            facts = PoolFacts(self.scope, BLOCK_TOKENS, 0, 0)
            self.worker = KVWorker(self, self.agent, info, facts, self._options, form)
            self.cache = self.worker.cache
            stack.push_async_callback(self.end, asyncio.create_task(self.ranks.run()))
            self.running = asyncio.create_task(self.worker.run())
            stack.push_async_callback(self.end, self.running)
            await self.cache.until_ready()
            self._stack = stack.pop_all()
        return self

    def address(self):
        return self.rank.address

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @staticmethod
    async def end(task):
        task.cancel()
        await asyncio.wait([task])

    def prefill_cost(self):
        return UNMEASURED

    def evict(self, keys):
        assert not keys

    def _kv_of(self, tokens):
        hints = np.array(block_hints(self.scope.root(), pack_tokens(tokens), BLOCK_TOKENS))
        ramp = np.arange(LAYERS * BLOCK_TOKENS * self._words).reshape(LAYERS, 1, BLOCK_TOKENS, -1)
        return ramp + hints[:, None, None]

    def _new_table(self, tokens):
        return self._rng.permutation(self.pool.shape[1])[: len(tokens) // BLOCK_TOKENS].tolist()

    def _write(self, table, kv):
        self.pool[:, table] = self.pool.new_tensor(kv) if self._device else kv
        self._read(table[:1])  # On a GPU, this waits for the write.

    def _read(self, table):
        return self.pool[:, table].cpu().numpy() if self._device else self.pool[:, table]

    async def save(self, tokens, before_copy=None):
        table = self._new_table(tokens)
        self._write(table, self._kv_of(tokens))

        async def copy_out(part):
            if before_copy:
                await before_copy(part)
            await self.copy_out([table], part)

        saving = self.cache.begin_saving(self.scope)
        saving.extend(tokens, len(tokens))
        await self.cache.save_more(saving, range(len(tokens)), copy_out, (), Ending(len(tokens)))
        await self.cache.flush()

    async def find(self, tokens, lender=None):
        if lender is None:
            return await self.cache.find(self.scope, tokens, 0)
        borrower, ticket = self.worker.services.borrower, lender.cache.ticket()
        return await borrower.find(ticket, self.scope, tokens, 0, UNMEASURED)

    async def load(self, tokens, lender=None, loading=None):
        """Returns the chunks that came from each tier. It fails the test if one byte is wrong."""
        loading = loading or (await self.find(tokens, lender)).loading
        if loading is None:
            return {}
        table = self._new_table(tokens := tokens[: loading.stop])
        self._write(table, np.zeros_like(self._kv_of(tokens)))
        ticket = self.ranks.begin(loading, 0)
        try:
            self.receipt = await self.rank.load(ticket, [table], after=None)
        finally:
            self.ranks.end(ticket)
        assert np.array_equal(self._read(table), self._kv_of(tokens))
        return {tier: count // CHUNK_TOKENS for tier, count in loading.tokens_by_tier(0).items()}


class FarEngine(Engine):
    """Its rank passes for one on another host."""

    def address(self):
        return self.rank.address._replace(place="elsewhere")
