"""`kvfabric cache`, whose subcommands, but for `serve`, call the router's cache controller."""

import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from kvfabric.base.errors import UsageError
from kvfabric.base.files import read_text
from kvfabric.base.sizes import MIB, parse_seconds
from kvfabric.cli import options
from kvfabric.cli.cache.direct import ask_tiers, direct_options
from kvfabric.cli.cache.ingest import ingest
from kvfabric.cli.cache.serve import serve
from kvfabric.cli.cache.table import print_pins, print_rows
from kvfabric.cli.config import Config
from kvfabric.cli.options import FlagsOnce, takes
from kvfabric.cli.output import out, print_json, printable

Json = dict[str, Any]
Text = Annotated[str | None, typer.Option()]
Codec = Annotated[str | None, typer.Option(help="lossless, int8 (lossy) or none.")]
OlderThan = Annotated[str | None, typer.Option(help="Such as 90s, 30m, 12h or 7d.")]
Everything = Annotated[bool, typer.Option("--all", help="All that your key may touch.")]
_PROMPTS = ("prompt", "messages", "input")
_ADDRESSING = (
    "cache_salt", "model", "api", "tool_choice", "prompt_embeds", "previous_response_id",
)  # fmt: skip
_IDS = ("request_id", "session_id")

app = typer.Typer(
    help="Look into the cache, and manage it.", no_args_is_help=True, rich_markup_mode=None
)
app.command(cls=FlagsOnce)(serve)
app.command(cls=FlagsOnce)(ingest)


class _Query(NamedTuple):
    """The options that all subcommands share: the router, and the prefix and place to act on."""

    url: str
    fields: Json
    as_json: bool

    def ask(self, action: Any, tiers: Json | None = None, **more: Any) -> Json:
        """Return the controller's answer, or that of `tiers`. With --json, print it and exit."""
        from kvfabric.router.admin.client import CacheClient

        given = {name: value for name, value in more.items() if value is not None}
        if tiers is None:
            answer: Json = getattr(CacheClient(self.url), action)(**self.fields | given)
        else:
            answer = ask_tiers(tiers, action, self.fields | given)
        if self.as_json:
            print_json(answer)
            raise typer.Exit
        return answer


def _request_in(path: Path) -> Json:
    """Read the fields that name a prefix from a file with a request or chat messages."""
    from kvfabric.router.admin.cache_request import PROMPT_FIELDS

    try:
        content = json.loads(read_text(path, 16 * MIB))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    content = {"messages": content} if isinstance(content, list) else content
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds neither a request nor a list of messages")
    if all(content.get(name) is None for name in _PROMPTS):
        raise UsageError(f"{path} has neither a prompt nor messages")
    # The file only names a prefix. What is done with it is for the flags to say.
    names = (*_PROMPTS, *_ADDRESSING, *PROMPT_FIELDS)
    return {name: content[name] for name in names if content.get(name) is not None}


def _token_ids(text: str) -> list[int]:
    words = text.strip("[] ").replace(",", " ").split()
    return [options.count(word, "--tokens", least=0) for word in words]


def _query_options(
    url: options.Url = options.DEFAULT_URL,
    prompt: Annotated[str | None, typer.Option(help="The prefix, as text.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="The same, in a file.")] = None,
    request: Annotated[
        Path | None, typer.Option(help="A JSON file: a request to any API, or chat messages.")
    ] = None,
    tokens: Annotated[str | None, typer.Option(help="Token ids, such as 1,2,3.")] = None,
    key: Annotated[str | None, typer.Option(help="From lookup or list; 8 digits will do.")] = None,
    request_id: Annotated[
        str | None, typer.Option(help="A past response's id, or its x-request-id header.")
    ] = None,
    session_id: Annotated[
        str | None, typer.Option(help="A session's X-Session-ID or prompt_cache_key.")
    ] = None,
    as_system: Annotated[
        bool, typer.Option("--as-system", help="The text is a chat's system message.")
    ] = False,
    cache_salt: Text = None,
    tenant: Annotated[str | None, typer.Option(help="For an admin key: whose cache.")] = None,
    worker: Annotated[str | None, typer.Option(help="Only this worker.")] = None,
    tier: Annotated[str | None, typer.Option(help="pool, host, disk or redis.")] = None,
    as_json: options.Json = False,
    secret_file: options.SecretFile = None,
    config: Config = None,
) -> _Query:
    prefixes = (prompt, prompt_file, request, tokens, key, request_id, session_id)
    if sum(each is not None for each in prefixes) > 1:
        raise UsageError(
            "give only one of --prompt, --prompt-file, --request, --tokens, --key, --request-id "
            "and --session-id"
        )
    fields = _request_in(request) if request else {}
    given: Json = {
        "prompt": read_text(prompt_file, 16 * MIB) if prompt_file else prompt,
        "tokens": None if tokens is None else _token_ids(tokens),
        "key": key,
        "request_id": request_id,
        "session_id": session_id,
        "as_system": as_system or None,
        "cache_salt": cache_salt,
        "tenant": tenant,
        "worker": worker,
        "tier": tier,
    }
    fields |= {name: value for name, value in given.items() if value is not None}
    return _Query(url, fields, as_json)


@app.command(cls=FlagsOnce)
@takes(query=_query_options)
def lookup(query: _Query) -> None:
    """Show how many of a prompt's tokens are held, where, and in which tier."""
    answer = query.ask("lookup")
    out.print(f"{answer['cached_tokens']} of {answer['tokens']} tokens are cached.")
    print_rows(answer["locations"])


@app.command("list", cls=FlagsOnce)
@takes(query=_query_options, tiers=direct_options)
def list_(
    query: _Query, tiers: Json | None, model: Text = None, older_than: OlderThan = None
) -> None:
    """List the cached prefixes, and the pins."""
    age = older_than and parse_seconds(older_than)
    answer = query.ask("list", tiers, model=model, older_than=age)
    print_rows(answer["entries"], "Nothing is cached.")
    out.print()
    print_pins(answer["pins"], "Nothing is pinned.")
    if answer.get("other_secrets"):
        out.print("\nUnder other secrets, which `clear --other-secrets` removes:")
        print_rows(answer["other_secrets"])


@app.command(cls=FlagsOnce)
@takes(query=_query_options)
def prefetch(
    query: _Query,
    ttl: Annotated[str | None, typer.Option(help="Also retain it this long, such as 30m.")] = None,
) -> None:
    """Bring a session or a prefix into a pool, or into --tier, before its next request."""
    answer = query.ask("prefetch", ttl=ttl and parse_seconds(ttl))
    place = f"{answer['worker']}'s {answer['tier']}" if answer["worker"] else answer["tier"]
    out.print(printable(f"{answer['cached_tokens']} of {answer['tokens']} tokens are in {place}."))


@app.command(cls=FlagsOnce)
@takes(query=_query_options)
def release(query: _Query) -> None:
    """End a session's or a prefix's retention and pins. It stays cached until it is evicted."""
    answer = query.ask("release")
    out.print(f"It is no longer retained. Pins removed: {len(answer['pins'])}.")


@app.command(cls=FlagsOnce)
@takes(query=_query_options)
def pin(
    query: _Query,
    name: Text = None,
    ttl: Annotated[str | None, typer.Option(help="Such as 90s, 30m, 12h or 7d.")] = None,
) -> None:
    """Keep a prefix in a tier (by default the pool), prefilling what is not cached."""
    answer = query.ask("pin", name=name, ttl=ttl and parse_seconds(ttl))
    print_pins(answer["pins"])


@app.command(cls=FlagsOnce)
@takes(query=_query_options, tiers=direct_options)
def unpin(
    query: _Query, tiers: Json | None, name: Text = None, everything: Everything = False
) -> None:
    """Let a pinned prefix be evicted again."""
    answer = query.ask("unpin", tiers, name=name, all=everything)
    print_rows(answer["pins"], "Nothing was pinned.")


@app.command(cls=FlagsOnce)
@takes(query=_query_options)
def compress(query: _Query, codec: Codec = "lossless") -> None:
    """Compress a prefix in the tiers below the pool."""
    answer = query.ask("compress", codec=codec)
    print_rows(answer["locations"])


@app.command(cls=FlagsOnce)
@takes(query=_query_options)
def move(query: _Query, to_worker: Text = None, to_tier: Text = None, codec: Codec = None) -> None:
    """Copy a prefix to another worker or tier, and then drop it from --worker and --tier."""
    answer = query.ask("move", to_worker=to_worker, to_tier=to_tier, codec=codec)
    print_rows([answer["to"]])


@app.command(cls=FlagsOnce)
@takes(query=_query_options, tiers=direct_options)
def clear(
    query: _Query,
    tiers: Json | None,
    model: Text = None,
    older_than: OlderThan = None,
    everything: Everything = False,
    other_secrets: Annotated[
        bool, typer.Option("--other-secrets", help="All that any other secret has stored there.")
    ] = False,
) -> None:
    """Remove entries by prefix, tenant, model or age. Pinned ones stay."""
    if other_secrets and tiers is None:
        raise UsageError("--other-secrets asks no router. Give --disk-cache, --redis or --s3")
    age = older_than and parse_seconds(older_than)
    others = other_secrets or None
    answer = query.ask(
        "clear", tiers, model=model, older_than=age, all=everything, other_secrets=others
    )
    if other_secrets:
        print_rows(answer["other_secrets"], "No other secret has stored anything there.")
    else:
        rows = [row for row in answer["cleared"] if row["tokens"] or row["pinned_tokens"]]
        print_rows(rows, "Nothing matched.")


@app.command(cls=FlagsOnce)
@takes(query=_query_options)
def explain(
    query: _Query,
    other_prompt: Annotated[str | None, typer.Option(help="Compare with this text.")] = None,
    other_request: Annotated[Path | None, typer.Option(help="Compare with this file.")] = None,
) -> None:
    """Say why a prompt or a past request missed the cache, or where two prompts part."""
    if other_prompt is not None and other_request is not None:
        raise UsageError("give only one of --other-prompt and --other-request")
    other: Json | None = None
    if other_prompt is not None:
        other = {"prompt": other_prompt, "as_system": query.fields.get("as_system")}
    if other_request is not None:
        other = _request_in(other_request)
    has_id = not query.fields.keys().isdisjoint(_IDS)
    if has_id and other:
        raise UsageError("give either an id or two prompts to compare, and not both")
    if not has_id and query.fields.keys().isdisjoint((*_PROMPTS, "tokens", "key")):
        raise UsageError("give --request-id, --session-id, --prompt, --prompt-file or --request")

    answer = query.ask("explain", other=other)
    if has_id:
        _print_past_request("The request", answer)
        _print_excerpt(answer)
    else:
        _print_explanation(answer)


def _print_explanation(answer: Json) -> None:
    if "cached_tokens" in answer:
        out.print(f"{answer['cached_tokens']} of {answer['tokens']} tokens are cached.")
    out.print(printable(answer["detail"]), soft_wrap=True)
    _print_excerpt(answer)
    if answer.get("last_request"):
        out.print()
        _print_past_request("The last request with this prompt", answer["last_request"])


def _print_excerpt(answer: Json) -> None:
    for name in ("before", "this", "other"):
        if name in answer:
            out.print(f"  {name + ':':8}{answer[name]!r}", soft_wrap=True)


def _print_past_request(subject: str, past: Json) -> None:
    found = f"{past['cached_tokens']} of {past['tokens']} tokens cached"
    places = ", ".join(f"{tier}: {tokens}" for tier, tokens in past["hits"].items())
    if places:
        found += f" ({places})"
    out.print(printable(f"{subject}, {past['age_s']:.0f} s ago, found {found}."), soft_wrap=True)
    out.print(printable(past["detail"]), soft_wrap=True)
