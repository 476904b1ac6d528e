"""The cache in its engine's own process, for a host that has no service."""

import logging

from kvfabric.base.errors import UsageError
from kvfabric.cache.cache import Cache
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.manage.actions import CacheAdmin
from kvfabric.cache.options import CacheOptions, Lanes
from kvfabric.cache.service.peers import Lender, can_lend
from kvfabric.cache.service.worker_cache import CacheUser
from kvfabric.cache.slab import SharedSlab
from kvfabric.cache.store.opening import open_stores
from kvfabric.control.records import Ticket

log = logging.getLogger(__name__)


class EmbeddedCache(Cache):
    """The `WorkerCache` of an engine that has its tiers to itself. They end with it."""

    def __init__(self, options: CacheOptions, user: CacheUser, form: Form, lanes: Lanes) -> None:
        super().__init__(options, open_stores(options), form, user.on_hints)
        self.admin = CacheAdmin(user.info.id, user.info.role, self, user)
        self._user = user
        self._lanes = lanes
        self._may_lend = bool(self.tiers) and can_lend(lanes)
        self._lender: Lender | None = None

    async def until_ready(self) -> None:
        await self._user.use_slab(SharedSlab(self.slab.file) if self.tiers else None)

    def ticket(self) -> Ticket | None:
        """An engine opens its port for borrowers only once a router or a peer asks for this."""
        if self._may_lend:
            self._may_lend = False
            try:
                self._lender = Lender(self.slab, self._lanes)
            except UsageError as error:
                log.warning("peers cannot borrow from the tiers: %s", error)
            else:
                self._lender.caches[self.form.layout_id] = self
                self._loop.spawn(self._lender.run())
        return self._lender.ticket(self.form, self._user.info.id) if self._lender else None
