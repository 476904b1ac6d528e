"""Choosing between a host's cache and one of the engine's own."""

import logging

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.options import AUTO, OFF, CacheOptions, Lanes
from kvfabric.cache.service import fit, meeting
from kvfabric.cache.service.attached import AttachedCache
from kvfabric.cache.service.embedded import EmbeddedCache
from kvfabric.cache.service.worker_cache import CacheUser, WorkerCache

log = logging.getLogger(__name__)


def open_cache(options: CacheOptions, user: CacheUser, form: Form, lanes: Lanes) -> WorkerCache:
    """Return a worker's cache. One that names its service has no other, even while that is away."""
    name = options.service
    if name != OFF and (name != AUTO or host_has_service(options, lanes, form)):
        return AttachedCache(options, user, form, lanes)
    return EmbeddedCache(options, user, form, lanes)


def host_has_service(options: CacheOptions, lanes: Lanes, form: Form | None = None) -> bool:
    """Tell whether this host has a cache without a name that can stand for a worker's own tiers."""
    try:
        service = meeting.look_at(AUTO)
        if unmet := fit.unmet_options(service, options):
            raise UsageError(unmet)
        fit.check(service, form, lanes)
    except meeting.NoService:
        return False
    except (KVFabricError, OSError) as error:
        log.warning("not using this host's cache: %s", describe(error))
        return False
    return True
