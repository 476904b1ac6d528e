"""What a worker and its cache need of each other, whichever process the cache is in."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any, Protocol

from kvfabric.cache.cache import Labels
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.load import UNMEASURED, Found, PrefillCost
from kvfabric.cache.manage.pool import ManagedPool
from kvfabric.cache.save import CopyOut, Ending
from kvfabric.cache.slab import SharedSlab
from kvfabric.cache.store.retention import Wish
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Manage, TierUse, WorkerInfo
from kvfabric.kv.keys import Scope


class CacheUser(ManagedPool, Protocol):
    """A worker, as its cache sees it. The cache calls each method on the worker's loop."""

    info: WorkerInfo

    async def use_slab(self, slab: SharedSlab | None) -> None:
        """Let go of any earlier slab, and return once the engine can copy to and from this one."""

    def on_hints(self, tier: str, added: Collection[int], removed: Collection[int]) -> None:
        """Hear which prefixes a tier has gained and lost."""

    def on_tiers_changed(self) -> None:
        """Hear that there are other tiers than before."""

    def on_tiers_lost(self) -> None:
        """Hear that the tiers have gone, and with them whatever kept the pins."""


class RequestSaving(Protocol):
    """The saves of one request. `Saving` says what the methods do."""

    def extend(self, tokens: Sequence[int], stop: int) -> None: ...

    def stored_tokens(self) -> int: ...


class Admin(Protocol):
    """The controller's side of a worker. `CacheAdmin` says what the methods do."""

    async def handle(self, job: Manage) -> list[dict[str, Any]]: ...

    async def keep_pins(self) -> None: ...


class WorkerCache(Protocol):
    """The tiers below a worker's pool. It belongs to the worker's loop, where `run` must run.

    The methods without a description here are those of `Cache`.
    """

    form: Form

    @property
    def tiers(self) -> Collection[str]:
        """The names of those that it has now. Any thread may read this."""

    @property
    def admin(self) -> Admin:
        """Runs the controller's jobs."""

    async def until_ready(self) -> None:
        """Wait until the engine has its slab, or has waited long enough."""

    def ticket(self) -> Ticket | None:
        """Return what a peer needs in order to borrow from the tiers, if it can."""

    async def run(self) -> None: ...

    def use(self) -> dict[str, TierUse]: ...

    def rates(self) -> dict[str, float]: ...

    async def labels(self, tier: str, hints: bytes) -> Labels: ...

    async def find(
        self, scope: Scope, tokens: Sequence[int], have: int, prefill: PrefillCost = UNMEASURED
    ) -> Found: ...

    def begin_saving(self, scope: Scope) -> RequestSaving: ...

    def save_more(
        self,
        saving: Any,
        tokens: range,
        copy_out: CopyOut,
        checkpoints: Sequence[int] = (),
        ending: Ending | None = None,
    ) -> "asyncio.Task[None]": ...

    def release(self, scope: Scope, wishes: Sequence[Wish]) -> None: ...

    async def flush(self) -> None: ...
