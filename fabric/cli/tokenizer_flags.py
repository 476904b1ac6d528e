"""Giving the router and vLLM the same tokenizer, whichever of them `up` was told it for."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvfabric.base.errors import UsageError

if TYPE_CHECKING:
    from kvfabric.router.options import RouterOptions

_WITH_VALUE = ("tokenizer", "revision", "chat_template")


def share_tokenizer(
    routing: "RouterOptions", engine_arguments: Sequence[str]
) -> tuple["RouterOptions", list[str]]:
    """Return the router's options and vLLM's arguments, each with the other's tokenizer flags."""
    if routing.engine != "vllm":
        if routing.revision:
            raise UsageError("--revision needs --engine vllm. Or give --model a folder.")
        return routing, list(engine_arguments)

    vllms = _read_vllms_flags(engine_arguments)
    added = []
    for name in _WITH_VALUE:
        flag = "--" + name.replace("_", "-")
        ours = getattr(routing, name)
        theirs = getattr(vllms, name)
        if ours is not None and theirs not in (None, ours):
            raise UsageError(f"{flag} is {ours} for the router, but {theirs} for vLLM. Give one.")
        if ours is not None and theirs is None:
            added.append(f"{flag}={ours}")
    if routing.trust_remote_code and not vllms.trust_remote_code:
        added.append("--trust-remote-code")
    routing = dataclasses.replace(
        routing,
        tokenizer=routing.tokenizer or vllms.tokenizer,
        revision=vllms.tokenizer_revision or routing.revision or vllms.revision,
        chat_template=routing.chat_template or vllms.chat_template,
        trust_remote_code=routing.trust_remote_code or vllms.trust_remote_code,
    )
    return routing, [*added, *engine_arguments]


def _read_vllms_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """vLLM takes each flag with underscores too. It is left to complain of a missing value."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in (*_WITH_VALUE, "tokenizer_revision"):
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, nargs="?")
    parser.add_argument("--trust-remote-code", "--trust_remote_code", action="store_true")
    try:
        return parser.parse_known_args(arguments)[0]
    except argparse.ArgumentError as error:
        raise UsageError(f"cannot read vLLM's arguments: {error}") from None
