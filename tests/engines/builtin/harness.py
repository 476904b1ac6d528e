"""Built-in workers inside the test's process, where their pools can be inspected."""

import asyncio
import contextlib
import itertools

from kvfabric.control.routing import Decode, Output, Prefill, Prompt, Sampling
from kvfabric.engines.builtin.adapter import BuiltinAdapter
from kvfabric.engines.builtin.loading import pick_device
from kvfabric.engines.builtin.runner import Runner
from kvfabric.worker.options import WorkerOptions

_numbers = itertools.count()


@contextlib.asynccontextmanager
async def service(model, role="both", transport="ucx", device="cpu", name=None, **options):
    chosen = WorkerOptions(model, transport=transport, **options)
    runner = Runner(chosen, pick_device(device, 0))
    adapter = BuiltinAdapter(name or role, role, chosen, runner)
    async with adapter.agent, adapter.running():
        yield adapter


async def generate(decoder, tokens, count, prefiller=None, salt=None, retention=None, **sampling):
    """Returns the tokens, the receipt and the cached token count."""
    name, prompt, outputs = f"job-{next(_numbers)}", Prompt(tokens, salt), []
    ticket = None
    async with asyncio.TaskGroup() as jobs:
        if prefiller:
            ticket = prefiller.worker.info.ticket(name)
            job = Prefill(name, ticket, prompt, retention=retention)
            jobs.create_task(prefiller.serve(job, outputs.append))
        job = Decode(name, ticket, prompt, Sampling(count, **sampling), retention=retention)
        jobs.create_task(decoder.serve(job, outputs.append))
    outputs = [each for each in outputs if isinstance(each, Output)]
    receipt = [output.receipt for output in outputs if output.receipt][-1]
    return [output.token for output in outputs], receipt, sum(receipt.hits.values())
