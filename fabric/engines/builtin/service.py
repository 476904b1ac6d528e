"""The process of a built-in worker: it loads the model, joins a router, and serves until told."""

import asyncio
import logging

from kvfabric.base.lifecycle import run_until_first_ends, stop_signal
from kvfabric.control.routing import Role
from kvfabric.engines.builtin.adapter import BuiltinAdapter
from kvfabric.engines.builtin.loading import pick_device
from kvfabric.engines.builtin.runner import Runner
from kvfabric.worker.options import WorkerOptions
from kvfabric.worker.routers import Routers

log = logging.getLogger(__name__)


def serve(name: str, role: Role, router: str, options: WorkerOptions, slot: int) -> None:
    """Run one worker until it is stopped or drained. `slot` chooses among the machine's GPUs."""

    async def main(runner: Runner) -> None:
        adapter = BuiltinAdapter(name, role, options, runner)
        log.info("prefilling up to %d tokens a step", runner.prefill_step_tokens)
        log.info("serving %d tokens of context; joining the router at %s", runner.context, router)
        async with adapter.agent, adapter.running() as engine:

            async def engine_fails() -> None:
                await engine

            routers = Routers(router, adapter.worker)
            await run_until_first_ends(routers.run(), engine_fails(), stop_signal(routers.drain))

    log.info("loading %s", options.model)
    asyncio.run(main(Runner(options, pick_device(options.device, slot))))
