"""cache."""

import json
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from kvfabric.base.errors import UsageError
from kvfabric.base.files import read_text
from kvfabric.base.sizes import MIB, format_size, parse_seconds
from kvfabric.cli import options
from kvfabric.cli.config import Config
from kvfabric.cli.groups import takes
from kvfabric.cli.output import new_table, out, print_json, print_table, printable

Json = dict[str, Any]
Text = Annotated[str | None, typer.Option()]
Codec = Annotated[str | None, typer.Option(help="lossless, int8 (lossy) or none.")]
OlderThan = Annotated[str | None, typer.Option(help="Such as 90s, 30m, 12h or 7d.")]
Everything = Annotated[bool, typer.Option("--all", help="All that your key may touch.")]
_ADDRESSING = ("prompt", "messages", "tools", "cache_salt")
_TEXT_COLUMNS = ("worker", "tier", "name", "tenant", "key", "codec", "pinned", "expires")
_NUMBER_COLUMNS = ("tokens", "pinned_tokens", "bytes_before", "bytes", "age_s")

app = typer.Typer(
    help="Look into the cache, and manage it.", no_args_is_help=True, rich_markup_mode=None
)


class _Asking(NamedTuple):
    url: str
    fields: Json
    as_json: bool

    def ask(self, action: str, **more: Any) -> Json | None:
        """None if the answer has been printed as JSON."""
        from kvfabric.router.http.client import CacheClient

        answer: Json = getattr(CacheClient(self.url), action)(**self.fields, **more)
        if self.as_json:
            print_json(answer)
        return None if self.as_json else answer


def _request_in(path: Path) -> Json:
    try:
        content = json.loads(read_text(path, 16 * MIB))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    content = {"messages": content} if isinstance(content, list) else content
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds neither a request nor a list of messages")
    fields = {name: content[name] for name in _ADDRESSING if content.get(name) is not None}
    if isinstance(fields.get("prompt"), list):
        fields["tokens"] = fields.pop("prompt")
    return fields


def _asking(
    url: options.Url = options.DEFAULT_URL,
    prompt: Annotated[str | None, typer.Option(help="The prefix, as text.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="The same, in a file.")] = None,
    request: Annotated[
        Path | None, typer.Option(help="A JSON file: an OpenAI request, or chat messages.")
    ] = None,
    tokens: Annotated[str | None, typer.Option(help="Token ids, such as 1,2,3.")] = None,
    key: Annotated[str | None, typer.Option(help="From lookup or list; 8 digits will do.")] = None,
    cache_salt: Text = None,
    tenant: Annotated[str | None, typer.Option(help="For an admin key: whose cache.")] = None,
    worker: Annotated[str | None, typer.Option(help="Only this worker.")] = None,
    tier: Annotated[str | None, typer.Option(help="pool, host, disk or redis.")] = None,
    as_json: options.Json = False,
    config: Config = None,
) -> _Asking:
    if sum(each is not None for each in (prompt, prompt_file, request, tokens, key)) > 1:
        raise UsageError("give only one of --prompt, --prompt-file, --request, --tokens and --key")
    fields = _request_in(request) if request else {}
    ids = tokens.strip("[] ").replace(",", " ").split() if tokens is not None else None
    given: Json = {
        "prompt": read_text(prompt_file, 16 * MIB) if prompt_file else prompt,
        "tokens": None if ids is None else [options.count(i, "--tokens", least=0) for i in ids],
        "key": key,
        "cache_salt": cache_salt,
        "tenant": tenant,
        "worker": worker,
        "tier": tier,
    }
    return _Asking(
        url, fields | {n: value for n, value in given.items() if value is not None}, as_json
    )


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "(shared)" if name == "worker" else ""
    if name == "expires":
        return f"in {value - time.time():.0f} s"
    if name == "pinned":
        return "yes" if value else ""
    return (
        format_size(value)
        if "bytes" in name
        else printable(str(value)[: 16 if name == "key" else None])
    )


def _print_rows(rows: list[Json], if_none: str = "") -> None:
    if not rows:
        return out.print(if_none)
    text, numbers = (
        [
            name
            for name in names
            if any(row.get(name) not in (None, False) or name == "worker" for row in rows)
        ]
        for names in (_TEXT_COLUMNS, _NUMBER_COLUMNS)
    )
    table = new_table(text, [name.replace("_", " ") for name in numbers])
    for row in rows:
        table.add_row(*(_cell(name, row.get(name)) for name in text + numbers))
    print_table(table)


@app.command()
@takes(asking=_asking)
def lookup(asking: _Asking) -> None:
    """How many of a prompt's tokens are held, where, and in which tier."""
    if answer := asking.ask("lookup"):
        out.print(f"{answer['cached_tokens']} of {answer['tokens']} tokens are cached.")
        _print_rows(answer["locations"])


@app.command("list")
@takes(asking=_asking)
def list_(asking: _Asking, model: Text = None, older_than: OlderThan = None) -> None:
    """The cached prefixes, and the pins."""
    if answer := asking.ask(
        "list", model=model, older_than=older_than and parse_seconds(older_than)
    ):
        _print_rows(answer["entries"], "Nothing is cached.")
        out.print()
        _print_rows(answer["pins"], "Nothing is pinned.")


@app.command()
@takes(asking=_asking)
def pin(
    asking: _Asking,
    name: Text = None,
    ttl: Annotated[str | None, typer.Option(help="Such as 90s, 30m, 12h or 7d.")] = None,
) -> None:
    """Keep a prefix in a tier (by default the pool), prefilling what is not cached."""
    if answer := asking.ask("pin", name=name, ttl=ttl and parse_seconds(ttl)):
        _print_rows(answer["pins"])


@app.command()
@takes(asking=_asking)
def unpin(asking: _Asking, name: Text = None, everything: Everything = False) -> None:
    """Let a pinned prefix be evicted again."""
    if answer := asking.ask("unpin", name=name, all=everything):
        _print_rows(answer["pins"], "Nothing was pinned.")


@app.command()
@takes(asking=_asking)
def compress(asking: _Asking, codec: Codec = "lossless") -> None:
    """Compress a prefix in the tiers below the pool."""
    if answer := asking.ask("compress", codec=codec):
        _print_rows(answer["locations"])


@app.command()
@takes(asking=_asking)
def move(
    asking: _Asking, to_worker: Text = None, to_tier: Text = None, codec: Codec = None
) -> None:
    """Copy a prefix to another worker or tier, and then drop it from --worker and --tier."""
    if answer := asking.ask("move", to_worker=to_worker, to_tier=to_tier, codec=codec):
        _print_rows([answer["to"]])


@app.command()
@takes(asking=_asking)
def clear(
    asking: _Asking,
    model: Text = None,
    older_than: OlderThan = None,
    everything: Everything = False,
) -> None:
    """Remove entries by prefix, tenant, model or age. Pinned ones stay."""
    age = older_than and parse_seconds(older_than)
    if answer := asking.ask("clear", model=model, older_than=age, all=everything):
        rows = [row for row in answer["cleared"] if row["tokens"] or row["pinned_tokens"]]
        _print_rows(rows, "Nothing matched.")


@app.command()
@takes(asking=_asking)
def explain(
    asking: _Asking,
    other_prompt: Annotated[str | None, typer.Option(help="Compare with this text.")] = None,
    other_request: Annotated[Path | None, typer.Option(help="Compare with this file.")] = None,
) -> None:
    """Why a prompt missed the cache, or where it parts from another."""
    other = (
        _request_in(other_request) if other_request else other_prompt and {"prompt": other_prompt}
    )
    if answer := asking.ask("explain", other=other):
        if "cached_tokens" in answer:
            out.print(f"{answer['cached_tokens']} of {answer['tokens']} tokens are cached.")
        out.print(printable(answer["detail"]), soft_wrap=True)
        for name in (name for name in ("before", "this", "other") if name in answer):
            out.print(f"  {name + ':':8}{answer[name]!r}", soft_wrap=True)
