"""What a worker is started with, and checking it before anything slow happens."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

import msgspec

from kvfabric.base.errors import UsageError, check_choice, suggestion
from kvfabric.base.net import (
    DATA_PORTS,
    LOOPBACK,
    address_towards,
    address_towards_any,
    data_ports,
    is_own,
    reachable_address,
    split_addresses,
)
from kvfabric.base.secret import check_may_listen
from kvfabric.cache.options import CacheOptions, cache_options_from
from kvfabric.transports.registry import routes_for

DTYPES = ("auto", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class WorkerOptions:
    """Holds the settings that a worker of any engine is started with. Each field is a flag."""

    model: str
    host: str = LOOPBACK
    transport: str = "auto"
    require_lane: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    kv_memory: int | None = None
    max_model_len: int | None = None
    encrypt: bool = False
    verify: bool = False
    streaming: bool = True
    weights_revision: str | None = None
    cache: CacheOptions = field(default_factory=CacheOptions)

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, DTYPES)
        routes_for(self.transport, self.require_lane, self.encrypt)
        check_may_listen(reachable_address(self.host), insists=self.encrypt)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Holds a connector's settings. Each can also be set by its KVFABRIC_* variable."""

    host: str = LOOPBACK
    transport: str = "auto"
    require_lane: str | None = None
    encrypt: bool = False
    verify: bool = False
    router: str | None = None
    id: str | None = None
    url: str | None = None
    data_ports: str | None = None
    recompute: bool = True
    kv_lease_duration: Annotated[float, msgspec.Meta(gt=0)] = 30.0
    stall_timeout: Annotated[float, msgspec.Meta(gt=0)] = 60.0
    weights_revision: str | None = None
    cache: CacheOptions = CacheOptions(host_cache=0)

    def transport_options(self) -> dict[str, Any]:
        """Return the settings that an agent and an endpoint take under the same names."""
        names = "host", "transport", "encrypt", "verify"
        return {name: getattr(self, name) for name in names}


def settings_of(
    owner: str, extra_config: dict[str, Any], ignored: Collection[str], may_be_remote: bool = False
) -> Settings:
    """Read a connector's settings. Raise UsageError for one that is unknown or wrong.

    A process that `may_be_remote` may have been given the `host` of its engine's first machine. It
    then takes its own address on the way there.
    """
    names = [*Settings.__struct_fields__[:-1], *(field.name for field in fields(CacheOptions))]
    for name in extra_config.keys() - {*names, *ignored}:
        raise UsageError(f"{owner} has no setting {name!r}.{suggestion(name, names)}")
    variables = {name: os.environ.get(f"KVFABRIC_{name.upper()}") for name in names}
    variables["url"] = None  # KVFABRIC_URL names the router, for commands such as `status`.
    given = {name: value for name, value in variables.items() if value} | extra_config
    if isinstance(given.get("router"), list):
        given["router"] = ",".join(map(str, given["router"]))
    if isinstance(given.get("router"), str):
        split_addresses(given["router"])
        if "host" not in given:
            given["host"] = address_towards_any(given["router"])
    try:
        settings = msgspec.convert(given, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"a setting of {owner} is wrong: {error}") from None
    if may_be_remote and not is_own(settings.host):
        settings = msgspec.structs.replace(settings, host=address_towards(settings.host))
    if settings.data_ports:  # Every layer finds it in the environment.
        os.environ[DATA_PORTS] = settings.data_ports
    data_ports()  # raises for a bad range
    routes_for(settings.transport, settings.require_lane, settings.encrypt)
    check_may_listen(reachable_address(settings.host), insists=settings.encrypt)
    return msgspec.structs.replace(settings, cache=cache_options_from(extra_config, host_cache=0))
