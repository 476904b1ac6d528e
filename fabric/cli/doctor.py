"""`kvfabric doctor`, which tries each lane and each link."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from kvfabric.base.errors import KVFabricError
from kvfabric.base.net import LOOPBACK, reachable_address
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.options import option
from kvfabric.cli.output import new_table, out, print_json, print_table, printable, progress_bar

if TYPE_CHECKING:
    from kvfabric.bench.doctor import Lane, Ucx


def doctor(
    url: Annotated[
        str | None, option("url", "Also probe each prefill-to-decode link of this cluster.")
    ] = None,
    host: Annotated[
        str, option("host", "The address to try the lanes on. RDMA needs an outer one.")
    ] = LOOPBACK,
    as_json: options.Json = False,
) -> None:
    """Say which lanes work here, why the others do not, and how to mend them."""
    from kvfabric.bench.doctor import advice, examine_lanes, examine_ucx
    from kvfabric.router.http.client import RouterClient

    host = reachable_address(host)
    links = RouterClient(url).ask("/links/probe", {})["links"] if url else []
    with progress_bar() as on_step:
        lanes = examine_lanes(host, on_step)
    ucx = examine_ucx()
    if as_json:
        findings = {"ucx": ucx, "lanes": lanes, "advice": advice(), "links": links}
        print_json(msgspec.to_builtins(findings))
    else:
        _print_machine(ucx, lanes)
        for text in advice():
            out.print(f"\n{text}.")
        if url:
            _print_links(links)
    if not any(lane.works for lane in lanes):
        raise KVFabricError("no lane works on this machine")
    broken = sum(not link["works"] for link in links)
    if broken:
        raise KVFabricError(f"{broken} of {len(links)} links do not work")


def _print_machine(ucx: "Ucx", lanes: list["Lane"]) -> None:
    if ucx.problem:
        out.print(f"UCX is not loaded: {ucx.problem}\n", soft_wrap=True)
    else:
        verbs = "with" if "ib" in ucx.modules else "without"
        cuda = "with" if "cuda" in ucx.modules else "without"
        out.print(f"UCX {ucx.version}, {verbs} verbs, {cuda} CUDA: {ucx.path}\n", soft_wrap=True)
    table = new_table(["transport", "lane", "memory", "result"], [])
    for lane in lanes:
        result = f"works: {lane.gb_per_s:.3g} GB/s" if lane.works else f"no: {lane.reason}"
        table.add_row(lane.name, lane.lane, lane.device, printable(result))
    print_table(table)


def _print_links(links: list[dict[str, Any]]) -> None:
    if not links:
        out.print("\nThe cluster has no link from a prefill worker to a decode worker.")
        return
    out.print()
    table = new_table(["prefill", "decode", "result"], [])
    for link in links:
        moved = (
            f"works: {format_size(link['bytes'])} in {link['transfer_ms']:.3g} ms "
            f"over {link['transport']}, lane {link['lane']}"
        )
        result = "; ".join([moved if link["works"] else "no", *link["fallbacks"]])
        table.add_row(*map(printable, (link["prefill"], link["decode"], result)))
    print_table(table)
