"""The flags with which `kvfabric cache` opens the shared tiers itself, and asks no router."""

from typing import Annotated, Any, Literal

import typer

from kvfabric.base.errors import UsageError

Json = dict[str, Any]
Place = Annotated[str | None, typer.Option(help="Open this tier here, as --direct does.")]


def direct_options(
    direct: Annotated[
        bool, typer.Option("--direct", help="Ask no router. Open the tiers that KVFABRIC_* name.")
    ] = False,
    disk_cache: Annotated[
        str | None, typer.Option(help="Open these folders here.", metavar="DIR[,DIR...]")
    ] = None,
    redis: Place = None,
    s3: Place = None,
) -> Json | None:
    """Return the settings of the tiers to open, or None if a router is to be asked."""
    places = {"disk_cache": disk_cache, "redis": redis, "s3": s3}
    if any(places.values()):
        return places | {"plugin_cache": None}
    return {} if direct else None


def ask_tiers(settings: Json, action: Literal["list", "clear", "unpin"], fields: Json) -> Json:
    """Answer an action as the controller would."""
    from kvfabric.cache.manage import direct
    from kvfabric.control.routing import Manage

    if fields.get("other_secrets"):
        if fields.get("all") or fields.keys() - {"other_secrets", "tier", "all"}:
            raise UsageError("--other-secrets removes all of theirs, so narrow it only by --tier")
        return direct.clear_other_secrets(settings, fields.get("tier"))
    names = ("tenant", "name") if action == "unpin" else ("tenant", "model", "older_than")
    selection: Json = {name: fields.get(name) for name in names}
    flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
    if fields.keys() - {*names, "tier", "all"}:
        raise UsageError(f"without a router, select only by {flags} and --tier")
    if action == "unpin" and not (fields.get("name") or fields.get("all")):
        raise UsageError("to unpin, give --name or --all")
    is_selective = any(each is not None for each in selection.values())
    if action == "clear" and not (is_selective or fields.get("all")):
        raise UsageError(f"to clear, give one of {flags}, or else --all")
    return direct.run(settings, Manage("", action, tier=fields.get("tier"), **selection))
