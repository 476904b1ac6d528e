"""`kvfabric cache list` and `clear` on the shared tiers themselves, for a site with no router."""

from typing import Annotated, Any, Literal

import typer

from kvfabric.base.errors import KVFabricError, UsageError, describe

Json = dict[str, Any]
Place = Annotated[str | None, typer.Option(help="Open this tier here, as --direct does.")]


def direct_options(
    direct: Annotated[
        bool, typer.Option("--direct", help="Ask no router. Open the tiers that KVFABRIC_* name.")
    ] = False,
    disk_cache: Place = None,
    redis: Place = None,
    s3: Place = None,
) -> Json | None:
    """Return the settings of the tiers to open, or None if a router is to be asked."""
    places = {"disk_cache": disk_cache, "redis": redis, "s3": s3}
    if any(places.values()):
        return places | {"plugin_cache": None}
    return {} if direct else None


def ask_tiers(settings: Json, action: Literal["list", "clear"], fields: Json) -> Json:
    """Answer `list` or `clear` as the controller would."""
    from kvfabric.cache import sweeping
    from kvfabric.cache.options import cache_options_from
    from kvfabric.control.messages import Manage

    selection = {name: fields.get(name) for name in ("tenant", "model", "older_than")}
    if fields.keys() - {*selection, "tier", "all"}:
        raise UsageError("without a router, select entries only by --tenant, --model and age")
    is_selective = any(each is not None for each in selection.values())
    if action == "clear" and not (is_selective or fields.get("all")):
        raise UsageError("to clear, give --tenant, --model or --older-than, or else --all")
    stores = cache_options_from(settings | {"host_cache": 0}).stores()
    stores = [store for store in stores if fields.get("tier") in (None, store.name)]
    if not stores:
        raise UsageError("there is no such tier to open. Give --disk-cache, --redis or --s3")
    job = Manage("", action, **selection)
    rows = []
    for store in stores:
        try:
            sweeping.index_everything(store)
            if action == "list":
                prefixes = sweeping.list_prefixes(store, job, sweeping.MAX_LISTED)
                found = [prefix.listed() for prefix in prefixes]
            else:
                found = [sweeping.remove_selected(store, job)._asdict()]
        except Exception as error:  # A tier may raise anything.
            raise KVFabricError(f"the {store.name} tier failed: {describe(error)}") from None
        rows += [{"worker": None, "tier": store.name, **row} for row in found]
    return {"entries": rows} if action == "list" else {"cleared": rows}
