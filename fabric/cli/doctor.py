"""`kvfabric doctor`, which tries each lane and link, and `install-ucx`, which gives a host RDMA."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.net import LOOPBACK, reachable_address
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.options import option
from kvfabric.cli.output import (
    err,
    new_table,
    out,
    print_json,
    print_table,
    printable,
    progress_bar,
)

if TYPE_CHECKING:
    from kvfabric.doctor.gpudirect import Check
    from kvfabric.doctor.lanes import LaneReport, UcxReport


def doctor(
    url: Annotated[
        str | None, option("url", "Also probe each prefill-to-decode link of this cluster.")
    ] = None,
    host: Annotated[
        str, option("host", "The address to try the lanes on. RDMA needs an outer one.")
    ] = LOOPBACK,
    bundle: Annotated[
        Path | None,
        typer.Option(help="Also write a report without secrets, to send to us.", metavar="FILE"),
    ] = None,
    as_json: options.Json = False,
    secret_file: options.SecretFile = None,
) -> None:
    """Say which lanes work here, why the others do not, and how to mend them."""
    from kvfabric.doctor.gpudirect import check_host
    from kvfabric.doctor.lanes import examine_lanes, examine_ucx
    from kvfabric.router.admin.client import RouterClient

    host = reachable_address(host)
    if bundle and not bundle.parent.is_dir():
        raise UsageError(f"--bundle {bundle}: there is no folder {bundle.parent}")
    links: list[dict[str, Any]] = []
    router_error = None
    try:
        links = RouterClient(url).ask("/links/probe", {})["links"] if url else []
    except KVFabricError as error:
        if not bundle:
            raise
        router_error = error
    with progress_bar() as on_step:
        lanes = examine_lanes(host, on_step)
    ucx, checks = examine_ucx(), check_host()
    advice = [check.detail for check in checks if not check.passes]
    findings = {"ucx": ucx, "lanes": lanes, "rdma": checks, "advice": advice, "links": links}
    if as_json:
        print_json(findings)
    else:
        _print_machine(ucx, lanes)
        _print_checks(checks)
        if url and not router_error:
            _print_links(links)
    if bundle:
        _write_bundle(bundle, findings | {"router_failed": bool(router_error)})
    if router_error:
        raise router_error
    if not any(lane.works for lane in lanes):
        raise KVFabricError("no lane works on this machine")
    broken = sum(not link["works"] for link in links)
    if broken:
        raise KVFabricError(f"{broken} of {len(links)} links do not work")


def _write_bundle(path: Path, findings: dict[str, Any]) -> None:
    from kvfabric.doctor.bundle import describe_host

    report = msgspec.json.format(msgspec.json.encode(describe_host() | findings))
    try:
        path.write_bytes(report + b"\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {describe(error)}") from None
    err.print(f"\nWrote {printable(str(path))}.", soft_wrap=True)


def _print_checks(checks: list["Check"]) -> None:
    if not checks:
        return
    out.print()
    table = new_table(["RDMA needs", "result"], [])
    for check in checks:
        table.add_row(check.name, printable(f"{'yes' if check.passes else 'no'}: {check.detail}"))
    print_table(table)


def _print_machine(ucx: "UcxReport", lanes: list["LaneReport"]) -> None:
    if ucx.problem:
        out.print(f"UCX is not loaded: {ucx.problem}\n", soft_wrap=True)
    else:
        verbs = "with" if "ib" in ucx.modules else "without"
        cuda = "with" if "cuda" in ucx.modules else "without"
        out.print(f"UCX {ucx.version}, {verbs} verbs, {cuda} CUDA: {ucx.path}\n", soft_wrap=True)
    table = new_table(["transport", "lane", "memory", "in auto", "result"], [])
    for lane in lanes:
        result = f"works: {lane.gb_per_s:.3g} GB/s" if lane.works else f"no: {lane.reason}"
        in_auto = "yes" if lane.in_auto else "no"
        table.add_row(lane.name, lane.lane, lane.device, in_auto, printable(result))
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


def install_ucx(
    shared: Annotated[
        bool, typer.Option("--shared", help="For all users of this Python, as in an image.")
    ] = False,
    channel: Annotated[str, typer.Option(help="conda-forge, or a mirror's URL.")] = "conda-forge",
) -> None:
    """Install a UCX with verbs, where every later process of this user finds it."""
    from kvfabric.transports.lanes.ucx_install import install
    from kvfabric.transports.lanes.ucx_library import own_prefix

    prefix = own_prefix(shared=shared)
    with err.status("installing UCX"):
        version = ".".join(map(str, install(prefix, channel).version))
    out.print(f"UCX {version}, with verbs, is in {prefix}.", soft_wrap=True)
    out.print("Workers that start from now on will find it.")
    if os.environ.get("KVFABRIC_UCX_LIBRARY"):
        out.print("But KVFABRIC_UCX_LIBRARY is set, and wins. Unset it.")
