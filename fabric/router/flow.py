"""One request's way through built-in workers: tickets, and another try if a decoder fails."""

import contextlib
from collections.abc import AsyncGenerator

import msgspec

from kvfabric.control.messages import Decode, Failed, Output, Prefill
from kvfabric.router.cluster import Cluster, Job
from kvfabric.router.generation import Generation
from kvfabric.router.placer import Placer, Route


class Flow:
    def __init__(self, cluster: Cluster, placer: Placer) -> None:
        self._cluster, self._placer = cluster, placer

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        """Yields each token once. Closing it frees the workers' blocks."""
        hints = await self._placer.hints(generation.prompt)
        while True:
            with contextlib.ExitStack() as attempt:
                route = attempt.enter_context(self._placer.route(generation, hints))
                job = self._start(generation, route, attempt)
                while isinstance(event := await job.events.get(), Output):
                    if event.index != len(generation.tokens):
                        break
                    if event.receipt:
                        generation.decoder_receipt = event.receipt
                        self._placer.arrived(route)
                    generation.note_token()
                    generation.tokens.append(event.token)
                    generation.finish = event.finish
                    yield event.token
                    if event.finish:
                        return
            reason = event.reason if isinstance(event, Failed) else "a token was lost on the way"
            generation.note_failure(route.decoder.info, reason)

    def _start(self, generation: Generation, route: Route, attempt: contextlib.ExitStack) -> Job:
        name, prompt, assign = route.decision.job, generation.prompt, self._cluster.assign
        ticket = fetch = None
        if route.peer:
            lent = msgspec.structs.replace(prompt, tokens=prompt.tokens[:-1])
            fetch = self._cluster.lend(route.peer, f"{name}/prefix", lent, attempt)
        if route.prefiller:
            ticket = route.prefiller.info.ticket(name)
            attempt.enter_context(assign(route.prefiller, Prefill(name, ticket, prompt, fetch)))
            fetch = None
        decode = Decode(name, ticket, prompt, generation.sampling, generation.tokens, fetch)
        return attempt.enter_context(assign(route.decoder, decode))
