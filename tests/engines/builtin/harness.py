"""Built-in workers inside the test's process, where their pools can be inspected."""

import asyncio
import contextlib
import itertools

from kvfabric.control.messages import Decode, Output, Prefill, Prompt, Sampling, Ticket
from kvfabric.engines.builtin.loading import pick_device
from kvfabric.engines.builtin.runner import Runner
from kvfabric.engines.builtin.service import BuiltinService
from kvfabric.transports import Endpoint
from kvfabric.worker.options import WorkerOptions

_numbers = itertools.count()


@contextlib.asynccontextmanager
async def service(model, role="both", transport="ucx", device="cpu", **options):
    chosen = WorkerOptions(model, **options)
    runner = Runner(chosen, pick_device(device, 0))
    with Endpoint(transport) as endpoint:
        worker = BuiltinService(role, role, chosen, runner, endpoint)
        task = asyncio.create_task(worker.run())
        try:
            yield worker
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


async def generate(decoder, tokens, count, prefiller=None, salt=None, **sampling):
    """Returns the tokens, the receipt and the cached token count."""
    name, prompt, outputs = f"job-{next(_numbers)}", Prompt(tokens, salt), []
    ticket = None
    async with asyncio.TaskGroup() as jobs:
        if prefiller:
            lender = prefiller.info
            ticket = Ticket(name, lender.id, lender.incarnation, lender.handoff_address)
            jobs.create_task(prefiller.prefill(Prefill(name, ticket, prompt)))
        job = Decode(name, ticket, prompt, Sampling(count, **sampling))
        jobs.create_task(decoder.decode(job, outputs.append))
    outputs = [each for each in outputs if isinstance(each, Output)]
    return (
        [output.token for output in outputs],
        outputs[0].receipt,
        sum(outputs[0].receipt.hits.values()),
    )
