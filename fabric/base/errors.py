"""Every error that kvfabric raises on purpose."""

import difflib
from collections.abc import Collection


class KVFabricError(Exception):
    """Every error of kvfabric derives from this one. Its message is fit to show to a user."""


class UsageError(KVFabricError, ValueError):
    """The caller asked for something impossible. Commands exit 2 on it."""


class TransferError(KVFabricError):
    """A connection or a read failed. The destination may hold any mix of old and new bytes."""


class TransferCancelled(TransferError):
    """The read was cancelled, or its connection closed."""


class TransferTimeout(TransferError):
    """The read passed its deadline."""


class LaneUnavailable(TransferError):
    """A lane that could have served does not work. Using a slower one is a fallback."""


class LaneNotApplicable(LaneUnavailable):
    """A lane is not for this case: another kind of memory, another host, no such hardware."""


class HandoffError(KVFabricError):
    """The KV did not arrive, or cannot be trusted. The decoder must recompute it."""


class ProtocolError(KVFabricError):
    """A peer sent something that is not a message of this version."""


def check_choice(option: str, value: str, choices: Collection[str]) -> None:
    """Raise a UsageError that lists the choices, unless the flag's value is one of them."""
    if value not in choices:
        raise UsageError(f"unknown --{option} {value!r}. Choose from: {', '.join(choices)}.")


def suggestion(name: str, known: Collection[str]) -> str:
    """Return " Did you mean ...?" for the refusal of an unknown name, or "" if none is close."""
    matches = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def describe(error: BaseException) -> str:
    """Put an error in one line, with its type where the text alone would not explain it."""
    text = " ".join(str(error).split())
    if isinstance(error, KVFabricError | OSError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
