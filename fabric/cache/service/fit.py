"""Whether a host's cache suits an engine, whose own settings may differ from the service's."""

import hashlib
import os

from kvfabric.base.errors import UsageError
from kvfabric.base.folders import folders_named
from kvfabric.base.net import is_loopback
from kvfabric.base.secret import control_secret, derive_key
from kvfabric.base.sizes import format_size
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.options import CacheOptions, Lanes
from kvfabric.cache.save import batch_of
from kvfabric.cache.service.messages import Service, Settings


def settings_of(options: CacheOptions, lanes: Lanes) -> Settings:
    """Describe this process's settings. Digests stand for those that may have a password."""
    secret = control_secret()
    return Settings(
        places=_places_of(options),
        tenant_quota=options.tenant_quota,
        is_on_loopback=is_loopback(lanes.host),
        encrypts=lanes.encrypt,
        verifies=lanes.verify,
        control_secret=derive_key(secret, "cache settings") if secret else b"",
    )


def _places_of(options: CacheOptions) -> dict[str, bytes]:
    places = options.shared_tiers
    if "disk" in places:
        places["disk"] = ",".join(sorted(map(os.path.realpath, folders_named(places["disk"]))))
    return {tier: hashlib.sha256(os.fsencode(place)).digest() for tier, place in places.items()}


def check(service: Service, form: Form | None, lanes: Lanes) -> None:
    """Raise UsageError unless an engine can use that service."""
    if lanes.encrypt and not service.settings.encrypts:
        raise UsageError("the host's cache would lend KV unencrypted. Start it with --encrypt too.")
    needed = 2 * batch_of(form) * form.chunk_bytes if form else 0
    if needed > service.slab_bytes:
        raise UsageError(
            f"the host's cache has {format_size(service.slab_bytes)}, and this model's saves need "
            f"{format_size(needed)}. Give it a larger --host-cache."
        )


def unmet_options(service: Service, options: CacheOptions) -> str:
    """Say which of an engine's tiers, or its quota, the service lacks. It is empty for none."""
    theirs = service.settings
    unmet = [
        f"its {tier} tier is elsewhere" if tier in theirs.places else f"it has no {tier} tier"
        for tier, place in _places_of(options).items()
        if theirs.places.get(tier) != place
    ]
    if options.tenant_quota < theirs.tenant_quota:
        unmet.append(f"its --tenant-quota is {theirs.tenant_quota:g}")
    return ", and ".join(unmet)


def obstacle_to_lending(service: Service, lanes: Lanes) -> str | None:
    """Say why an engine's peers, which have its settings, could not borrow from the service."""
    theirs, ours = service.settings, settings_of(CacheOptions(), lanes)
    if theirs.is_on_loopback and not ours.is_on_loopback:
        return "it listens only on loopback. Give it --host."
    if ours.verifies and not theirs.verifies:
        return "it gives no checksums. Give it --verify."
    if theirs.control_secret != ours.control_secret:
        return "only one of the two was started by `kvfabric up`. Give both a secret."
    return None
