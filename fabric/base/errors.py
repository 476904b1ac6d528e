"""Every error that kvfabric raises on purpose."""

import difflib
from collections.abc import Collection


class KVFabricError(Exception):
    """The base of them all. The message is fit to show to a user."""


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
    if value not in choices:
        raise UsageError(f"unknown --{option} {value!r}. Choose from: {', '.join(choices)}.")


def suggestion(name: str, known: Collection[str]) -> str:
    """To append to the refusal of an unknown name."""
    return "".join(f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, known, 1, 0.5))


def describe(error: BaseException) -> str:
    """The cause in one line, with the error's type where the text alone would not explain it."""
    text = " ".join(str(error).split())
    if isinstance(error, KVFabricError | OSError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
