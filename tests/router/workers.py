"""Workers that a test plays, joined to a real cluster over real sockets."""

import asyncio

from kvfabric.control.channel import DealerSocket
from kvfabric.control.routing import (
    AskRouters,
    Cancel,
    Job,
    Leaving,
    Managed,
    Rejected,
    Report,
    WorkerInfo,
)
from kvfabric.kv.keys import Scope
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import Load

MODEL = "m"
SECRET = "the cluster's own secret"


def scheduler_of(cluster):
    (revision,) = cluster.revisions.values()
    return revision.scheduler


class FakeWorker:
    """Sends heartbeats and notes what it is told. Its role is the first word of its name."""

    def __init__(self, address, name, url=None, model=MODEL, revision="r", context=1024):
        self.info = WorkerInfo(
            id=name,
            incarnation=f"life of {name}",
            role=name.split("-")[0],
            pid=1,
            model=model,
            scope=Scope(model=model, revision=revision, dtype="float32"),
            context=context,
            vocabulary=257,
            handoff_address="127.0.0.1:1",
            block_tokens=16,
            token_bytes=768,
            chunk_tokens=256,
            url=url,
        )
        self.adapters = {}
        self.prefixes = {}
        self.tiers = {}
        self.questions = []
        self.load = Load()
        self.cancelled = []
        self.orders = []
        self.rejection = None
        self._running = set()
        self._jobs = asyncio.Queue()
        self._socket = DealerSocket(address, self.info.incarnation)
        self._tasks = [asyncio.create_task(self._report()), asyncio.create_task(self._listen())]

    def send(self, message):
        self._socket.send(message)

    async def next_job(self):
        return await asyncio.wait_for(self._jobs.get(), 30)

    def leave(self, trouble=None):
        self._tasks[0].cancel()  # another report would make it a member again
        self.send(Leaving(trouble))

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._socket.close()

    def report(self):
        blocks, jobs, held = BlockCounts(9, 9, 0, 0), list(self._running), self.prefixes
        load, tiers = self.load, self.tiers
        self.send(Report(self.info, blocks, jobs, load, tiers, 0, held, True, False, self.adapters))

    async def _report(self):
        while True:
            self.report()
            await asyncio.sleep(0.05)

    async def _listen(self):
        async for message in self._socket:
            if isinstance(message, Cancel):
                self._running.discard(message.job)
                self.cancelled.append(message.job)
            elif isinstance(message, AskRouters):
                self.questions.append(message)
                self.send(Managed(message.job, []))
            elif isinstance(message, Rejected):
                self.rejection = message.reason
            elif isinstance(message, Job):
                self._running.add(message.job)
                self._jobs.put_nowait(message)
            else:
                self.orders.append(message)
