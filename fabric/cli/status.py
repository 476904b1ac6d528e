"""`kvfabric status`, `scale`, `drain` and `key`, with which an admin runs a cluster."""

import contextlib
import re
import time
from collections import Counter
from typing import Annotated, Any

import typer
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.lifecycle import DRAIN_S
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.config import Config
from kvfabric.cli.output import err, new_table, out, print_json, print_table, printable
from kvfabric.router.admin.client import RouterClient
from kvfabric.router.http.callers import derived_admin_key

WATCH_S = 1.0
SCALE_TIMEOUT_S = 1800
_IF_THEY_DIFFER = ("model", "weights", "version")
"""These columns are shown only if the workers differ in them."""
_WEIGHTS_WIDTH = 12

Json = dict[str, Any]


def status(
    url: options.Url = options.DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
    decisions: Annotated[
        bool, typer.Option("--decisions", help="Show the latest placements, term by term.")
    ] = False,
    as_json: options.Json = False,
    secret_file: options.SecretFile = None,
    config: Config = None,
) -> None:
    """Show a running cluster's workers and their blocks."""
    router, (path, draw) = (
        RouterClient(url),
        ("/decisions", _decisions) if decisions else ("/status", _workers),
    )
    if not watch:
        answer = router.ask(path, timeout=10)
        return print_json(answer) if as_json else print_table(draw(answer))
    with contextlib.suppress(KeyboardInterrupt), Live(console=out, auto_refresh=False) as live:
        while True:
            try:
                answer = router.ask(path, timeout=10)
            except UsageError:
                raise
            except KVFabricError as error:
                live.update(Text(str(error)), refresh=True)
            else:
                if as_json:
                    print_json(answer, on_one_line=True)
                elif out.is_terminal:
                    live.update(draw(answer), refresh=True)
                else:
                    print_table(draw(answer))
            time.sleep(WATCH_S)


def _workers(cluster: Json) -> Group:
    """Draw the answer of /status, with a row for each worker."""
    workers = cluster["workers"]
    varying = [name for name in _IF_THEY_DIFFER if len({each[name] for each in workers}) > 1]
    table = new_table(
        ["worker", "role", *varying],
        ["pid", "requests", "blocks", "free", "cached", "in use", "tiers"],
    )
    weights = _told_apart({each["weights"] for each in workers}) if "weights" in varying else {}
    for worker in workers:
        blocks = [worker["blocks"][name] for name in ("total", "free", "cached", "in_use")]
        tiers = ", ".join(_tier(name, use) for name, use in worker["tiers"].items())
        role = "draining" if worker["draining"] else worker["role"]
        numbers = map(str, [worker["pid"], worker["requests"], *blocks])
        shown = worker | {"weights": weights.get(worker["weights"])}
        texts = [printable(shown[name]) for name in varying]
        table.add_row(printable(worker["id"]), role, *texts, *numbers, printable(tiers))
    models = ", ".join(cluster["models"])
    heading = Text(printable(f"{models}; workers join at {cluster['router']}"))
    return Group(heading, table, *_hosts(workers))


def _tier(name: str, use: Json) -> str:
    return f"{name} in {use['owner']}" if use.get("owner") else f"{name} {format_size(use['used'])}"


def _hosts(workers: list[Json]) -> list[Table]:
    """Draw the hosts' caches, if there are any. Each comes once, though many report it."""
    uses = {
        (use["owner"], name): use
        for worker in workers
        for name, use in worker["tiers"].items()
        if use.get("owner")
    }
    table = new_table(["cache", "tier"], ["entries", "used", "budget"])
    for (owner, name), use in sorted(uses.items()):
        sizes = format_size(use["used"]), format_size(use["budget"])
        table.add_row(printable(owner), printable(name), str(use["entries"]), *sizes)
    return [table] if uses else []


def _told_apart(revisions: set[str]) -> dict[str, str]:
    """Shorten each revision to its start, and to where it parts from others that begin alike."""
    from kvfabric.kv.keys import shared_length  # It needs NumPy, which most commands do without.

    short = {}
    for revision in revisions:
        partings = {shared_length(revision, each) for each in revisions - {revision}}
        text, end = revision[:_WEIGHTS_WIDTH], _WEIGHTS_WIDTH
        for at in sorted(partings):
            if at >= end:
                start = max(at - 4, end)
                text += "…" * (start > end) + revision[start : at + 4]
                end = at + 4
        short[revision] = text
    return short


def _decisions(answer: Json) -> Table:
    """Draw the latest placements in the answer of /decisions, with times in milliseconds."""
    terms = ["queue", "load", "fetch", "prefill", "transfer", "decode"]
    table = new_table(
        ["request", "placed on", "prefix from"], ["tokens", "cached", *terms, "TTFT ms"]
    )
    for each in answer["decisions"][-20:]:
        seconds = [*(each["terms_s"][term] for term in terms), each["ttft_s"]]
        table.add_row(
            each["request"][-10:],
            printable(" > ".join(filter(None, (each["prefill"], each["decode"])))),
            printable(each["fetch_from"] or ""),
            str(each["prompt_tokens"]),
            str(each["cached_tokens"]),
            *(f"{term * 1e3:.1f}" for term in seconds),
        )
    return table


def scale(
    url: options.Url = options.DEFAULT_URL,
    prefill: Annotated[int | None, typer.Option(help="The pool's new size.", min=0)] = None,
    decode: Annotated[int | None, typer.Option(help="The pool's new size.", min=1)] = None,
    wait: Annotated[bool, typer.Option(help="Return once it has that size.")] = True,
    secret_file: options.SecretFile = None,
    config: Config = None,
) -> None:
    """Grow or drain a pool of `kvfabric up` while it serves."""
    given = {"prefill": prefill, "decode": decode}
    wanted = {pool: size for pool, size in given.items() if size is not None}
    if not wanted:
        raise UsageError("give --prefill, --decode or both")
    router, deadline = RouterClient(url), time.monotonic() + SCALE_TIMEOUT_S
    router.ask("/pools", wanted)
    with err.status("scaling"):
        while wait:
            workers = router.status()["workers"]
            ranks = {pool: _ranks_by_server(workers, pool) for pool in given}
            if all(_is_whole(ranks[pool], count) for pool, count in wanted.items()):
                prefillers, decoders = ranks["prefill"].total(), ranks["decode"].total()
                return out.print(f"{prefillers} prefill and {decoders} decode workers.")
            if time.monotonic() > deadline:
                raise KVFabricError(
                    "the pools have not reached that size. The launcher's log says why."
                )
            time.sleep(0.3)


def drain(
    worker: Annotated[str, typer.Argument(help="Its id, as `kvfabric status` shows it.")],
    url: options.Url = options.DEFAULT_URL,
    wait: Annotated[bool, typer.Option(help="Return once it has left.")] = True,
    secret_file: options.SecretFile = None,
    config: Config = None,
) -> None:
    """Have a worker take no more requests, finish those that it has, and exit."""
    router, deadline = RouterClient(url), time.monotonic() + 2 * DRAIN_S
    told = router.ask("/drain", {"worker": worker})
    name = printable(told["worker"])
    if not wait:
        return out.print(f"{name} is draining.")
    with err.status(Text(f"draining {name}")):
        # Whatever has started the worker may start it again under the same id.
        life = told["worker"], told["incarnation"]
        while life in [(each["id"], each["incarnation"]) for each in router.status()["workers"]]:
            if time.monotonic() > deadline:
                raise KVFabricError(f"{name} has not left. Its log says why.")
            time.sleep(0.2)
    out.print(f"{name} has left.")


def key(secret_file: options.SecretFile = None, config: Config = None) -> None:
    """Print the admin key that is derived from the cluster's secret, for curl or the dashboard."""
    derived = derived_admin_key()
    if derived is None:
        raise UsageError("give the cluster's secret, with --secret-file or in KVFABRIC_SECRET")
    print(derived)


def _ranks_by_server(workers: list[Json], pool: str) -> Counter[str]:
    """Count the workers of each of the pool's servers. Each data-parallel rank is one."""
    members = [each for each in workers if (each["role"] == "prefill") == (pool == "prefill")]
    return Counter(re.sub(r"-dp\d+$", "", worker["id"]) for worker in members)


def _is_whole(ranks: Counter[str], servers: int) -> bool:
    """Tell whether a pool has that many servers, and none has fewer ranks than another."""
    return len(ranks) == servers and len(set(ranks.values())) <= 1
