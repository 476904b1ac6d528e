"""What a host's cache takes of a core while it is idle, when it is empty and when it is full."""

import asyncio
import contextlib

import psutil

from kvfabric.base.sizes import GIB, MIB
from scripts.experiments.tiers import ENTRIES
from tests.cache.engines import Engine, Service, prompt_of

ENGINES = 8
CHUNKS_A_PROMPT = 500
IDLE_S = 30


async def _print_idle_share(service: Service, engine: Engine) -> None:
    process = psutil.Process(service.command.process.pid)
    await asyncio.sleep(2)
    process.cpu_percent()
    await asyncio.sleep(IDLE_S)
    entries, share = engine.cache.use()["host"].entries, process.cpu_percent()
    memory = process.memory_info()
    private = (memory.rss - memory.shared) // MIB
    print(f"  {entries} entries: {share:.2f}% of a core, and {private} MiB beside the slab")


async def _fill_and_idle(service: Service) -> None:
    async with contextlib.AsyncExitStack() as stack:
        engines = []
        for number in range(ENGINES):
            engine = Engine(f"engine-{number}", 1, 2 * CHUNKS_A_PROMPT, cache_service=service.name)
            engines.append(await stack.enter_async_context(engine))
            engine.worker.loop.spawn(engine.worker.admin.keep_pins())
        await _print_idle_share(service, engine)
        for seed in range(ENTRIES // CHUNKS_A_PROMPT):
            await engines[seed % ENGINES].save(prompt_of(CHUNKS_A_PROMPT, seed))
        await _print_idle_share(service, engine)
        assert await engine.load(prompt_of(CHUNKS_A_PROMPT, 0)) == {"host": CHUNKS_A_PROMPT}


def idle_cache() -> None:
    """Attach eight engines without a model, and have them save a million tiny entries."""
    with Service(f"--host-cache={2 * GIB}") as service:
        service.command.is_quiet = True
        asyncio.run(_fill_and_idle(service))


MEASUREMENTS = (idle_cache,)
