"""`kvfabric cache ingest`, which has the cluster cache files before any request needs them."""

import enum
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.sizes import parse_seconds
from kvfabric.cli import options
from kvfabric.cli.cache.documents import Document, find_documents
from kvfabric.cli.cache.table import notes_on, one_line
from kvfabric.cli.config import Config
from kvfabric.cli.output import err, out, print_json, progress_bar
from kvfabric.router.admin.client import CacheClient, Unreachable

Json = dict[str, Any]


class Status(enum.StrEnum):
    """What became of one file."""

    INGESTED = "ingested"
    SKIPPED = "skipped"
    FAILED = "failed"


def ingest(
    paths: Annotated[
        list[Path],
        typer.Argument(help="Text files, or folders of them.", readable=False),
    ],
    url: options.Url = options.DEFAULT_URL,
    as_system: Annotated[
        bool, typer.Option("--as-system", help="Cache each as a chat's system message.")
    ] = False,
    pin: Annotated[
        bool, typer.Option("--pin", help="Pin each, with its path as the name.")
    ] = False,
    ttl: Annotated[str | None, typer.Option(help="For the pins: such as 30m, 12h or 7d.")] = None,
    tier: Annotated[
        str | None, typer.Option(help="By default the first shared tier, or else host.")
    ] = None,
    worker: Annotated[str | None, typer.Option(help="The worker that computes them.")] = None,
    cache_salt: Annotated[str | None, typer.Option(help="The one that requests will send.")] = None,
    tenant: Annotated[str | None, typer.Option(help="For an admin key: whose cache.")] = None,
    as_json: options.Json = False,
    secret_file: options.SecretFile = None,
    config: Config = None,
) -> None:
    """Cache files ahead of the requests for them. What is cached already is skipped."""
    if ttl is not None and not pin:
        raise UsageError("--ttl says how long a pin lasts, so it needs --pin")
    if not any(map(os.path.lexists, paths)):
        raise UsageError(one_line(f"there is no file or folder {', '.join(map(str, paths))}"))
    fields: Json = {
        "as_system": as_system,
        "tier": tier,
        "worker": worker,
        "cache_salt": cache_salt,
        "tenant": tenant,
    }
    pinning = {"pin": pin, "ttl": None if ttl is None else parse_seconds(ttl)}
    cache = CacheClient(url)
    cache.lookup("x", pin=True, **fields)  # what is wrong for every file is said once

    documents = find_documents(paths)
    rows: list[Json] = []
    try:
        with progress_bar() as on_step:
            for document in documents:
                on_step(one_line(document.name)[-28:], len(documents))
                rows.append(_ingest_one(cache, document, fields | pinning))
                _print_line(rows[-1], as_json)
    finally:
        _print_report(rows, len(documents), as_json)
    if any(row["status"] is Status.FAILED for row in rows):
        raise typer.Exit(1)


def _ingest_one(cache: CacheClient, document: Document, fields: Json) -> Json:
    """Return the file's row of the report. Only a router that is gone raises."""
    row = {"file": document.name}
    try:
        text = document.read()
        answer = cache.ingest(text, name=document.name if fields["pin"] else None, **fields)
    except Unreachable:
        raise
    except KVFabricError as error:
        return row | {"status": Status.FAILED, "error": str(error)}
    status = Status.SKIPPED if answer.pop("skipped") else Status.INGESTED
    return row | {"status": status, "crlf": "\r\n" in text, **answer}


def _print_line(row: Json, as_json: bool) -> None:
    start = f"{row['status']:<8}  {row['file']}:"
    if row["status"] is Status.FAILED:
        err.print(one_line(f"{start} {row['error']}"))
    elif not as_json:
        out.print(one_line(f"{start} {_outcome(row)}"), soft_wrap=True)


def _outcome(row: Json) -> str:
    place = f"the {row['tier']} of {row['worker']}" if row["worker"] else f"the {row['tier']} tier"
    state = "pinned in" if row["pins"] else "in"
    parts = [f"{row['cached_tokens']} of {row['tokens']} tokens are {state} {place}"]
    for pin in row["pins"]:
        parts += [f"its pin {note}" for note in notes_on(pin)]
    if row["crlf"]:
        parts.append("its lines end in CRLF, so a request's must too")
    return "; ".join(parts)


def _print_report(rows: list[Json], total: int, as_json: bool) -> None:
    counts = Counter(row["status"] for row in rows)
    totals = {status.value: counts[status] for status in Status}
    if as_json:
        print_json({"files": rows, **totals})
        return
    summary = "{ingested} ingested, {skipped} already cached, {failed} failed.".format(**totals)
    if len(rows) < total:
        summary += f" Run it again for the other {total - len(rows)}."
    out.print(summary, soft_wrap=True)
