"""The connector's `kv_connector_extra_config`."""

import os
from dataclasses import fields
from typing import Annotated, Any

import msgspec

from kvfabric.base.errors import UsageError, suggestion
from kvfabric.base.net import LOOPBACK, address_towards, reachable_address, split_address
from kvfabric.base.secret import check_may_listen
from kvfabric.cache.options import CacheOptions, cache_options_from
from kvfabric.transports import Endpoint
from kvfabric.transports.registry import routes_for

# Of NixlConnector. They are passed over, so that changing the connector's name is enough.
_FOR_NIXL = {"backends", "num_threads", "enforce_handshake_compat", "enable_cross_layers_blocks"}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Each can also be set by its KVFABRIC_* variable."""

    host: str = LOOPBACK
    transport: str = "auto"
    require_lane: str | None = None
    encrypt: bool = False
    verify: bool = False
    router: str | None = None
    id: str | None = None
    url: str | None = None
    recompute: bool = True
    kv_lease_duration: Annotated[float, msgspec.Meta(gt=0)] = 30.0
    cache: CacheOptions = CacheOptions(host_cache=0)

    def endpoint(self, *, strict: bool = True) -> Endpoint:
        lane, safety = (
            self.require_lane if strict else None,
            {"encrypt": self.encrypt, "verify": self.verify},
        )
        return Endpoint(self.transport, host=self.host, require_lane=lane, **safety)


def settings_of(extra_config: dict[str, Any]) -> Settings:
    names = [*Settings.__struct_fields__[:-1], *(field.name for field in fields(CacheOptions))]
    for name in extra_config.keys() - {*names, *_FOR_NIXL}:
        raise UsageError(f"KVFabricConnector has no setting {name!r}.{suggestion(name, names)}")
    variables = {name: os.environ.get(f"KVFABRIC_{name.upper()}") for name in names}
    variables["url"] = None  # there it names the router, for commands such as `status`
    given = {name: value for name, value in variables.items() if value} | extra_config
    if isinstance(router := given.get("router"), str):
        given.setdefault("host", address_towards(split_address(router)[0]))
    try:
        settings = msgspec.convert(given, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"a setting of KVFabricConnector is wrong: {error}") from None
    routes_for(settings.transport, settings.require_lane, settings.encrypt)
    check_may_listen(reachable_address(settings.host), insists=settings.encrypt)
    return msgspec.structs.replace(settings, cache=cache_options_from(extra_config, host_cache=0))


def recomputes(settings: Settings, config: Any) -> bool:
    """After a failed load. A rank's own config lacks the policy that the scheduler's half sets."""
    return settings.recompute or config.kv_transfer_config.kv_load_failure_policy == "recompute"
