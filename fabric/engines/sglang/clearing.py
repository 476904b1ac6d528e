"""Deleting a scope's entries when a user asks, without holding up SGLang's scheduler."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec

from kvfabric.kv.identity.weights import private_revision
from kvfabric.kv.keys import Scope

log = logging.getLogger(__name__)

WAIT_S = 2.0
"""SGLang's scheduler waits this long for a clear, which then goes on without it."""

_are_clears_ignored = ContextVar("are_clears_ignored", default=False)


def without_clears(call: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
    """Make a call in which SGLang clears its backend unasked, as it does at a switch of roles.

    The entries are still right, and other servers use them.
    """
    token = _are_clears_ignored.set(True)
    try:
        return call(*arguments, **more)
    finally:
        _are_clears_ignored.reset(token)


class _LastClear(NamedTuple):
    """The last clear of a scope, and the private scope that is used until it has worked."""

    outcome: "Future[bool]"
    meanwhile: Scope

    def has_worked(self) -> bool:
        outcome = self.outcome
        has_returned = outcome.done() and not outcome.cancelled() and not outcome.exception()
        return has_returned and outcome.result()


class Clears:
    """Keeps a server from what it is deleting. SGLang's scheduler changes it, and any reads it."""

    def __init__(self, start: Callable[[Scope], "Future[bool]"]) -> None:
        """`start` begins to delete a scope's entries, and tells whether all tiers have done so."""
        self._start = start
        self._last: dict[Scope, _LastClear] = {}

    def clear(self, scope: Scope) -> None:
        """Delete the scope's entries. None of them is found once this returns."""
        if _are_clears_ignored.get():
            return
        last = self._last.get(scope)
        outcome = last.outcome if last and not last.outcome.done() else self._start(scope)
        meanwhile = msgspec.structs.replace(scope, revision=private_revision(scope.revision))
        self._last[scope] = _LastClear(outcome, meanwhile)
        wait([outcome], WAIT_S)
        if not self._last[scope].has_worked():
            log.warning("a tier is not cleared yet, and this server shares no KV until it is")

    def usable(self, scope: Scope) -> Scope:
        """Return the scope, or a private one while a tier may still have what was cleared."""
        last = self._last.get(scope)
        return scope if last is None or last.has_worked() else last.meanwhile
