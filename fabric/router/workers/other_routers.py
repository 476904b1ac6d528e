"""Asking the other routers what they have seen. Routers do not know each other, but workers do."""

import asyncio
import contextlib
import inspect
import logging
import random
import secrets
from collections.abc import Callable
from typing import Any

from kvfabric.control.routing import AskRouters, Managed
from kvfabric.router.api.schema import Json
from kvfabric.router.workers.membership import Membership

log = logging.getLogger(__name__)

TIMEOUT_S = 2.0


class OtherRouters:
    """Puts questions to the other routers through a worker, and answers theirs."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self.topics: dict[str, Callable[..., list[Json]]] = {}
        """These functions answer the others. Each gets a question's arguments by name."""
        membership.on_question = self._answer

    async def ask_all(self, topic: str, **arguments: Any) -> list[Json]:
        """Return this router's own rows, and then those of the others."""
        return self.topics[topic](**arguments) + await self.ask(topic, **arguments)

    async def ask(self, topic: str, **arguments: Any) -> list[Json]:
        """Return the rows of all other routers that answer in time."""
        workers = self._membership.workers()
        if not workers:
            return []
        worker = random.choice([each for each in workers if not each.draining] or workers)
        question = AskRouters(secrets.token_hex(8), topic, arguments)
        with worker.assign(question) as job, contextlib.suppress(TimeoutError):
            event = await asyncio.wait_for(job.events.get(), TIMEOUT_S)
            if isinstance(event, Managed):
                return event.rows
        return []

    def _answer(self, question: AskRouters) -> list[Json]:
        try:
            answer = self.topics[question.topic]
            known = question.arguments.keys() & inspect.signature(answer).parameters.keys()
            return answer(**{name: question.arguments[name] for name in known})
        except Exception:  # It may come from a later release, and must not end this router.
            log.debug("cannot answer a router's question for %r", question.topic, exc_info=True)
            return []
